//! Defines the requests that concern a machine as a whole.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use crate::RawPath;

/// Creates the scheduler's folders, starts listening to the wake FIFO, and describes the machine.
#[derive(Clone, Serialize, Deserialize)]
pub struct Probe {
    pub workdir: String,
    /// The id that tells one state folder's files from those of others.
    pub owner_id: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MachineFacts {
    /// The absolute path of the workdir, or of the user's own folder in a shared one.
    pub workdir: String,
    /// The name of this machine's cache, which differs between machines that share a workdir.
    pub cache_name: String,
    pub wake_fifo: String,
    /// The path of the agent's own binary.
    pub agent: String,
    pub user_id: u32,
    pub group_id: u32,
    pub cpus: u32,
    pub memory_mib: u64,
    /// The values of `SSH_CONNECTION` and `CUDA_VISIBLE_DEVICES`.
    pub ssh_connection: Option<String>,
    pub visible_devices: Option<String>,
    pub interfaces: Vec<(String, IpAddr)>,
}

/// Sends [`Event::GpuProcesses`](crate::Event::GpuProcesses) now, and from then on at each change.
#[derive(Clone, Serialize, Deserialize)]
pub struct CheckGpus;

/// A process that uses a GPU for computing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuProcess {
    pub uuid: String,
    pub pid: u32,
    /// The user's name, which is empty for a process in another container.
    pub user: String,
    /// The GPU memory, which is unknown under WSL and wherever the driver does not manage it.
    pub memory_mib: Option<u64>,
    /// This is the program's path, which some programs follow with arguments or replace by a title.
    pub command: String,
}

/// Lists the TCP ports that sockets use.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListBoundPorts;

/// Tells a rental's watchdog that the host is there, and when the lease ends.
#[derive(Clone, Serialize, Deserialize)]
pub struct RenewLease {
    /// The seconds until the expiry, since the two clocks may differ.
    pub remaining_seconds: i64,
    /// A number that makes this renewal differ from the last.
    pub nonce: u32,
}

/// What has happened since the last renewal that was confirmed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Renewal {
    pub received_bytes: u64,
    pub sent_bytes: u64,
    /// How long ago the watchdog stopped the machine, if it did. It is never too long.
    pub stopped_ago: Option<Duration>,
    pub reading: TrafficReading,
}

/// A machine's traffic counters.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TrafficReading {
    /// An id that changes whenever the counters restart from zero.
    pub boot: String,
    /// The bytes received and the bytes sent.
    pub bytes: [u64; 2],
}

/// Confirms that a [`Renewal`] has arrived. Until then, the next one repeats what it held.
#[derive(Clone, Serialize, Deserialize)]
pub struct ConfirmRenewal(pub TrafficReading);

/// Moves to the trash what has not been used for long. Moving is quick and atomic, so no job ever
/// finds half of something.
#[derive(Clone, Serialize, Deserialize)]
pub struct FillTrash {
    pub workdir: RawPath,
    /// The cache folders that this connection needs.
    pub in_use: Vec<RawPath>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct EmptyTrash {
    pub workdir: RawPath,
}
