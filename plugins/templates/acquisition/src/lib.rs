//! Rents the cheapest machine for each member, and gives it back once it is idle.

use schedhost_sdk::acquisition::{Buyer, Job, Lot, MINUTE, Marketplace, Order, Rental, Turn};

/// The fields are the plugin's settings. Mark any state of your own `#[serde(skip)]`.
#[derive(Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Thrifty {
    /// Places not to rent in, as the providers name them.
    avoid_zones: Vec<String>,
}

impl Buyer for Thrifty {
    /// Called whenever a job, a machine, an offer or a rental has changed.
    fn acquire(&mut self, market: &mut Marketplace) {
        market.release_where(Rental::is_idle);
        market.serve(|market, job| match self.house(market, job) {
            Ok(()) => Turn::Served,
            Err(reason) => {
                market.wake_at(market.now() + MINUTE);
                Turn::Wait(reason.into())
            }
        });
    }
}

impl Thrifty {
    /// Rents all that a job cannot start without, or nothing, and then says why it waits.
    fn house(&self, market: &mut Marketplace, job: &Job) -> Result<(), &'static str> {
        let mut orders: Vec<Order> = Vec::new();
        let mut cloud = market.rentals_of(job.id).next().map(|rental| rental.lot.cloud.clone());
        for slot in market.shortfall(job.id).into_iter().filter(|&slot| job.requires(slot)) {
            let Some((_, stock, _)) = job.part(slot) else { continue };
            // Each lot meets the slot's needs. If they are stale, this asks the clouds again.
            let lots = market.fresh_lots(stock, MINUTE).ok_or("waits for offers")?;
            let suits = |lot: &&Lot| {
                !self.avoid_zones.contains(&lot.offer.zone)
                    && !orders.iter().any(|order| order.lot.excludes(lot))
                    && (!job.needs_peers() || cloud.as_ref().is_none_or(|it| *it == lot.cloud))
            };
            let cheapest =
                lots.iter().filter(suits).min_by(|a, b| a.offer.price.total_cmp(&b.offer.price));
            let lot = cheapest.ok_or("waits for an offer that suits it")?;
            cloud.get_or_insert_with(|| lot.cloud.clone());
            orders.push(Order::new(lot, [slot]));
        }
        market.rent(job.id, orders).then_some(()).ok_or("waits for the budget")
    }
}

schedhost_sdk::export_acquisition!(Thrifty);

#[cfg(test)]
mod tests {
    use schedhost_sdk::acquisition::bench::{Bench, job, lot};

    use super::*;

    #[test]
    fn it_rents_the_cheapest_that_is_allowed_and_gives_it_back() {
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
