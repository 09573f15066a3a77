//! What a rental's traffic is expected to cost.

use serde::{Deserialize, Serialize};

use crate::{JobSpec, Offer, Traffic};

/// The dollars that a rental's traffic is expected to come to, apart from its image.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExpectedTraffic {
    /// The cost in dollars up to the start of the rental's latest job.
    pub setup: f64,
    /// The cost in dollars up to the end of the rental's jobs, apart from `results`.
    pub before_results: f64,
    /// The cost of the last download of the results, which is always kept in reserve.
    pub results: f64,
    /// The project snapshot of the latest job. Another job with the same snapshot needs no setup.
    pub snapshot: String,
}

impl ExpectedTraffic {
    /// Estimates the cost for `members` members of a job on `offer`. `has_files` says that the
    /// machine is set up already.
    pub(crate) fn new(spec: &JobSpec, members: usize, offer: &Offer, has_files: bool) -> Self {
        let setup = if has_files { 0.0 } else { offer.transfer_cost(spec.setup_traffic()) };
        let running = offer.transfer_cost(spec.running_traffic()) * members as f64;
        let model = Traffic { inbound: 0, outbound: spec.assumed_model_bytes() };
        let results = running.min(offer.transfer_cost(model) * members as f64);
        Self {
            setup,
            before_results: setup + running - results,
            results,
            snapshot: spec.snapshot.clone(),
        }
    }
}
