//! Defines the messages that belong to no call.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{RawPath, gpu_claims::ForeignClaim, machine::GpuProcess, process::ProcessStatus};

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
}
