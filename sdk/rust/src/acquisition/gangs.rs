//! Times the gangs that have some of their rentals but not all, since those rentals do no work.

use std::collections::BTreeMap;

use crate::{JobId, Timestamp};

#[derive(Clone, Copy, Debug)]
pub(super) enum GangState {
    IncompleteSince(Timestamp),
    /// The gang has timed out, and may hold no rentals until this time.
    CoolsDownUntil(Timestamp),
}

#[derive(Debug, Default)]
pub(super) struct GangTimers(BTreeMap<JobId, GangState>);

impl GangTimers {
    pub fn is_cooling_down(&self, job: JobId, now: Timestamp) -> bool {
        matches!(self.0.get(&job), Some(&GangState::CoolsDownUntil(until)) if now < until)
    }

    /// Starts or advances the timer of an incomplete gang. A cool-down is as long as the timeout.
    pub fn advance(&mut self, job: JobId, now: Timestamp, timeout: u64) -> GangState {
        let state = match self.0.get(&job).copied() {
            Some(state @ GangState::CoolsDownUntil(until)) if now < until => state,
            Some(GangState::IncompleteSince(since)) if now >= since + timeout => {
                GangState::CoolsDownUntil(now + timeout)
            }
            Some(state @ GangState::IncompleteSince(_)) => state,
            Some(GangState::CoolsDownUntil(_)) | None => GangState::IncompleteSince(now),
        };
        self.0.insert(job, state);
        state
    }

    pub fn reset(&mut self, job: JobId) {
        self.0.remove(&job);
    }
}
