//! What it would take to put some of a job's slots on spot machines, and on demand.

use schedhost_sdk::acquisition::{Job, Lot, Marketplace, Order};

use crate::rule::Mode;

pub struct Quotes {
    /// Roles that allow no spot machine are on demand in this one too.
    pub spot: Option<Vec<Order>>,
    pub on_demand: Option<Vec<Order>>,
    /// Whether spot costs more in all. Traffic can outweigh a lower hourly price.
    pub is_spot_dearer: bool,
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
        let (spot, on_demand) = (quote(true), quote(false));
        let cost = |orders: &[Order]| -> f64 {
            orders.iter().map(|order| order.lot.whole_cost(job, work)).sum()
        };
        let both = spot.as_deref().zip(on_demand.as_deref());
        let is_spot_dearer = both.is_some_and(|(spot, on_demand)| cost(spot) > cost(on_demand));
        Self { spot, on_demand, is_spot_dearer }
    }

    pub fn of(&self, mode: Mode) -> Option<&[Order]> {
        match mode {
            Mode::Idle => None,
            Mode::Spot => self.spot.as_deref(),
            Mode::OnDemand => self.on_demand.as_deref(),
        }
    }

    /// The orders with the lower hourly price, which a budget is likelier to allow.
    pub fn lowest_priced(&self) -> Option<&[Order]> {
        let price = |orders: &[Order]| orders.iter().map(Order::price).sum::<f64>();
        let quotes = self.spot.as_deref().into_iter().chain(self.on_demand.as_deref());
        quotes.min_by(|a, b| price(a).total_cmp(&price(b)))
    }

    /// Dollars an hour.
    pub fn price(&self, mode: Mode) -> Option<f64> {
        Some(self.of(mode)?.iter().map(Order::price).sum())
    }

    /// How long the slowest of the machines takes to receive the job.
    pub fn upload_time(&self, job: &Job) -> u64 {
        let orders = self.spot.iter().chain(&self.on_demand).flatten();
        orders.map(|order| order.lot.upload_time(job.upload_bytes)).max().unwrap_or(0)
    }
}
