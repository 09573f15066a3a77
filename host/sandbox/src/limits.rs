//! The limits on a plugin.

use std::time::Duration;

pub const MAX_PLUGIN_BYTES: u64 = 128 << 20;
/// The most bytes that a plugin may pass to the host at once.
pub(crate) const MAX_ANSWER_BYTES: usize = 64 << 20;

/// The time and memory that one plugin instance may use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub compile_time: Duration,
    pub call_time: Duration,
    pub memory_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            compile_time: Duration::from_mins(10),
            call_time: Duration::from_secs(5),
            memory_bytes: 512 << 20,
        }
    }
}
