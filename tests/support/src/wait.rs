//! Lets a test wait for a condition instead of sleeping for a fixed time.

use std::{
    thread,
    time::{Duration, Instant},
};

/// This timeout is long enough for a loaded two-core machine. Only a failing test reaches it.
pub const TIMEOUT: Duration = Duration::from_secs(300);

/// Polls `probe` until it returns a value.
///
/// # Panics
/// Panics after [`TIMEOUT`], with a message that names `what`.
#[track_caller]
pub fn for_value<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Polls until `condition` holds.
#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    for_value(what, || condition().then_some(()));
}
