//! Divides a rental's money between running, traffic, a stopped disk and the download of its
//! results.

use std::{iter::Sum, time::Duration};

use super::{Lease, Purpose, RESERVE_PARTS, RESTART_TIME};
use crate::{CloudRules, Enforcer, Rental, Timestamp, rental::hours};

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
        let term = rental.term_under(rules).saturating_sub(running_time_before(rental, now));
        let lease = Lease::new(now, self.paid, term);
        let setup_traffic = (costs.setup - rental.image_cost).max(0.0);
        Lease {
            disk_until: lease.reserved_until + keep_time(rental, rules).mul_f64(self.disk_share),
            traffic: rental.traffic_cost + setup_traffic + costs.traffic * self.traffic_share,
            ..lease
        }
    }
}

/// Returns a lease for more work, paid from the `dollars` that are left to the rental.
pub(crate) fn work_lease(
    rental: &Rental,
    rules: &CloudRules,
    dollars: f64,
    now: Timestamp,
) -> Lease {
    let term = rental.term_under(rules).saturating_sub(running_time_before(rental, now));
    let costs = Costs::remaining(rental, rules, term);
    Funding::divide(dollars, costs).lease(rental, rules, costs, now)
}

/// Returns a lease for downloading the results, paid from the `dollars` that are left to the
/// rental. Half of the disk's reserve is kept back, in case the download does not finish.
pub(crate) fn download_lease(
    rental: &Rental,
    rules: &CloudRules,
    dollars: f64,
    now: Timestamp,
) -> Lease {
    let dollars = (dollars - rental.expected_traffic.results).max(0.0);
    let stopped_price = rental.cloud_offer.offer.stopped_price;
    let disk_left = rental.lease.map_or(Duration::ZERO, |lease| lease.end().since(now));
    let kept_back = (hours(disk_left) * stopped_price).min(dollars) / 2.0;
    // A download that is stuck must not keep a machine running without end.
    let overtime = rules.boot * 8;
    let term =
        (rental.term_under(rules) + overtime).saturating_sub(running_time_before(rental, now));
    let lease = Lease::new(now, time_for(dollars - kept_back, rental.price), term.min(overtime));
    let left = dollars - hours(lease.reserved_until.since(now)) * rental.price;
    let keep = keep_time(rental, rules).min(time_for(left, stopped_price));
    Lease {
        disk_until: lease.reserved_until + keep,
        traffic: rental.traffic_cost,
        purpose: Purpose::Download,
        ..lease
    }
}

/// Returns the running time so far. A rental with no lease yet has not been ordered, so it has
/// not run, whatever the time is.
fn running_time_before(rental: &Rental, now: Timestamp) -> Duration {
    rental.lease.map_or(Duration::ZERO, |_| rental.running_time(now))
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
