//! Waiting on a condition instead of on the clock.

use std::{
    thread,
    time::{Duration, Instant},
};

/// Long enough for a loaded two-core machine; only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// Polls `probe` until it gives a value.
///
/// # Panics
/// After [`PATIENCE`], naming `what`.
#[track_caller]
pub fn for_value<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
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
