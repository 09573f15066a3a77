//! Keeps the accounts. Each rental's cost is reserved up to the end of its lease, which the
//! provider or a watchdog enforces. So the total holds while the host is away.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Provisioner;
use crate::{Allowance, RemainingBudget, Rental, RentalId, rental::hours};

/// Limits on all that one state folder rents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    /// The most that may be spent in all, in dollars.
    pub total: Option<f64>,
    pub per_hour: Option<f64>,
    pub machines: Option<u32>,
}

impl Provisioner {
    /// Returns the dollars spent so far.
    pub fn spent(&self) -> f64 {
        self.spent + self.live().map(|rental| rental.cost(self.now)).sum::<f64>()
    }

    /// Returns the dollars that are not spent, whether or not they are reserved.
    pub fn unspent(&self) -> f64 {
        self.total() - self.spent()
    }

    /// Returns the dollars that are neither spent nor reserved, which is negative after an overrun.
    pub(super) fn unreserved(&self) -> f64 {
        let reserved: f64 = self.live().map(|rental| rental.reservation(self.now)).sum();
        self.total() - self.spent - reserved
    }

    /// Returns the shortest time for which a machine is worth renting.
    pub fn shortest_rental(&self) -> Duration {
        let rules = self.accounts.values().map(|account| account.rules);
        let shortest = rules.map(|rules| rules.boot.min(rules.expiry) / 3).max();
        shortest.max(Some(self.markets.longest_minimum)).unwrap_or_default()
    }

    pub fn remaining_budget(&self) -> RemainingBudget {
        let shortest = hours(self.shortest_rental()).max(1e-9);
        let allowance = |dollars: f64, rate: f64, count: usize| Allowance {
            per_hour: (self.budget.per_hour.unwrap_or(f64::INFINITY) - rate)
                .min(dollars / shortest)
                .max(0.0),
            machines: self.budget.machines.map_or(u32::MAX, |n| n.saturating_sub(count as u32)),
        };
        let dollars = self.unreserved().max(0.0);
        // If ending rentals are about to free most of the money, nothing may be rented yet, because
        // a lease made without that money would be short.
        let leaving = self.live.values().filter(|entry| {
            let rental = &entry.rental;
            rental.end.is_some()
                && entry.provider_error.is_none()
                && !rental.has_stopped_since_login()
        });
        let unspent = |rental: &Rental| rental.reservation(self.now) - rental.cost(self.now);
        let coming: f64 = leaving.map(|entry| unspent(&entry.rental)).sum();
        let usable = if coming > dollars { 0.0 } else { dollars };
        RemainingBudget {
            dollars,
            now: allowance(usable, self.rate(), self.live.len()),
            at_best: allowance(self.unspent(), 0.0, 0),
        }
    }

    /// Returns whether the money left would only just last through the machines' wind-down. That
    /// happens only if traffic, strays or a lower budget took more than shorter leases could free.
    pub(super) fn is_budget_nearly_spent(&self) -> bool {
        let wound_down = |rental: &Rental| {
            let margin = rental.lease.map(|lease| lease.expiry.since(lease.wind_down));
            rental.cost(self.now + margin.unwrap_or_default())
        };
        self.spent + self.live().map(wound_down).sum::<f64>() > self.total()
    }

    /// Returns the most that a rental may cost: its reservation, and its share of the unreserved
    /// money.
    pub(super) fn spending_limit(&self, id: RentalId) -> f64 {
        let Some(rental) = self.get(id).filter(|rental| rental.price > 0.0) else { return 0.0 };
        rental.reservation(self.now) + self.unreserved().max(0.0) * rental.price / self.rate()
    }

    /// Returns the total price of the live rentals, in dollars an hour.
    pub fn rate(&self) -> f64 {
        self.live().map(|rental| rental.price).sum()
    }

    pub(super) fn total(&self) -> f64 {
        self.budget.total.unwrap_or(f64::INFINITY)
    }
}
