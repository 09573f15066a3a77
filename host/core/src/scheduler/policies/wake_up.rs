//! Keeps the time at which a policy has asked to be called again.

use std::time::Duration;

use crate::Timestamp;

#[derive(Default)]
pub struct WakeUp(Option<Timestamp>);

impl WakeUp {
    /// Sets the time. It is always in the future, or a policy could keep the scheduler busy.
    pub fn set(&mut self, due: Timestamp, now: Timestamp) {
        self.0 = Some(due.max(now + Duration::from_millis(1)));
    }

    pub fn due(&self) -> Option<Timestamp> {
        self.0
    }

    /// Clears and returns the time, if it has come.
    pub fn take_if_due(&mut self, now: Timestamp) -> Option<Timestamp> {
        self.0.take_if(|due| *due <= now)
    }
}
