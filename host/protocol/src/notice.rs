//! Defines the messages that belong to no call.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    RawPath,
    gpu_claims::ForeignClaim,
    machine::GpuProcess,
    process::ProcessStatus,
    usage::{Sample, Target},
};

/// What the host tells the agent without waiting for a reply.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// Asks for the status of the process with this folder, now and after each change.
    Watch {
        id: u64,
        folder: RawPath,
    },
    Unwatch {
        id: u64,
    },
    /// Asks for a sample of what a member uses, every few seconds.
    StartSampling {
        id: u64,
        target: Target,
    },
    StopSampling {
        id: u64,
    },
}

/// What the agent tells the host unasked.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Status {
        watch: u64,
        status: ProcessStatus,
        /// The present time on the clock of the status.
        uptime: Duration,
    },
    GpuProcesses(Vec<GpuProcess>),
    GpuClaims(Vec<ForeignClaim>),
    Sample {
        id: u64,
        /// This is `None` if none of the member's processes runs.
        sample: Option<Sample>,
    },
}
