//! When the provider is next called about a rental. At most one call is under way at a time.

use std::time::Duration;

use crate::{Fault, Timestamp};

/// After this many failed calls in a row, jobs stop waiting for the provider's answer.
const MAX_CONSECUTIVE_FAULTS: u32 = 8;

pub struct CallSchedule {
    state: State,
    /// The number of calls since the backoff was reset. The delay between calls grows with it.
    tries: u32,
    /// The number of calls in a row that have failed.
    faults: u32,
    /// When the last call that was answered was made.
    observed_at: Option<Timestamp>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    Due(Timestamp),
    UnderWay {
        asked: Timestamp,
        /// Whether to poll again as soon as this call is answered.
        poll_again: bool,
    },
}

/// A call whose answer has just come.
#[derive(Clone, Copy)]
pub struct AnsweredCall {
    /// When the call was made.
    pub asked: Timestamp,
    /// Whether the rental's stage changed during the call, so that the answer is out of date.
    pub is_stale: bool,
    /// Whether the next call has to be made at once.
    pub needs_follow_up: bool,
}

impl CallSchedule {
    /// Creates a schedule whose first call is due at `now`.
    pub fn new(now: Timestamp) -> Self {
        Self { state: State::Due(now), tries: 0, faults: 0, observed_at: None }
    }

    pub fn due(&self) -> Option<Timestamp> {
        match self.state {
            State::Due(due) => Some(due),
            State::Idle | State::UnderWay { .. } => None,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.state == State::Idle
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self.state, State::UnderWay { .. })
    }

    pub fn tries(&self) -> u32 {
        self.tries
    }

    /// Returns the time of the provider's latest answer. An answer may have waited while the host
    /// slept, so it is dated by its call.
    pub fn observed_at(&self) -> Option<Timestamp> {
        self.observed_at
    }

    /// Returns the delay before the next call, which starts short and grows to `longest`.
    pub fn delay(&self, longest: Duration) -> Duration {
        (longest / 32 * (1 << self.tries.min(5))).max(Duration::from_millis(1))
    }

    /// Sets the time of the next call. If a call is under way, its answer sets that time instead.
    pub fn call_at(&mut self, time: Timestamp) {
        if !self.is_under_way() {
            self.state = State::Due(time);
        }
    }

    /// Makes a call due now, or as soon as the call under way is answered.
    pub fn call_now(&mut self, now: Timestamp) {
        match &mut self.state {
            State::UnderWay { poll_again, .. } => *poll_again = true,
            state => *state = State::Due(now),
        }
    }

    /// Drops the call that is due. A call that is under way is not affected.
    pub fn cancel(&mut self) {
        if !self.is_under_way() {
            self.state = State::Idle;
        }
    }

    /// Shortens the delay between calls again, and makes the call under way stale.
    pub fn reset_backoff(&mut self) {
        self.tries = 0;
    }

    pub fn start_call(&mut self, now: Timestamp) {
        self.state = State::UnderWay { asked: now, poll_again: false };
        self.tries += 1;
    }

    /// Ends the call that is under way, if there is one, and schedules the next.
    pub fn end_call(
        &mut self,
        fault: Option<&Fault>,
        longest_delay: Duration,
        now: Timestamp,
    ) -> Option<AnsweredCall> {
        let State::UnderWay { asked, poll_again } = self.state else { return None };
        let is_stale = self.tries == 0;
        let needs_follow_up = poll_again || is_stale;
        let delay = if needs_follow_up { Duration::ZERO } else { self.delay(longest_delay) };
        self.state = State::Due(now + delay);
        self.faults = if fault.is_some() { self.faults + 1 } else { 0 };
        if self.faults == 0 || self.faults >= MAX_CONSECUTIVE_FAULTS {
            self.observed_at = Some(asked);
        }
        Some(AnsweredCall { asked, is_stale, needs_follow_up })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLL: Duration = Duration::from_millis(3200);

    #[test]
    fn the_delay_doubles_up_to_the_poll_interval() {
        let mut calls = CallSchedule::new(Timestamp(0));
        for delay in [200, 400, 800, 1600, 3200, 3200] {
            calls.start_call(Timestamp(0));
            calls.end_call(None, POLL, Timestamp(0));
            assert_eq!(calls.due(), Some(Timestamp(delay)));
        }
    }

    #[test]
    fn a_poll_that_is_wanted_during_a_call_follows_its_answer() {
        let mut calls = CallSchedule::new(Timestamp(0));
        calls.start_call(Timestamp(0));
        calls.call_now(Timestamp(1));
        assert_eq!(calls.due(), None);
        calls.end_call(None, POLL, Timestamp(2));
        assert_eq!(calls.due(), Some(Timestamp(2)));
        assert_eq!(calls.observed_at(), Some(Timestamp(0)));
    }
}
