//! Detects a policy whose wake-ups would keep a simulation running forever, without stopping a
//! policy that merely works in rounds.

use std::time::Duration;

use schedhost_core::Timestamp;

use crate::Error;

const MAX_WAKE_UPS: u32 = 10_000;
const SHORTEST_ROUND: Duration = Duration::from_millis(100);

/// Counts the policy's wake-ups since a job was last submitted or finished.
#[derive(Default)]
pub(crate) struct Watchdog {
    last_wake_up: Timestamp,
    /// The number of consecutive wake-ups that came sooner than [`SHORTEST_ROUND`].
    rapid_wake_ups: u32,
    /// The number of consecutive wake-ups at which no job was working.
    idle_wake_ups: u32,
}

impl Watchdog {
    /// Counts a wake-up, and fails once too many in a row were rapid or idle. `is_idle` means that
    /// there are unfinished jobs, and that none has worked since the last wake-up.
    pub fn record_wake_up(&mut self, now: Timestamp, is_idle: bool) -> Result<(), Error> {
        let is_rapid = now.since(self.last_wake_up) < SHORTEST_ROUND;
        self.last_wake_up = now;
        self.rapid_wake_ups = if is_rapid { self.rapid_wake_ups + 1 } else { 0 };
        self.idle_wake_ups = if is_idle { self.idle_wake_ups + 1 } else { 0 };
        match (self.rapid_wake_ups, self.idle_wake_ups) {
            (MAX_WAKE_UPS.., _) => Err(Error::WakeUpLoop(MAX_WAKE_UPS)),
            (_, MAX_WAKE_UPS..) => Err(Error::NoProgress(MAX_WAKE_UPS)),
            _ => Ok(()),
        }
    }
}
