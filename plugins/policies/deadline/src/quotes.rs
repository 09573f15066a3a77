//! Works out the orders that would put some of a job's slots on spot machines, or on demand.

use schedhost_sdk::acquisition::{Job, Lot, Marketplace, Order};

use crate::rule::Mode;

pub struct Quotes {
    /// The orders for spot machines. Roles that allow no spot machine are on demand here too.
    pub spot: Option<Vec<Order>>,
    pub on_demand: Option<Vec<Order>>,
    /// Whether spot costs more in all. Traffic can outweigh a lower hourly price.
    pub spot_costs_more: bool,
}

impl Quotes {
    pub fn new(market: &Marketplace, job: &Job, slots: &[u32], work: u64) -> Self {
        let quote = |spot: bool| {
            let rank = |slot, lot: &Lot| {
                (lot.offer.spot == (spot && job.allows_spot(slot)))
                    .then(|| lot.whole_cost(job, work))
            };
            market.choose(job, slots, rank).ok()
        };
        let spot = quote(true);
        let on_demand = quote(false);
        let cost = |orders: &[Order]| -> f64 {
            orders.iter().map(|order| order.lot.whole_cost(job, work)).sum()
        };
        let both = spot.as_deref().zip(on_demand.as_deref());
        let spot_costs_more = both.is_some_and(|(spot, on_demand)| cost(spot) > cost(on_demand));
        Self { spot, on_demand, spot_costs_more }
    }

    pub fn of(&self, mode: Mode) -> Option<&[Order]> {
        match mode {
            Mode::Idle => None,
            Mode::Spot => self.spot.as_deref(),
            Mode::OnDemand => self.on_demand.as_deref(),
        }
    }

    /// Returns the orders with the lower hourly price, which a budget is likelier to allow.
    pub fn lowest_priced(&self) -> Option<&[Order]> {
        let price = |orders: &[Order]| orders.iter().map(Order::price).sum::<f64>();
        let quotes = self.spot.as_deref().into_iter().chain(self.on_demand.as_deref());
        quotes.min_by(|a, b| price(a).total_cmp(&price(b)))
    }

    /// Returns the price of a mode's orders, in dollars an hour.
    pub fn price(&self, mode: Mode) -> Option<f64> {
        Some(self.of(mode)?.iter().map(Order::price).sum())
    }

    /// Returns how long the slowest of the machines takes to receive the job.
    pub fn upload_time(&self, job: &Job) -> u64 {
        let orders = self.spot.iter().chain(&self.on_demand).flatten();
        orders.map(|order| order.lot.upload_time(job.upload_bytes)).max().unwrap_or(0)
    }
}
