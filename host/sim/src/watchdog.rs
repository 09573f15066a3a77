//! Telling a policy that works in rounds from one that would keep a simulation going for ever.

use std::time::Duration;

use schedhost_core::Timestamp;

use crate::Error;

const PATIENCE: u32 = 10_000;
const SHORTEST_ROUND: Duration = Duration::from_millis(100);

/// Counts the wake-ups since a job last came or went.
#[derive(Default)]
pub(crate) struct Watchdog {
    last: Timestamp,
    hasty: u32,
    fruitless: u32,
}

impl Watchdog {
    /// `is_idle` says that there are jobs, and that none has worked since the last wake-up.
    pub fn woken(&mut self, now: Timestamp, is_idle: bool) -> Result<(), Error> {
        let is_hasty = now.since(std::mem::replace(&mut self.last, now)) < SHORTEST_ROUND;
        self.hasty = if is_hasty { self.hasty + 1 } else { 0 };
        self.fruitless = if is_idle { self.fruitless + 1 } else { 0 };
        match (self.hasty, self.fruitless) {
            (PATIENCE.., _) => Err(Error::Sleepless(PATIENCE)),
            (_, PATIENCE..) => Err(Error::Fruitless(PATIENCE)),
            _ => Ok(()),
        }
    }
}
