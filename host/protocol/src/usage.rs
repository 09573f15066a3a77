//! Defines the samples of what a member uses. A figure is `None` if it could not be measured.

use serde::{Deserialize, Serialize};

use crate::process::Member;

/// Says what is to be sampled.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub member: Member,
    /// The member's GPUs, by their numbers in `nvidia-smi`.
    pub gpus: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    /// The number of CPUs that were busy since the last sample, in thousandths.
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// Those of the member's GPUs that `nvidia-smi` listed.
    pub gpus: Vec<GpuSample>,
}

/// The use of a whole GPU, by all its processes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuSample {
    pub index: u32,
    pub percent: Option<u32>,
    pub memory_mib: Option<u32>,
}
