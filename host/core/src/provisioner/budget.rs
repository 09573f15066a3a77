//! The budget, and what is left of it. Each rental's cost is reserved up to the end of its lease,
//! which the provider or a watchdog enforces. So the total holds while the host is away.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Allowance, RemainingBudget, Rental, Timestamp, rental::hours};

/// An overrun of less than this many dollars is rounding.
const ROUNDING: f64 = 1e-6;

/// Limits on all that one state folder rents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    /// The most that may be spent in all, in dollars.
    pub total: Option<f64>,
    pub per_hour: Option<f64>,
    pub machines: Option<u32>,
}

impl Budget {
    /// Returns the most that may be spent in all, which is infinite if there is no limit.
    pub(super) fn limit(&self) -> f64 {
        self.total.unwrap_or(f64::INFINITY)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BudgetState {
    Sufficient,
    /// The money left would only just last through the machines' wind-down. That happens only if
    /// traffic, strays or a lower budget took more than shorter leases could free.
    NearlySpent,
}

/// One rental's view of the money that all rentals share.
pub trait Funds {
    fn budget(&self) -> Budget;

    /// Returns the balance, given the present state of the rental that asks. This visits every live
    /// rental, so it is called only when a decision depends on it.
    fn balance(&self, rental: &Rental) -> Balance;
}

/// What is spent and what is reserved at one time, in dollars.
pub struct Balance {
    budget: Budget,
    now: Timestamp,
    ended_cost: f64,
    live_cost: f64,
    /// The most that the live rentals can cost within their leases.
    reserved: f64,
    /// What the live rentals would cost if they all began to wind down now.
    wind_down_cost: f64,
    /// The total price of the live rentals, in dollars an hour.
    rate: f64,
    machines: usize,
}

impl Balance {
    pub fn new<'a>(
        budget: Budget,
        ended_cost: f64,
        live: impl Iterator<Item = &'a Rental> + Clone,
        now: Timestamp,
    ) -> Self {
        let wind_down_cost = |rental: &Rental| {
            let margin = rental.lease.map(|lease| lease.expiry.since(lease.wind_down));
            rental.cost(now + margin.unwrap_or_default())
        };
        Self {
            budget,
            now,
            ended_cost,
            live_cost: live.clone().map(|rental| rental.cost(now)).sum(),
            reserved: live.clone().map(|rental| rental.reservation(now)).sum(),
            wind_down_cost: live.clone().map(wind_down_cost).sum(),
            rate: live.clone().map(|rental| rental.price).sum(),
            machines: live.count(),
        }
    }

    pub fn spent(&self) -> f64 {
        self.ended_cost + self.live_cost
    }

    /// Returns the dollars that are not spent, whether or not they are reserved.
    pub fn unspent(&self) -> f64 {
        self.budget.limit() - self.spent()
    }

    /// Returns the dollars that are neither spent nor reserved, which is negative after an overrun.
    pub fn unreserved(&self) -> f64 {
        self.budget.limit() - self.ended_cost - self.reserved
    }

    /// Returns the dollars by which the costs and reservations exceed the total, if they do.
    pub fn overrun(&self) -> Option<f64> {
        Some(-self.unreserved()).filter(|overrun| *overrun >= ROUNDING)
    }

    pub fn state(&self) -> BudgetState {
        if self.ended_cost + self.wind_down_cost > self.budget.limit() {
            BudgetState::NearlySpent
        } else {
            BudgetState::Sufficient
        }
    }

    /// Returns the most that a rental may cost: its reservation, and its share of the unreserved
    /// money.
    pub fn spending_limit(&self, rental: &Rental) -> f64 {
        if rental.price > 0.0 {
            rental.reservation(self.now) + self.unreserved().max(0.0) * rental.price / self.rate
        } else {
            0.0
        }
    }

    /// Returns the dollars that a rental may still spend.
    pub fn left_for(&self, rental: &Rental) -> f64 {
        self.spending_limit(rental) - rental.cost(self.now)
    }

    /// Returns what may still be rented, if no rental is to be shorter than `shortest`. Rentals
    /// that are ending are about to free the dollars in `being_freed`.
    pub fn remaining(&self, shortest: Duration, being_freed: f64) -> RemainingBudget {
        let Budget { per_hour, machines, .. } = self.budget;
        let shortest = hours(shortest).max(1e-9);
        let allowance = |dollars: f64, rate: f64, count: usize| Allowance {
            per_hour: (per_hour.unwrap_or(f64::INFINITY) - rate).min(dollars / shortest).max(0.0),
            machines: machines.map_or(u32::MAX, |most| most.saturating_sub(count as u32)),
        };
        let dollars = self.unreserved().max(0.0);
        // If most of the money is about to be freed, nothing may be rented yet, because a lease
        // made without that money would be short.
        let usable = if being_freed > dollars { 0.0 } else { dollars };
        RemainingBudget {
            dollars,
            now: allowance(usable, self.rate, self.machines),
            at_best: allowance(self.unspent(), 0.0, 0),
        }
    }
}
