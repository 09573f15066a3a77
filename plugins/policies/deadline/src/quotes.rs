//! What it would take to put some of a job's slots on spot machines, and on demand.

use schedhost_sdk::acquisition::{Job, Lot, Marketplace, Order};

use crate::rule::Mode;

pub struct Quotes {
    /// Roles that allow no spot machine are on demand in this one too.
    pub spot: Option<Vec<Order>>,
    pub on_demand: Option<Vec<Order>>,
}

impl Quotes {
    pub fn new(market: &Marketplace, job: &Job, slots: &[u32], work: u64) -> Self {
        let quote = |spot: bool| {
            let rank = |slot, lot: &Lot| {
                (lot.offer.spot == (spot && job.allows_spot(slot)))
                    .then(|| lot.cost(job.upload_bytes, work))
            };
            market.choose(job, slots, rank).ok()
        };
        Self { spot: quote(true), on_demand: quote(false) }
    }

    pub fn of(&self, mode: Mode) -> Option<&[Order]> {
        match mode {
            Mode::Idle => None,
            Mode::Spot => self.spot.as_deref(),
            Mode::OnDemand => self.on_demand.as_deref(),
        }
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
