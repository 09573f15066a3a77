//! Estimates of what a job sends to and from a rented machine, and of what that costs.

use std::{ops::Add, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Compression, JobSpec, Offer};

const GIGABYTE: u64 = 1_000_000_000;
/// The size of a compressed CUDA image, for an offer that does not state the size of its own.
const IMAGE_GB: f64 = 8.0;
/// PyTorch's CUDA wheels take most of this.
const GPU_PACKAGE_BYTES: u64 = 4 * GIGABYTE;
const CPU_PACKAGE_BYTES: u64 = GIGABYTE;
/// A model's size is not known until the job has run, unless the job gives `model_size`.
pub const ASSUMED_MODEL_BYTES: u64 = GIGABYTE / 4;
/// How often a job is assumed to save, and how long it is assumed to run if it does not say.
const ASSUMED_SAVE_PERIOD: Duration = Duration::from_mins(10);
const ASSUMED_RUN: Duration = Duration::from_hours(1);

/// An amount of traffic in bytes, from the rented machine's point of view.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub inbound: u64,
    pub outbound: u64,
}

impl Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            inbound: self.inbound.saturating_add(other.inbound),
            outbound: self.outbound.saturating_add(other.outbound),
        }
    }
}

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

impl JobSpec {
    fn assumed_model_bytes(&self) -> u64 {
        self.model_bytes.unwrap_or(ASSUMED_MODEL_BYTES)
    }

    /// Returns the traffic that is expected of one of the job's machines, apart from its image.
    pub fn traffic(&self) -> Traffic {
        self.setup_traffic() + self.running_traffic()
    }

    /// Returns what a machine must receive before the job starts: the project, data and packages.
    pub fn setup_traffic(&self) -> Traffic {
        let packages = match (self.installs_packages, self.wants_gpus()) {
            (false, _) => 0,
            (true, false) => CPU_PACKAGE_BYTES,
            (true, true) => GPU_PACKAGE_BYTES,
        };
        Traffic { inbound: self.upload_bytes.saturating_add(packages), outbound: 0 }
    }

    /// Returns the traffic after the job has started: its rounds, checkpoints and outputs.
    pub fn running_traffic(&self) -> Traffic {
        let model = self.assumed_model_bytes();
        let rounds = self.local_sgd.map_or(0, |sgd| {
            let shrinkage = match sgd.compress {
                None => 1,
                Some(Compression::Bf16) => 2,
                Some(Compression::Int8) => 4,
            };
            (model / shrinkage).saturating_mul(sgd.rounds.into())
        });
        let saves = self.checkpoint.as_ref().map_or(0, |checkpoint| {
            let run = self.estimate.or(self.max_run).unwrap_or(ASSUMED_RUN);
            run.as_secs() / checkpoint.every.max(ASSUMED_SAVE_PERIOD).as_secs() + 1
        });
        let downloads = saves + u64::from(self.has_outputs());
        Traffic {
            inbound: rounds,
            outbound: rounds.saturating_add(model.saturating_mul(downloads)),
        }
    }
}

impl Offer {
    /// Returns the cost in dollars of this traffic on a new machine, with the image's download.
    pub fn traffic_cost(&self, traffic: Traffic) -> f64 {
        self.image_cost() + self.transfer_cost(traffic)
    }

    /// Returns the cost in dollars of this traffic alone.
    pub fn transfer_cost(&self, Traffic { inbound, outbound }: Traffic) -> f64 {
        let cost = inbound as f64 * self.inbound_price + outbound as f64 * self.outbound_price;
        cost / GIGABYTE as f64
    }

    /// Returns the cost in dollars of downloading the image, which happens before the host can
    /// count any traffic.
    pub fn image_cost(&self) -> f64 {
        let stated = self.labels.get("image-gb").and_then(|size| size.parse::<f64>().ok());
        let size = stated.filter(|size| (0.0..1e6).contains(size));
        size.unwrap_or(IMAGE_GB) * self.inbound_price
    }
}
