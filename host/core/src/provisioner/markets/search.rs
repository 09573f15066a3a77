//! One market's offers on one cloud, and when that cloud is next asked for them.
//!
//! A policy's request is always answered within the shortest gap. If the cloud may not be searched
//! by then, the answer is the offers that are already known, so a limit on searches holds up no job
//! for which there is an offer.

use std::time::Duration;

use super::rate_limiter::{Priority, RateLimiter};
use crate::{Fault, Offer, Query, Timestamp};

/// After this many of the rate limiter's intervals, known offers are too old to rely on.
const STALE_AFTER: u32 = 5;

#[derive(Default)]
pub(super) struct Search {
    pub query: Query,
    offers: Vec<Offer>,
    fault: Option<Fault>,
    /// When the policy was last answered, from the cloud or from the known offers.
    pub answered: Option<Timestamp>,
    /// When the policy must next be answered.
    answer_due: Option<Timestamp>,
    /// Until when the cloud should still be searched for the policy's last request.
    wanted_until: Option<Timestamp>,
    is_under_way: bool,
    /// When the cloud last replied, even if with a fault.
    pub replied: Option<Timestamp>,
    /// When the cloud last sent offers.
    fetched: Option<Timestamp>,
    is_stale: bool,
    /// What has happened since the last search to make the next one more pressing.
    priority: Priority,
    /// The gap between searches. It doubles with each search that leads to no order.
    backoff: Duration,
}

impl Search {
    /// Records a policy's request for offers.
    pub fn request(&mut self, priority: Priority, limiter: &RateLimiter, now: Timestamp) {
        if self.is_under_way {
            return;
        }
        let due = self.answered.map_or(now, |last| now.max(last + limiter.shortest_gap()));
        self.answer_due = Some(due);
        self.wanted_until = Some(due + limiter.interval());
        let age = self.fetched.map(|fetched| now.since(fetched));
        self.is_stale = age.is_none_or(|age| age > limiter.interval() * STALE_AFTER);
        self.priority = self.priority.max(priority);
    }

    /// Schedules a failed search to be repeated as soon as the rate limiter allows.
    pub fn retry(&mut self) {
        let had_failed = self.fault.take().is_some();
        if had_failed && !self.is_under_way {
            self.replied = None;
            self.wanted_until = Some(Timestamp(u64::MAX));
            self.priority = self.priority.max(Priority::Urgent);
        }
    }

    /// Records that a job has been given a machine, so the last request needs no better answer.
    pub fn record_order(&mut self) {
        self.backoff = Duration::ZERO;
        if self.answer_due.is_none() {
            self.wanted_until = None;
        }
    }

    pub fn priority(&self) -> Priority {
        self.priority.max(if self.is_stale { Priority::Urgent } else { Priority::Routine })
    }

    /// Returns whether the cloud's offers are still unknown, because it was not asked or was busy.
    pub fn is_undecided(&self) -> bool {
        self.fetched.is_none() && matches!(self.fault, None | Some(Fault::Busy(_)))
    }

    /// Returns the known offers that meet the query.
    pub fn suitable_offers(&self) -> impl Iterator<Item = &Offer> {
        self.offers.iter().filter(|offer| self.query.objection(offer).is_none())
    }

    /// Explains why the search has no offer that can be rented.
    pub fn explain(&self) -> String {
        match &self.fault {
            Some(fault) => fault.to_string(),
            None if self.is_undecided() => {
                "its search is delayed, to stay within the provider's quota".into()
            }
            None => self.query.explain(&self.offers),
        }
    }

    pub fn next_wake(&self, limiter: &RateLimiter) -> Option<Timestamp> {
        self.answer_due.into_iter().chain(self.send_time(limiter)).min()
    }

    /// Returns when the cloud is to be searched, if that comes before the request lapses.
    fn send_time(&self, limiter: &RateLimiter) -> Option<Timestamp> {
        let wanted_until = self.wanted_until?;
        let backoff =
            if self.priority == Priority::Routine { self.backoff } else { Duration::ZERO };
        let after_backoff = self.replied.map(|last| last + backoff.max(limiter.shortest_gap()));
        let own_time = after_backoff.max(self.answer_due).unwrap_or_default();
        Some(own_time.max(limiter.allowed_at(self.priority()))).filter(|time| *time <= wanted_until)
    }

    /// Marks the search as sent if its time has come, and returns whether it has.
    pub fn send_if_due(&mut self, limiter: &mut RateLimiter, now: Timestamp) -> bool {
        if self.send_time(limiter).is_none_or(|time| time > now) {
            self.wanted_until.take_if(|until| *until < now);
            return false;
        }
        limiter.record_search(now);
        self.is_under_way = true;
        self.answer_due = None;
        self.wanted_until = None;
        self.priority = Priority::Routine;
        true
    }

    /// Answers the request with the known offers if its time has come, and returns whether it has.
    pub fn answer_if_due(&mut self, now: Timestamp) -> bool {
        let is_due = self.answer_due.take_if(|due| *due <= now).is_some();
        if is_due {
            self.answered = Some(now);
        }
        is_due
    }

    pub fn record_reply(
        &mut self,
        reply: Result<Vec<Offer>, Fault>,
        limiter: &RateLimiter,
        now: Timestamp,
    ) {
        self.is_under_way = false;
        self.answered = Some(now);
        self.replied = Some(now);
        if !matches!(reply, Err(Fault::Busy(_))) {
            self.backoff = (self.backoff * 2).max(limiter.shortest_gap()).min(limiter.interval());
        }
        match reply {
            Ok(offers) => {
                self.offers = offers;
                self.fetched = Some(now);
                self.fault = None;
            }
            // The old offers are kept, since at worst one of them turns out to be gone.
            Err(fault) => self.fault = Some(fault),
        }
    }
}
