//! Estimates of what a job sends to and from a rented machine, and of what that costs.

mod expected;

use std::{ops::Add, time::Duration};

pub use self::expected::ExpectedTraffic;
use crate::{Compression, JobSpec};

pub(crate) const GIGABYTE: u64 = 1_000_000_000;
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
