//! Limits how often one cloud is searched, over all markets.
//!
//! Providers limit searches: vast.ai allows a key 20,000 rows a day. With the default `poll`, the
//! limits here come to 210 searches a day, and to 175 routine ones. At the 28 rows of its
//! adapter's longest search, the routine ones use under a quarter of that.

use std::time::Duration;

use crate::{Fault, Timestamp};

/// The least time between two searches of a market, in the cloud's `poll` intervals.
const SHORTEST_GAP: u32 = 3;
/// How many `poll` intervals it takes a cloud to earn one more search: nine minutes by default.
const INTERVAL: u32 = 54;
/// The longest pause after a refusal, in `poll` intervals.
const LONGEST_PAUSE: u32 = 90;
/// How many searches a cloud can save up.
const BURST: u32 = 50;
/// How many of the saved searches may be routine ones. The rest are kept for urgent ones.
const ROUTINE_BURST: u32 = 15;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    /// The known offers are probably still good.
    #[default]
    Routine,
    /// The known offers are missing or old, or an order for one has failed.
    Urgent,
    /// A job has just been submitted or has lost its machine, so no limit holds the search back.
    Immediate,
}

/// A token bucket of searches, and the pause that follows a refusal.
#[derive(Default)]
pub(super) struct RateLimiter {
    pub poll: Duration,
    /// Whether searches cost nothing, as in a simulation.
    pub is_unlimited: bool,
    /// When the bucket will be full again.
    full_at: Timestamp,
    pause: Option<Pause>,
}

struct Pause {
    /// The provider's error message.
    reason: String,
    length: Duration,
    until: Timestamp,
}

impl RateLimiter {
    pub fn shortest_gap(&self) -> Duration {
        self.poll * SHORTEST_GAP
    }

    pub fn interval(&self) -> Duration {
        if self.is_unlimited { Duration::ZERO } else { self.poll * INTERVAL }
    }

    /// Returns the earliest time at which a search of this priority may be sent.
    pub fn allowed_at(&self, priority: Priority) -> Timestamp {
        let burst = match priority {
            Priority::Routine => ROUTINE_BURST,
            Priority::Urgent => BURST,
            Priority::Immediate => return Timestamp(0),
        };
        let has_token = self.full_at.before(self.interval() * (burst - 1));
        self.pause.as_ref().map_or(has_token, |pause| pause.until.max(has_token))
    }

    pub fn record_search(&mut self, now: Timestamp) {
        // An immediate search leaves no debt, which would hold up the urgent ones after it.
        let empty = now + self.interval() * BURST;
        self.full_at = empty.min(self.full_at.max(now) + self.interval());
        // One search is enough to learn whether the provider still refuses them.
        if let Some(pause) = &mut self.pause {
            pause.length = (pause.length * 2).min(self.poll * LONGEST_PAUSE);
            pause.until = now + pause.length;
        }
    }

    pub fn record_reply(&mut self, fault: Option<&Fault>, now: Timestamp) {
        let Some(Fault::Busy(reason)) = fault else {
            self.pause = None;
            return;
        };
        // A search that was refused has used none of the provider's quota.
        self.full_at = self.full_at.before(self.interval());
        let length = self.shortest_gap();
        let first = Pause { reason: String::new(), length, until: now + length };
        self.pause.get_or_insert(first).reason.clone_from(reason);
    }

    /// Lets one search through a pause at once.
    pub fn retry_now(&mut self) {
        if let Some(pause) = &mut self.pause {
            pause.until = Timestamp(0);
        }
    }

    pub fn pause_reason(&self) -> Option<&str> {
        self.pause.as_ref().map(|pause| pause.reason.as_str())
    }
}
