//! The accounts. Each rental's cost is reserved up to the end of its lease, which something other
//! than the host enforces. So the total holds while the host is away.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Provisioner;
use crate::{Allowance, RemainingBudget, Rental, RentalId, rental::hours};

/// Limits on all that one state folder rents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    /// Dollars.
    pub total: Option<f64>,
    pub per_hour: Option<f64>,
    pub machines: Option<u32>,
}

impl Provisioner {
    /// Dollars so far.
    pub fn spent(&self) -> f64 {
        self.spent + self.live().map(|rental| rental.cost(self.now)).sum::<f64>()
    }

    /// Dollars that are not spent, whether or not they are reserved.
    pub fn unspent(&self) -> f64 {
        self.total() - self.spent()
    }

    /// Dollars that are neither spent nor reserved. It is negative after an overrun.
    pub(super) fn unreserved(&self) -> f64 {
        let reserved: f64 = self.live().map(|rental| rental.reservation(self.now)).sum();
        self.total() - self.spent - reserved
    }

    /// A machine is not worth renting for less time than this.
    pub fn shortest_rental(&self) -> Duration {
        let rules = self.accounts.values().map(|account| account.rules);
        let shortest = rules.map(|rules| rules.boot.min(rules.expiry) / 3).max();
        shortest.max(Some(self.markets.longest_minimum)).unwrap_or_default()
    }

    pub fn funds(&self) -> RemainingBudget {
        let shortest = hours(self.shortest_rental()).max(1e-9);
        let allowance = |dollars: f64, rate: f64, count: usize| Allowance {
            per_hour: (self.budget.per_hour.unwrap_or(f64::INFINITY) - rate)
                .min(dollars / shortest)
                .max(0.0),
            machines: self.budget.machines.map_or(u32::MAX, |n| n.saturating_sub(count as u32)),
        };
        let dollars = self.unreserved().max(0.0);
        // Most of the money is about to be freed, and a lease made without it would be short.
        let leaving = self.live.values().filter(|tracked| {
            let rental = &tracked.rental;
            rental.end.is_some() && tracked.complaint.is_none() && !rental.is_restarting()
        });
        let unspent = |rental: &Rental| rental.reservation(self.now) - rental.cost(self.now);
        let coming: f64 = leaving.map(|tracked| unspent(&tracked.rental)).sum();
        let usable = if coming > dollars { 0.0 } else { dollars };
        RemainingBudget {
            dollars,
            now: allowance(usable, self.rate(), self.live.len()),
            at_best: allowance(self.unspent(), 0.0, 0),
        }
    }

    /// Whether what is left would only just see the machines through their wind-down. This can be
    /// so only after traffic, strays or a lower budget have taken more than the leases could give.
    pub(super) fn is_nearly_broke(&self) -> bool {
        let wound_down = |rental: &Rental| {
            let margin = rental.lease.map(|lease| lease.expiry.since(lease.wind_down));
            rental.cost(self.now + margin.unwrap_or_default())
        };
        self.spent + self.live().map(wound_down).sum::<f64>() > self.total()
    }

    /// All that a rental may cost: its reservation, and its share of what nobody has reserved.
    pub(super) fn stake(&self, id: RentalId) -> f64 {
        let Some(rental) = self.get(id).filter(|rental| rental.price > 0.0) else { return 0.0 };
        rental.reservation(self.now) + self.unreserved().max(0.0) * rental.price / self.rate()
    }

    /// Dollars an hour.
    pub fn rate(&self) -> f64 {
        self.live().map(|rental| rental.price).sum()
    }

    pub(super) fn total(&self) -> f64 {
        self.budget.total.unwrap_or(f64::INFINITY)
    }
}
