//! An order for one machine, and the limits that orders must keep to.

use super::{Allowance, Budget, Lot};

/// A machine to rent for some of a job's slots.
#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    /// The cloud offer, which must be in the offer list of the first slot's market.
    pub lot: Lot,
    /// The slots to assign to the machine, of which there must be at least one.
    pub slots: Vec<u32>,
    /// A bid in dollars per hour, above the offer's price, if the offer takes bids.
    pub bid: Option<f64>,
}

impl Order {
    /// Creates an order at the offer's own price.
    pub fn new(lot: &Lot, slots: impl Into<Vec<u32>>) -> Self {
        Self { lot: lot.clone(), slots: slots.into(), bid: None }
    }

    /// Returns the price in dollars per hour: the bid, or else the offer's price.
    pub fn price(&self) -> f64 {
        self.bid.unwrap_or(self.lot.offer.price)
    }
}

impl Allowance {
    /// Returns whether these orders together are within the limits.
    pub fn covers(&self, orders: &[Order]) -> bool {
        self.after(orders).is_some()
    }

    /// Returns what is left after these orders, or `None` if they exceed the limits.
    pub(super) fn after(self, orders: &[Order]) -> Option<Self> {
        let left = orders.iter().try_fold(self, Self::subtract)?;
        Some(Self { per_hour: left.per_hour.max(0.0), ..left })
    }

    fn subtract(self, order: &Order) -> Option<Self> {
        // The tolerance lets three machines at $0.10 fit in $0.30, despite floating-point rounding.
        let per_hour = Some(self.per_hour - order.price()).filter(|&left| left > -1e-12)?;
        Some(Self { per_hour, machines: self.machines.checked_sub(1)? })
    }
}

impl Default for Budget {
    /// Returns a budget with no limits.
    fn default() -> Self {
        let unlimited = Allowance { per_hour: f64::INFINITY, machines: u32::MAX };
        Self { dollars: f64::INFINITY, now: unlimited, at_best: unlimited }
    }
}
