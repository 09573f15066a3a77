//! The view of an owned machine.

use schedhost_core::{Link, Usage};
use schedhost_ssh::Question;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineView {
    pub name: String,
    /// The machine's SSH destination, or `None` for the daemon's own machine.
    pub ssh: Option<String>,
    pub link: Link,
    /// The question that a person must answer before the machine accepts the login.
    pub question: Option<Question>,
    pub cpus: f64,
    pub free_cpus: f64,
    pub memory_mib: u64,
    pub free_memory_mib: u64,
    pub gpus: Vec<GpuView>,
    /// Why the machine's GPUs could not be listed.
    pub gpu_fault: Option<String>,
    /// The CPUs and the memory that this scheduler's jobs use on the machine.
    pub usage: Option<Usage>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuView {
    /// The device's number in `nvidia-smi`.
    pub index: u32,
    pub model: String,
    pub memory_mib: u64,
    /// The share of the device that a job could claim, in thousandths.
    pub free_share: u32,
    /// The owner of a process that uses the device, and that schedhost did not start.
    pub used_by: Option<String>,
    /// The use of the whole device, while one of this scheduler's jobs runs on it.
    pub usage: Option<Usage>,
}
