//! A rental's stored record, which holds all that is needed to find the machine again and to work
//! out its cost.

mod id;

use std::{fmt, time::Duration};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

pub use self::id::RentalId;
use crate::{
    CloudOffer, CloudRules, Enforcer, ExpectedTraffic, Instance, Job, JobId, Lease, Purpose,
    Timestamp, dollars, format_duration,
    lease::{WIND_DOWN, term::term},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rental {
    pub id: RentalId,
    pub cloud_offer: CloudOffer,
    /// The label that identifies the rental at its provider. Only a duplicate of the same order
    /// shares it.
    pub label: String,
    pub image: Option<String>,
    /// The price while the machine runs, in dollars an hour.
    pub price: f64,
    pub stage: RentalStage,
    /// The instance as the provider last described it.
    pub instance: Option<Instance>,
    /// How long the jobs want the machine to run in all. `None` stands for the cloud's `expiry`.
    pub term: Option<Duration>,
    /// The part of the term that is paid for, and the money that is reserved for it.
    pub lease: Option<Lease>,
    /// Every slot that has been assigned to the rental, now or earlier.
    pub assignments: Vec<SlotAssignment>,
    pub times: RentalTimes,
    /// The periods in which the machine was stopped, oldest first.
    pub pauses: Vec<Pause>,
    /// The estimated cost of downloading the machine's image, in dollars.
    pub image_cost: f64,
    /// The cost in dollars of the traffic since the first login, by the machine's own counters.
    pub traffic_cost: f64,
    pub expected_traffic: ExpectedTraffic,
    /// The lowest latency that the host has measured.
    pub latency: Option<Duration>,
    /// The highest bandwidth that the host has measured, in megabits a second.
    pub bandwidth: Option<f64>,
    /// If the order got no answer, the provider's list of instances is searched for it until then.
    pub unanswered_until: Option<Timestamp>,
    /// Whether an unanswered order may have created a machine that vanished before it was listed.
    pub may_have_run: bool,
    /// The time until which the rental stays assigned to jobs that have ended, because their
    /// results are still on it.
    pub kept_for_results_until: Option<Timestamp>,
    /// Why the rental ends. This is set as soon as its end is decided.
    pub end: Option<End>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RentalStage {
    /// The order is recorded, and the provider may or may not have received it.
    #[default]
    Ordering,
    /// The instance exists, and has yet to accept the host's login.
    Starting,
    Ready,
    /// The machine stopped itself. It is started again for its results, if there is money for that.
    Stopped,
    /// The members on the machine are being stopped.
    Draining,
    /// The machine is being destroyed, and the provider has yet to confirm that it is gone.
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
    /// When the provider first reported the machine as running.
    pub booted: Option<Timestamp>,
    /// When the host first logged in.
    pub ready: Option<Timestamp>,
    /// The last time at which the SSH connection is known to have been up.
    pub last_contact: Option<Timestamp>,
    /// When the provider confirmed that the machine was gone.
    pub gone: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    /// When the machine stopped. An estimate errs late, so that the cost is never too low.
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
    /// schedhost no longer needed the machine, or the user ran `down`.
    Released,
    /// The provider created no machine, so the rental cost nothing.
    Unavailable,
    /// The machine did not start, failed its check or became unreachable.
    Failed,
    /// The provider took the machine back, as it may with a spot machine.
    Revoked,
    /// The lease ran out.
    Expired,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl Rental {
    /// Returns the name of the rental's machine in the fleet.
    pub fn machine(&self) -> String {
        format!("{}-{}", self.cloud_offer.cloud, self.id.0)
    }

    /// Describes what is ordered, with its price and time limit if it costs money.
    pub(crate) fn describe_order(&self) -> String {
        let offer = &self.cloud_offer.offer;
        let Some(lease) = self.lease else { return offer.to_string() };
        let limit = format_duration(lease.wind_down.since(self.times.ordered));
        format!(
            "{offer} at {} an hour; its jobs are stopped after {limit}, so that their results can \
             be downloaded before it expires",
            dollars(self.price)
        )
    }

    pub fn current_assignments(&self) -> impl Iterator<Item = &SlotAssignment> {
        self.assignments.iter().filter(|assignment| assignment.until.is_none())
    }

    /// Ends the current assignments that `leaves` selects.
    pub(crate) fn end_assignments(
        &mut self,
        leaves: impl Fn(&SlotAssignment) -> bool,
        now: Timestamp,
    ) {
        for assignment in &mut self.assignments {
            if assignment.until.is_none() && leaves(assignment) {
                assignment.until = Some(now);
            }
        }
    }

    /// Returns each job that has or had a slot on the rental.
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

    /// Returns the cost so far in dollars, by the host's own clock. The figure errs on the high
    /// side, because start-up counts in full.
    pub fn cost(&self, now: Timestamp) -> f64 {
        let never_existed = self.stage == RentalStage::Ended && self.instance.is_none();
        let was_refused = self.end.as_ref().is_some_and(|end| end.cause == Cause::Unavailable);
        if (never_existed || was_refused) && !self.may_have_run {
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

    /// Returns the expected cost in dollars of the image and of all the jobs' traffic.
    pub fn traffic_estimate(&self) -> f64 {
        self.image_cost + self.expected_traffic.before_results + self.expected_traffic.results
    }

    /// Returns the most that the rental can cost within its lease.
    pub fn reservation(&self, now: Timestamp) -> f64 {
        let Some(lease) = self.lease else { return self.cost(now) };
        let traffic_left = (lease.traffic - self.traffic_cost).max(0.0);
        self.cost(lease.end().max(now)) + traffic_left + self.expected_traffic.results
    }

    /// Returns when billing ended, or `now`. If the machine has not been seen since it expired, its
    /// disk is assumed to have been billed until the lease's money for a stopped disk ran out.
    fn billed_until(&self, now: Timestamp) -> Timestamp {
        let until = self.times.gone.unwrap_or(now);
        let enforced = self.lease.filter(|_| self.cloud_offer.offer.enforcer != Enforcer::Nobody);
        let end_of_last_pause = self.pauses.last().map(|pause| pause.until.unwrap_or(until));
        enforced.map_or(until, |lease| {
            until.min(lease.end().max(end_of_last_pause.unwrap_or_default()))
        })
    }

    /// Returns whether the machine stopped itself, and has not accepted a login since.
    pub(crate) fn has_stopped_since_login(&self) -> bool {
        self.times.ready.is_some()
            && matches!(self.stage, RentalStage::Stopped | RentalStage::Starting)
    }

    /// Returns whether the machine is to be destroyed as soon as its members are gone.
    pub(crate) fn is_leaving(&self) -> bool {
        self.stage == RentalStage::Draining
            || (self.end.is_some() && self.has_stopped_since_login())
    }

    /// Returns whether the machine stays stopped, with its results, for lack of money to start it.
    pub fn awaits_restart_money(&self) -> bool {
        self.stage == RentalStage::Stopped && self.pauses.last().is_some_and(|p| p.until.is_none())
    }

    /// Returns whether the machine runs only so that its results can be downloaded.
    pub(crate) fn is_for_download(&self) -> bool {
        self.lease.is_some_and(|lease| lease.purpose != Purpose::Work)
    }

    /// Returns whether the lease can be extended. A limit that the provider enforces cannot be
    /// changed while the machine runs.
    pub(crate) fn can_be_extended(&self) -> bool {
        self.lease.is_some()
            && self.cloud_offer.offer.enforcer != Enforcer::Provider
            && !self.is_for_download()
    }

    /// Returns how long the rental may run in all, if there is money for that.
    pub(crate) fn term_under(&self, rules: &CloudRules) -> Duration {
        let term = self.term.unwrap_or(rules.expiry);
        term.min(self.cloud_offer.offer.lasts.unwrap_or(Duration::MAX))
    }

    /// Returns whether the term is shorter than the cloud's `expiry` because the jobs need no more.
    pub(crate) fn has_fitted_term(&self, rules: &CloudRules) -> bool {
        self.term.is_some_and(|term| term < rules.expiry)
    }

    /// Returns the term that the rental needs for a job with this `assignment`, or zero if the
    /// job's `max_run` fits in the present term.
    pub(crate) fn term_for(
        &self,
        job: &Job,
        assignment: &SlotAssignment,
        rules: &CloudRules,
        now: Timestamp,
    ) -> Duration {
        let own_term = term(&job.spec, &self.cloud_offer.offer, rules, 0);
        let Some(max_run) = job.spec.max_run else { return own_term };
        let launched = job.open_attempt().and_then(|attempt| attempt.launched);
        let run_left = launched.map_or(max_run, |launched| (launched + max_run).since(now));
        let ran = self.running_time(now);
        if run_left.saturating_add(ran + WIND_DOWN) <= self.term.unwrap_or(rules.expiry) {
            return Duration::ZERO;
        }
        // A job that is stuck in its setup must not keep a machine for ever.
        let most = if rules.jobs_may_outlast_expiry {
            assignment.from.since(self.times.ordered) + own_term.max(rules.expiry)
        } else {
            rules.expiry
        };
        (ran + own_term).min(most)
    }

    /// Returns how long the machine has run. It cannot have run beyond an expiry that its provider
    /// or its watchdog enforces.
    pub(crate) fn running_time(&self, now: Timestamp) -> Duration {
        let until = self.times.gone.unwrap_or(now);
        let enforced = self.lease.filter(|_| self.cloud_offer.offer.enforcer != Enforcer::Nobody);
        let until = enforced.map_or(until, |lease| until.min(lease.reserved_until));
        until.since(self.times.ordered).saturating_sub(self.paused(until))
    }

    fn paused(&self, until: Timestamp) -> Duration {
        self.pauses.iter().map(|p| p.until.map_or(until, |end| end.min(until)).since(p.from)).sum()
    }

    /// Returns a job's part of the cost. Idle time is shared out too, so the parts add up to the
    /// whole.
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
