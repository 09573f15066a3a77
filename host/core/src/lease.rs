//! Works out how long a machine may be kept, and how its money is divided between running, traffic,
//! a stopped disk and the download of its results.

use std::{iter::Sum, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    CloudRules, Enforcer, Job, JobSpec, Offer, Rental, SlotAssignment, Timestamp, rental::hours,
};

/// The time that jobs get to save and to have their results downloaded before an expiry.
pub(crate) const WIND_DOWN: Duration = Duration::from_mins(5);
/// The running time that is reserved beyond an expiry, to start a stopped machine and download its
/// results.
const RESTART_TIME: Duration = Duration::from_mins(10);
/// The longest that a machine gets to stop itself before its provider deletes it.
const SHUTDOWN_TIME: Duration = Duration::from_mins(1);
/// When money is short, no reserve takes more than one part in this many, so that work gets done.
const RESERVE_PARTS: u32 = 4;
/// This is about the longest time limit that providers accept.
const LONGEST_TERM: Duration = Duration::from_hours(100 * 24);
/// The link speed that is assumed of an offer that states none, in megabits a second.
const ASSUMED_BANDWIDTH: f64 = 50.0;

/// How long a machine that costs money may be kept, and what is reserved for it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    /// When the machine's jobs are stopped, to leave them time to save.
    pub wind_down: Timestamp,
    /// When the machine stops itself if it has results, and otherwise destroys itself.
    pub expiry: Timestamp,
    /// The machine's running cost is reserved up to this time, which pays for one more start.
    pub reserved_until: Timestamp,
    /// The cost of the stopped machine's disk is reserved up to this time.
    pub disk_until: Timestamp,
    /// The dollars that are reserved for traffic, including what has been counted already.
    pub traffic: f64,
    /// Whether the budget made the lease shorter than the rental's term.
    pub cut_by_budget: bool,
    pub purpose: Purpose,
    /// The expiry before the last extension. The machine obeys it until it is sent the new one.
    pub former_expiry: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    #[default]
    Work,
    /// The machine runs only so that its results can be downloaded, and starts no job.
    Download,
    /// This is like `Download`, for a host that came back after the disk's reserve was spent. Its
    /// cost may exceed the budget's total.
    LateDownload,
}

impl Lease {
    /// Returns the latest time at which the machine runs. A provider is given this limit and not
    /// the expiry, so that the machine can stop first and keep its disk.
    pub fn cutoff(&self) -> Timestamp {
        self.expiry + SHUTDOWN_TIME.min(self.reserved_until.since(self.expiry) / 8)
    }

    /// Returns the time after which nothing is reserved for the machine.
    pub fn end(&self) -> Timestamp {
        self.disk_until.max(self.reserved_until)
    }

    /// Creates a lease that starts `now`. It runs for `term`, or less if `paid` is too short.
    fn new(now: Timestamp, paid: Duration, term: Duration) -> Self {
        let restart = RESTART_TIME.min(paid / RESERVE_PARTS);
        let life = term.min(paid - restart);
        let expiry = now + life;
        Self {
            wind_down: expiry.before(WIND_DOWN.min(life / 4)),
            expiry,
            reserved_until: expiry + restart,
            disk_until: expiry + restart,
            traffic: 0.0,
            cut_by_budget: life < term,
            purpose: Purpose::Work,
            former_expiry: None,
        }
    }

    /// Returns this lease with its end `span` later. The disk's reserve pays for the wait.
    pub(crate) fn postponed(self, span: Duration) -> Self {
        Self {
            wind_down: self.wind_down + span,
            expiry: self.expiry + span,
            reserved_until: self.reserved_until + span,
            ..self
        }
    }

    /// Returns this lease with its end `span` sooner, for lack of money.
    pub(crate) fn shortened(self, span: Duration) -> Self {
        Self {
            wind_down: self.wind_down.before(span),
            expiry: self.expiry.before(span),
            reserved_until: self.reserved_until.before(span),
            disk_until: self.disk_until.before(span),
            cut_by_budget: true,
            ..self
        }
    }
}

/// The expected costs in dollars of one machine, or of several that are ordered together.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Costs {
    /// The cost of an hour of running.
    pub rate: f64,
    /// The cost of transferring the image, project, data and packages, without which no job starts.
    pub setup: f64,
    /// The cost of the last download of the results.
    results: f64,
    /// The cost of the minimum time that is billed.
    minimum: f64,
    /// The cost of running through the whole term.
    running: f64,
    /// The cost of the traffic that is expected of running jobs.
    traffic: f64,
    /// The cost of keeping a stopped machine's disk for the cloud's `keep_disk`.
    disk: f64,
}

impl Costs {
    /// Returns the future costs of a rental that has yet to run for `term`, and is set up already.
    pub fn remaining(rental: &Rental, rules: &CloudRules, term: Duration) -> Self {
        Self {
            rate: rental.price,
            setup: 0.0,
            results: rental.expected_traffic.results,
            minimum: 0.0,
            running: hours(term.saturating_add(RESTART_TIME)) * rental.price,
            traffic: (rental.expected_traffic.before_results - rental.traffic_cost).max(0.0),
            disk: hours(keep_time(rental, rules)) * rental.cloud_offer.offer.stopped_price,
        }
    }

    /// Returns the costs of a rental that is about to be ordered.
    pub fn of_order(rental: &Rental, rules: &CloudRules) -> Self {
        let setup_traffic = rental.expected_traffic.setup;
        let costs = Self::remaining(rental, rules, rental.term_under(rules));
        Self {
            setup: rental.image_cost + setup_traffic,
            minimum: hours(rental.cloud_offer.offer.minimum) * rental.price,
            traffic: (costs.traffic - setup_traffic).max(0.0),
            ..costs
        }
    }

    /// Returns the least money for which the machines can be set up and then run for `shortest`.
    pub fn least(&self, shortest: Duration) -> f64 {
        self.setup + self.results + self.minimum.max(hours(shortest) * self.rate)
    }
}

impl Sum for Costs {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, costs| Self {
            rate: sum.rate + costs.rate,
            setup: sum.setup + costs.setup,
            results: sum.results + costs.results,
            minimum: sum.minimum + costs.minimum,
            running: sum.running + costs.running,
            traffic: sum.traffic + costs.traffic,
            disk: sum.disk + costs.disk,
        })
    }
}

/// The division of a sum between running time and reserves. Machines that share the sum get the
/// same division, so they expire together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Funding {
    /// The running time that is paid for.
    paid: Duration,
    /// The parts of the wanted reserves that are granted, from 0 to 1.
    disk_share: f64,
    traffic_share: f64,
}

impl Funding {
    pub fn divide(dollars: f64, costs: Costs) -> Self {
        let rest = (dollars - costs.setup - costs.results).max(0.0);
        let part = rest / f64::from(RESERVE_PARTS);
        let surplus = rest - costs.running;
        let free = (rest - costs.minimum).max(0.0);
        let disk = costs.disk.min(part.max(surplus - costs.traffic.min(part))).min(free);
        let traffic = costs.traffic.min(part.max(surplus - disk)).min(free - disk);
        let share = |granted: f64, wanted: f64| if wanted > 0.0 { granted / wanted } else { 1.0 };
        Self {
            paid: time_for(rest - disk - traffic, costs.rate),
            disk_share: share(disk, costs.disk),
            traffic_share: share(traffic, costs.traffic),
        }
    }

    /// Returns the lease of one of the machines, whose own costs are `costs`.
    pub fn lease(
        &self,
        rental: &Rental,
        rules: &CloudRules,
        costs: Costs,
        now: Timestamp,
    ) -> Lease {
        let term = rental.term_under(rules).saturating_sub(rental.running_time_before(now));
        let lease = Lease::new(now, self.paid, term);
        let setup_traffic = (costs.setup - rental.image_cost).max(0.0);
        Lease {
            disk_until: lease.reserved_until + keep_time(rental, rules).mul_f64(self.disk_share),
            traffic: rental.traffic_cost + setup_traffic + costs.traffic * self.traffic_share,
            ..lease
        }
    }
}

impl Rental {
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
        let own_term = job.spec.term(&self.cloud_offer.offer, rules, 0);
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

    /// Returns a lease for more work, paid from the `dollars` that are left to the rental.
    pub(crate) fn work_lease(&self, rules: &CloudRules, dollars: f64, now: Timestamp) -> Lease {
        let term = self.term_under(rules).saturating_sub(self.running_time_before(now));
        let costs = Costs::remaining(self, rules, term);
        Funding::divide(dollars, costs).lease(self, rules, costs, now)
    }

    /// Returns a lease for downloading the results, paid from the `dollars` that are left to the
    /// rental. Half of the disk's reserve is kept back, in case the download does not finish.
    pub(crate) fn download_lease(&self, rules: &CloudRules, dollars: f64, now: Timestamp) -> Lease {
        let dollars = (dollars - self.expected_traffic.results).max(0.0);
        let stopped_price = self.cloud_offer.offer.stopped_price;
        let disk_left = self.lease.map_or(Duration::ZERO, |lease| lease.end().since(now));
        let kept_back = (hours(disk_left) * stopped_price).min(dollars) / 2.0;
        // A download that is stuck must not keep a machine running without end.
        let overtime = rules.boot * 8;
        let term =
            (self.term_under(rules) + overtime).saturating_sub(self.running_time_before(now));
        let lease = Lease::new(now, time_for(dollars - kept_back, self.price), term.min(overtime));
        let left = dollars - hours(lease.reserved_until.since(now)) * self.price;
        let keep = keep_time(self, rules).min(time_for(left, stopped_price));
        Lease {
            disk_until: lease.reserved_until + keep,
            traffic: self.traffic_cost,
            purpose: Purpose::Download,
            ..lease
        }
    }

    /// Returns the running time so far. A rental with no lease yet has not been ordered, so it has
    /// not run, whatever the time is.
    fn running_time_before(&self, now: Timestamp) -> Duration {
        self.lease.map_or(Duration::ZERO, |_| self.running_time(now))
    }
}

impl JobSpec {
    /// Returns the shorter of the job's `estimate` and `max_run`, if it has either.
    pub fn run_time(&self) -> Option<Duration> {
        self.estimate.into_iter().chain(self.max_run).min()
    }

    /// Returns how long a machine that is rented for this job should be allowed to run.
    ///
    /// Only `max_run` shortens that, since an `estimate` may be wrong. Each of the job's earlier
    /// `attempts` adds time for setup, in case a slow setup used up its last lease.
    pub(crate) fn term(&self, offer: &Offer, rules: &CloudRules, attempts: usize) -> Duration {
        let bandwidth = offer.bandwidth.filter(|rate| *rate >= 1.0).unwrap_or(ASSUMED_BANDWIDTH);
        let megabits = self.setup_traffic().inbound as f64 * 8e-6;
        let transfer = Duration::try_from_secs_f64(megabits / bandwidth).unwrap_or(LONGEST_TERM);
        let setup = rules.boot * 3 * (1 + attempts.min(30) as u32) + transfer;
        let with_overhead = |run: Duration| {
            let spans = [run, self.grace, setup, WIND_DOWN];
            spans.into_iter().fold(Duration::ZERO, Duration::saturating_add).min(LONGEST_TERM)
        };
        let wanted = match (self.max_run, self.estimate) {
            (Some(limit), _) => with_overhead(limit),
            (None, Some(estimate)) => {
                with_overhead(estimate.saturating_add(estimate / 4)).max(rules.expiry)
            }
            (None, None) => rules.expiry,
        };
        if rules.jobs_may_outlast_expiry { wanted } else { wanted.min(rules.expiry) }
    }
}

/// Returns how long the machine's disk should be kept for a host that is away.
fn keep_time(rental: &Rental, rules: &CloudRules) -> Duration {
    match rental.cloud_offer.offer.enforcer {
        Enforcer::Nobody => Duration::ZERO,
        Enforcer::Provider | Enforcer::Watchdog => rules.keep_disk,
    }
}

/// Returns how long these dollars last at this hourly price.
pub(crate) fn time_for(dollars: f64, price: f64) -> Duration {
    if price <= 0.0 {
        return Duration::MAX;
    }
    Duration::try_from_secs_f64(dollars.max(0.0) / price * 3600.0).unwrap_or(Duration::MAX)
}
