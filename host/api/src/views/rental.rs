//! The view of a rented machine.

use std::time::Duration;

use schedhost_core::{End, JobId, Offer, RentalId, RentalStage, RentalTimes, Timestamp, Usage};
use schedhost_ssh::Rented;
use serde::{Deserialize, Serialize};

/// A rental. All amounts of money are in dollars, as of the moment when the view was made.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RentalView {
    pub id: RentalId,
    /// The name of the rental's machine in the fleet.
    pub name: String,
    pub cloud: String,
    /// The label that identifies the rental at its provider.
    pub label: String,
    /// The provider's own id for the machine, once that is known.
    pub provider_id: Option<String>,
    pub offer: Offer,
    pub stage: RentalStage,
    /// Each job that has or had a slot on the rental.
    pub jobs: Vec<JobId>,
    /// Those of `jobs` that have a slot on it now.
    pub current_jobs: Vec<JobId>,
    pub times: RentalTimes,
    pub lifetime: Duration,
    /// When the rental's lease runs out.
    pub expiry: Option<Timestamp>,
    /// Why the rental ends. This is set as soon as its end is decided.
    pub end: Option<End>,
    pub price_per_hour: f64,
    pub cost: f64,
    /// The most that the rental can cost within its lease.
    pub reservation: f64,
    /// The expected cost of the machine's image and of all its jobs' traffic.
    pub traffic_estimate: f64,
    pub latency: Option<Duration>,
    pub bandwidth_mbps: Option<f64>,
    /// What its members use at present. Only a list of rentals from a running scheduler has this.
    pub usage: Option<Usage>,
    /// How to log in from the daemon's machine, once the provider has reported a route.
    pub login: Option<Rented>,
}
