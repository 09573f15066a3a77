//! A rental's record: all that is needed to find the machine again, and to say what it has cost.

use std::{fmt, time::Duration};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Enforcer, Instance, JobId, Lot, Timestamp};

/// A rental's number within its state folder, counted from 1 and never reused.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct RentalId(pub u64);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rental {
    pub id: RentalId,
    pub lot: Lot,
    /// What the provider knows it by. Only a duplicate of its order shares it.
    pub label: String,
    pub image: Option<String>,
    /// Dollars an hour while it runs.
    pub price: f64,
    pub stage: RentalStage,
    /// As its provider last described it.
    pub instance: Option<Instance>,
    pub lease: Option<Lease>,
    /// Each slot that has had it.
    pub stays: Vec<Stay>,
    pub times: Milestones,
    /// When it was stopped, oldest first.
    pub pauses: Vec<Pause>,
    /// Dollars.
    pub traffic_cost: f64,
    /// The lowest that the host has measured.
    pub latency: Option<Duration>,
    /// The highest that the host has measured, in megabits a second.
    pub bandwidth: Option<f64>,
    /// If its order went unanswered, until when its provider's list is watched for what came of it.
    pub doubted_until: Option<Timestamp>,
    /// Whether a machine may have come of its unanswered order, and gone, while nobody looked.
    pub may_have_run: bool,
    /// Until when its tenants keep it though their jobs have ended, for results that are on it.
    pub spared_until: Option<Timestamp>,
    /// Set from the moment that it is to go.
    pub end: Option<End>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RentalStage {
    /// The order is on record, and may or may not have been heard.
    #[default]
    Ordering,
    /// It exists, and has yet to let us in.
    Starting,
    Ready,
    /// It stopped itself while the host was away, and is to be started for its results.
    Stopped,
    /// Its members are being stopped.
    Draining,
    /// It is being destroyed, until the provider confirms.
    Releasing,
    Ended,
}

impl fmt::Display for RentalStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// How long a machine that costs money may be kept.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    /// When its jobs are stopped, to leave them time to save.
    pub wind_down: Timestamp,
    /// When the provider or the machine ends it.
    pub expiry: Timestamp,
    /// Its cost is reserved up to here, since an expiry is never quite punctual.
    pub reserved_until: Timestamp,
    /// Whether the budget made it shorter than the cloud's `expiry`.
    pub cut_by_budget: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stay {
    pub job: JobId,
    pub slot: u32,
    pub from: Timestamp,
    pub until: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Milestones {
    pub ordered: Timestamp,
    /// When the provider took the order.
    pub accepted: Option<Timestamp>,
    /// When the provider first said that it ran.
    pub booted: Option<Timestamp>,
    /// When the host first logged in.
    pub ready: Option<Timestamp>,
    /// When the host was last logged in, or a little earlier.
    pub attended: Option<Timestamp>,
    /// When the provider confirmed that it was gone.
    pub gone: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    /// Never too early, so that the cost is never too low.
    pub from: Timestamp,
    pub until: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub cause: Cause,
    /// A phrase that follows the machine's name, such as "was taken back by its provider".
    pub reason: String,
    pub at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Released,
    /// The provider made nothing, so it cost nothing.
    Unavailable,
    Failed,
    Revoked,
    Expired,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl Rental {
    /// Its name in the fleet.
    pub fn machine(&self) -> String {
        format!("{}-{}", self.lot.cloud, self.id.0)
    }

    pub fn tenants(&self) -> impl Iterator<Item = &Stay> {
        self.stays.iter().filter(|stay| stay.until.is_none())
    }

    /// Each job that has or had a slot on it.
    pub(crate) fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.stays.iter().map(|stay| stay.job).unique()
    }

    pub fn idle_since(&self) -> Option<Timestamp> {
        self.stays.iter().try_fold(self.times.ordered, |latest, stay| Some(latest.max(stay.until?)))
    }

    pub fn lifetime(&self, now: Timestamp) -> Duration {
        self.times.gone.unwrap_or(now).since(self.times.ordered)
    }

    pub fn was_revoked(&self) -> bool {
        self.end.as_ref().is_some_and(|end| end.cause == Cause::Revoked)
    }

    /// Dollars so far, by the host's own clock. It errs on the high side: start-up counts in full.
    pub fn cost(&self, now: Timestamp) -> f64 {
        let never_was = self.stage == RentalStage::Ended && self.instance.is_none();
        let was_refused = self.end.as_ref().is_some_and(|end| end.cause == Cause::Unavailable);
        if (never_was || was_refused) && !self.may_have_run {
            return 0.0;
        }
        let (offer, until) = (&self.lot.offer, self.times.gone.unwrap_or(now));
        let ran = self.running_time(now).max(offer.minimum);
        hours(ran) * self.price
            + hours(self.paused(until)) * offer.stopped_price
            + self.traffic_cost
    }

    /// It cannot have run beyond an expiry that something enforces.
    pub(crate) fn running_time(&self, now: Timestamp) -> Duration {
        let until = self.times.gone.unwrap_or(now);
        let enforced = self.lease.filter(|_| self.lot.offer.enforcer != Enforcer::Nobody);
        let until = enforced.map_or(until, |lease| until.min(lease.reserved_until));
        until.since(self.times.ordered).saturating_sub(self.paused(until))
    }

    fn paused(&self, until: Timestamp) -> Duration {
        self.pauses.iter().map(|p| p.until.map_or(until, |end| end.min(until)).since(p.from)).sum()
    }

    /// A job's part of the cost. Idle time is shared out too, so the parts add up to the whole.
    pub fn cost_to(&self, job: JobId, now: Timestamp) -> f64 {
        let length = |stay: &Stay| stay.until.unwrap_or(now).since(stay.from).as_secs_f64() + 1e-3;
        let own: f64 = self.stays.iter().filter(|stay| stay.job == job).map(length).sum();
        let all: f64 = self.stays.iter().map(length).sum();
        if own > 0.0 { self.cost(now) * own / all } else { 0.0 }
    }
}

pub(crate) fn hours(span: Duration) -> f64 {
    span.as_secs_f64() / 3600.0
}
