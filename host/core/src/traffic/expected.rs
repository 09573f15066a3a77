//! What a rental's traffic is expected to cost.

use serde::{Deserialize, Serialize};

use crate::{JobSpec, Offer, Traffic};

/// Expected network charges in dollars, without the download of the machine's image. [`Self::new`]
/// gives one job's charges, and a rental adds those of its jobs together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExpectedTraffic {
    /// The cost in dollars up to the start of the rental's latest job.
    pub setup: f64,
    /// The cost in dollars up to the end of the rental's jobs. It includes `setup`, but not `results`.
    pub before_results: f64,
    /// The cost of the last download of the results, which is always kept in reserve so that they
    /// can be fetched after the budget has run out.
    pub results: f64,
    /// The id of the project snapshot of the latest job. Another job with the same snapshot needs no setup.
    pub snapshot: String,
}

impl ExpectedTraffic {
    /// Estimates the cost for `members` members of a job on `offer`. `has_files` says that the
    /// machine is set up already.
    pub(crate) fn new(spec: &JobSpec, members: usize, offer: &Offer, has_files: bool) -> Self {
        let setup = if has_files { 0.0 } else { offer.transfer_cost(spec.setup_traffic()) };
        let running = offer.transfer_cost(spec.running_traffic()) * members as f64;
        let model = Traffic { inbound: 0, outbound: spec.assumed_model_bytes() };
        let model_downloads = offer.transfer_cost(model) * members as f64;
        // The last download is part of `running`, so it cannot cost more.
        let results = model_downloads.min(running);
        Self {
            setup,
            before_results: setup + running - results,
            results,
            snapshot: spec.snapshot.clone(),
        }
    }
}
