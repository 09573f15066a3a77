//! Describes a machine as the user or a cloud gives it.

use std::time::Duration;

use schedhost_core::Timestamp;
use schedhost_ssh::Rented;
use serde::{Deserialize, Serialize};

use crate::{Access, LeaseTerms};

/// A machine as the user described it. What is left out is probed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MachineSpec {
    pub access: Access,
    pub workdir: String,
    /// The number of CPUs, in thousandths.
    pub cpus: Option<u32>,
    pub memory_mib: Option<u64>,
    pub devices: Option<Vec<u32>>,
    /// The address at which peers reach the machine.
    pub address: Option<String>,
    pub activate: Option<String>,
    /// The path of an agent that the user has installed, in place of the embedded one.
    pub agent: Option<String>,
    /// How many folders of ended members stay on the machine.
    pub keep: u32,
    pub lost_after: Duration,
    /// Set for a machine with a [`watchdog`](crate::watchdog), which needs the default `workdir`.
    pub lease: Option<LeaseTerms>,
    pub ignored_gpu_processes: IgnoredGpuProcesses,
}

/// Which of other people's processes do not make a GPU count as in use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IgnoredGpuProcesses {
    /// A desktop's helper processes, such as a remote-desktop server or a browser.
    #[default]
    Helpers,
    All,
    /// Known helpers, and whatever holds fewer MiB than this.
    Below(u64),
    /// Helpers, and the programs with these file names.
    Named(Vec<String>),
}

impl MachineSpec {
    pub fn new(access: Access) -> Self {
        Self {
            access,
            workdir: "~/.schedhost".into(),
            cpus: None,
            memory_mib: None,
            devices: None,
            address: None,
            activate: None,
            agent: None,
            keep: 20,
            lost_after: Duration::from_secs(600),
            lease: None,
            ignored_gpu_processes: IgnoredGpuProcesses::default(),
        }
    }

    /// Describes a rental whose lease ends at `expiry` and is renewed after each pause of `every`.
    pub fn rented(access: Rented, expiry: Option<Timestamp>, every: Duration) -> Self {
        Self {
            // The offer says which GPUs the machine has, and whatever runs on them is ours.
            devices: Some(Vec::new()),
            lease: Some(LeaseTerms { expiry, every }),
            ..Self::new(Access::Rented(access))
        }
    }

    /// Returns whether processes that were started under `other` can be found under this spec.
    pub fn is_same_place(&self, other: &Self) -> bool {
        self.access.is_same_machine(&other.access) && self.workdir == other.workdir
    }

    /// Returns the destination as `ssh` takes it, or `None` for the local machine.
    pub fn destination(&self) -> Option<&str> {
        self.access.destination()
    }
}
