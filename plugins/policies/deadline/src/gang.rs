//! Summarizes the machines that a job has and the ones that it lacks.

use schedhost_sdk::acquisition::{Job, Marketplace, Stage, hours};

use crate::rule::Mode;

/// A job's required slots that are not on owned machines.
pub struct Gang {
    pub all: Vec<u32>,
    pub missing: Vec<u32>,
    /// The kind of its rentals. This is `Idle` while a slot that allows spot has no machine.
    pub mode: Mode,
    pub is_ready: bool,
    /// The price of its rentals, in dollars an hour.
    pub price: f64,
    /// The dollars that the job could spend, including those reserved for its rentals.
    pub money: f64,
}

impl Gang {
    pub fn of(market: &mut Marketplace, job: &Job) -> Self {
        let mut missing = market.shortfall(job.id);
        missing.retain(|&slot| job.requires(slot));
        let rentals = || market.rentals_of(job.id);
        let tenants = rentals().flat_map(|rental| &rental.tenants).filter(|t| t.job == job.id);
        let all = tenants.map(|tenant| tenant.slot).chain(missing.iter().copied()).collect();
        let may_be_spot = missing.iter().any(|&slot| job.allows_spot(slot));
        let mode = match rentals().map(|rental| rental.lot.offer.spot).max() {
            Some(true) if !may_be_spot => Mode::Spot,
            Some(false) if !may_be_spot => Mode::OnDemand,
            _ => Mode::Idle,
        };
        let reserved = rentals().map(|rental| {
            rental.price * hours(rental.expiry.unwrap_or(0).saturating_sub(market.now()))
        });
        Self {
            all,
            missing,
            mode,
            is_ready: rentals().all(|rental| rental.stage == Stage::Ready),
            price: rentals().map(|rental| rental.price).sum(),
            money: market.budget().dollars + reserved.sum::<f64>(),
        }
    }
}
