//! Derives the waits of a checkpoint's sync from its period.

use std::time::Duration;

/// A program is taken to pause between the files of one save for at most this many settling times.
const SETTLING_TIMES_PER_PAUSE: u32 = 15;

#[derive(Clone, Copy)]
pub(super) struct Timing {
    /// The pause between checks of the checkpoint.
    pub every: Duration,
}

impl Timing {
    /// Returns how long a checkpoint must stay unchanged to be trusted.
    pub fn settling_time(self) -> Duration {
        (self.every / 5).max(self.every.min(Duration::from_secs(1)))
    }

    /// Returns the longest pause to expect between the files of one save.
    pub fn longest_pause(self) -> Duration {
        self.settling_time().saturating_mul(SETTLING_TIMES_PER_PAUSE)
    }
}
