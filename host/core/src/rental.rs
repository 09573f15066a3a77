//! A rental's record: all that is needed to find the machine again, and to say what it has cost.

use std::{fmt, time::Duration};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{CloudOffer, Enforcer, ExpectedTraffic, Instance, JobId, Lease, Purpose, Timestamp};

/// A rental's number within its state folder, counted from 1 and never reused.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct RentalId(pub u64);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rental {
    pub id: RentalId,
    pub cloud_offer: CloudOffer,
    /// What the provider knows it by. Only a duplicate of its order shares it.
    pub label: String,
    pub image: Option<String>,
    /// Dollars an hour while it runs.
    pub price: f64,
    pub stage: RentalStage,
    /// As its provider last described it.
    pub instance: Option<Instance>,
    /// How long its jobs want it to run in all. None stands for the cloud's `expiry`.
    pub term: Option<Duration>,
    pub lease: Option<Lease>,
    /// Each slot that has had it.
    pub assignments: Vec<SlotAssignment>,
    pub times: RentalTimes,
    /// When it was stopped, oldest first.
    pub pauses: Vec<Pause>,
    /// The estimated dollars for downloading its image.
    pub image_cost: f64,
    /// The dollars for its traffic since the first login, by its own counters.
    pub traffic_cost: f64,
    pub expected_traffic: ExpectedTraffic,
    /// The lowest that the host has measured.
    pub latency: Option<Duration>,
    /// The highest that the host has measured, in megabits a second.
    pub bandwidth: Option<f64>,
    /// If its order went unanswered, until when its provider's list is watched for what came of it.
    pub unanswered_until: Option<Timestamp>,
    /// Whether a machine may have come of its unanswered order, and gone, while nobody looked.
    pub may_have_run: bool,
    /// Until when its tenants keep it though their jobs have ended, for results that are on it.
    pub kept_for_results_until: Option<Timestamp>,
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
    /// It stopped itself, and is to be started for its results.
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlotAssignment {
    pub job: JobId,
    pub slot: u32,
    pub from: Timestamp,
    pub until: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RentalTimes {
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
        format!("{}-{}", self.cloud_offer.cloud, self.id.0)
    }

    pub fn current_assignments(&self) -> impl Iterator<Item = &SlotAssignment> {
        self.assignments.iter().filter(|assignment| assignment.until.is_none())
    }

    /// Each job that has or had a slot on it.
    pub(crate) fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.assignments.iter().map(|assignment| assignment.job).unique()
    }

    pub fn idle_since(&self) -> Option<Timestamp> {
        self.assignments
            .iter()
            .try_fold(self.times.ordered, |latest, assignment| Some(latest.max(assignment.until?)))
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
        let offer = &self.cloud_offer.offer;
        let ran = self.running_time(now);
        let stopped = self.billed_until(now).since(self.times.ordered).saturating_sub(ran);
        hours(ran.max(offer.minimum)) * self.price
            + hours(stopped) * offer.stopped_price
            + self.image_cost
            + self.traffic_cost
    }

    /// The dollars that its image and all of its jobs' traffic are expected to cost.
    pub fn traffic_estimate(&self) -> f64 {
        self.image_cost + self.expected_traffic.whole + self.expected_traffic.results
    }

    /// The most that it can come to within its lease.
    pub fn reservation(&self, now: Timestamp) -> f64 {
        let Some(lease) = self.lease else { return self.cost(now) };
        let traffic_left = (lease.traffic - self.traffic_cost).max(0.0);
        self.cost(lease.end().max(now)) + traffic_left + self.expected_traffic.results
    }

    /// A machine that nobody has seen since its expiry is taken to have kept its disk for as long as
    /// that was reserved.
    fn billed_until(&self, now: Timestamp) -> Timestamp {
        let until = self.times.gone.unwrap_or(now);
        let enforced = self.lease.filter(|_| self.cloud_offer.offer.enforcer != Enforcer::Nobody);
        let last_seen = self.pauses.last().map(|pause| pause.until.unwrap_or(until));
        enforced.map_or(until, |lease| until.min(lease.end().max(last_seen.unwrap_or_default())))
    }

    /// Whether it stopped itself, and has not let the host in since.
    pub(crate) fn is_restarting(&self) -> bool {
        self.times.ready.is_some()
            && matches!(self.stage, RentalStage::Stopped | RentalStage::Starting)
    }

    /// Whether it is to be destroyed as soon as its members are gone.
    pub(crate) fn is_leaving(&self) -> bool {
        self.stage == RentalStage::Draining || (self.end.is_some() && self.is_restarting())
    }

    /// Whether it stays stopped, with its results, because there is no money to start it.
    pub fn is_parked(&self) -> bool {
        self.stage == RentalStage::Stopped && self.pauses.last().is_some_and(|p| p.until.is_none())
    }

    /// Whether it runs only so that its results can be downloaded.
    pub(crate) fn is_for_download(&self) -> bool {
        self.lease.is_some_and(|lease| lease.purpose != Purpose::Work)
    }

    /// A provider's limit cannot be moved under a running machine.
    pub(crate) fn can_be_extended(&self) -> bool {
        self.lease.is_some()
            && self.cloud_offer.offer.enforcer != Enforcer::Provider
            && !self.is_for_download()
    }

    /// It cannot have run beyond an expiry that something enforces.
    pub(crate) fn running_time(&self, now: Timestamp) -> Duration {
        let until = self.times.gone.unwrap_or(now);
        let enforced = self.lease.filter(|_| self.cloud_offer.offer.enforcer != Enforcer::Nobody);
        let until = enforced.map_or(until, |lease| until.min(lease.reserved_until));
        until.since(self.times.ordered).saturating_sub(self.paused(until))
    }

    fn paused(&self, until: Timestamp) -> Duration {
        self.pauses.iter().map(|p| p.until.map_or(until, |end| end.min(until)).since(p.from)).sum()
    }

    /// A job's part of the cost. Idle time is shared out too, so the parts add up to the whole.
    pub fn cost_to(&self, job: JobId, now: Timestamp) -> f64 {
        let length = |assignment: &SlotAssignment| {
            assignment.until.unwrap_or(now).since(assignment.from).as_secs_f64() + 1e-3
        };
        let own: f64 =
            self.assignments.iter().filter(|assignment| assignment.job == job).map(length).sum();
        let all: f64 = self.assignments.iter().map(length).sum();
        if own > 0.0 { self.cost(now) * own / all } else { 0.0 }
    }
}

pub(crate) fn hours(span: Duration) -> f64 {
    span.as_secs_f64() / 3600.0
}
