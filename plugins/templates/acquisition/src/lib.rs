//! Rents the cheapest machine for each member, and releases the machine once it is idle.

use schedhost_sdk::acquisition::{Buyer, HOUR, Job, Lot, MINUTE, Marketplace, Order, Rental, Turn};

/// The fields are the plugin's settings. Mark any state of your own `#[serde(skip)]`.
#[derive(Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Thrifty {
    /// Places not to rent in, as the providers name them.
    avoid_zones: Vec<String>,
}

impl Buyer for Thrifty {
    /// The host calls this whenever a job, a machine, an offer or a rental has changed.
    fn acquire(&mut self, market: &mut Marketplace) {
        market.release_where(Rental::is_idle);
        market.serve(|market, job| match self.rent_for(market, job) {
            Ok(()) => Turn::Served,
            Err(reason) => {
                market.wake_at(market.now() + MINUTE);
                Turn::Wait(reason.into())
            }
        });
    }
}

impl Thrifty {
    /// Rents machines for all of a job's required slots, or rents none and returns why it waits.
    fn rent_for(&self, market: &mut Marketplace, job: &Job) -> Result<(), &'static str> {
        let mut slots = market.shortfall(job.id);
        slots.retain(|&slot| job.requires(slot));
        // Providers rate-limit searches, so none is made while only the budget is in the way.
        let known = self.choose(market, job, &slots);
        if market.is_blocked_by_limits(job, &slots, known.as_deref(), market.budget().now) {
            return Err("waits for the budget");
        }
        // If the offers are stale, this asks the clouds again.
        if !market.refresh(job, &slots, MINUTE) {
            return Err("waits for offers");
        }
        let orders = self.choose(market, job, &slots).ok_or("waits for an offer that suits it")?;
        if market.rent(job.id, orders) { Ok(()) } else { Err("waits for the budget") }
    }

    /// Chooses for each slot the known lot that costs least, traffic included. The market offers
    /// only lots that meet the slot's needs.
    fn choose(&self, market: &Marketplace, job: &Job, slots: &[u32]) -> Option<Vec<Order>> {
        let work = job.work_left(market.now()).unwrap_or(HOUR).max(MINUTE);
        let cost = |_slot, lot: &Lot| {
            (!self.avoid_zones.contains(&lot.offer.zone)).then(|| lot.whole_cost(job, work))
        };
        market.choose(job, slots, cost).ok()
    }
}

schedhost_sdk::export_acquisition!(Thrifty);

#[cfg(test)]
mod tests {
    use schedhost_sdk::acquisition::bench::{Bench, job, lot};

    use super::*;

    #[test]
    fn the_cheapest_allowed_machine_is_rented_and_then_released() {
        let mut bench = Bench::<Thrifty>::new(r#"{"avoid_zones": ["moon"]}"#).unwrap();
        bench.lots = vec![lot("far", 1, 0.10), lot("dear", 1, 0.90), lot("fair", 1, 0.40)];
        bench.lots[0].offer.zone = "moon".into();

        // Job 1 has two members, with one GPU each.
        bench.submit(job(1, 2, 1)).run();
        assert_eq!(bench.housing(), ["fair 1.0", "fair 1.1"]);
        bench.finish(1).run();
        assert_eq!(bench.rentals().count(), 0);
    }
}
