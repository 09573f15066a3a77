//! Makes the views of rentals.

use itertools::Itertools;
use schedhost_api::views::RentalView;
use schedhost_core::{Rental, Timestamp};
use schedhost_runtime::StateFolder;

pub(crate) fn view(rental: &Rental, state: &StateFolder, now: Timestamp) -> RentalView {
    RentalView {
        id: rental.id,
        name: rental.machine(),
        cloud: rental.cloud_offer.cloud.clone(),
        label: rental.label.clone(),
        provider_id: rental.instance.as_ref().map(|instance| instance.id.clone()),
        offer: rental.cloud_offer.offer.clone(),
        stage: rental.stage,
        jobs: rental.assignments.iter().map(|slot| slot.job).unique().collect(),
        current_jobs: rental.current_assignments().map(|slot| slot.job).unique().collect(),
        times: rental.times,
        lifetime: rental.lifetime(now),
        expiry: rental.lease.map(|lease| lease.expiry),
        end: rental.end.clone(),
        price_per_hour: rental.price,
        cost: rental.cost(now),
        reservation: rental.reservation(now),
        traffic_estimate: rental.traffic_estimate(),
        latency: rental.latency,
        bandwidth_mbps: rental.bandwidth,
        usage: None,
        // JSON cannot hold a path that is not UTF-8.
        login: state.access_to(rental).filter(|login| login.key.to_str().is_some()),
    }
}
