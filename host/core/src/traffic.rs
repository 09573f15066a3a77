//! Estimates of what a job sends to and from a rented machine, and of what that costs.

mod expected;

use std::{ops::Add, time::Duration};

pub use self::expected::ExpectedTraffic;

pub(crate) const GIGABYTE: u64 = 1_000_000_000;
/// PyTorch's CUDA wheels take most of this.
pub(crate) const GPU_PACKAGE_BYTES: u64 = 4 * GIGABYTE;
pub(crate) const CPU_PACKAGE_BYTES: u64 = GIGABYTE;
/// A model's size is not known until the job has run, unless the job gives `model_size`.
pub const ASSUMED_MODEL_BYTES: u64 = GIGABYTE / 4;
/// How often a job is assumed to save, and how long it is assumed to run if it does not say.
pub(crate) const ASSUMED_SAVE_PERIOD: Duration = Duration::from_mins(10);
pub(crate) const ASSUMED_RUN: Duration = Duration::from_hours(1);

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
