use std::time::Duration;

use schedhost_core::Timestamp;
use schedhost_ssh::{Answers, Rented, Target};
use serde::{Deserialize, Serialize};

use crate::LeaseTerms;

/// A machine as the user described it. What is left out is probed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MachineSpec {
    pub access: Access,
    pub workdir: String,
    /// In thousandths.
    pub cpus: Option<u32>,
    pub memory_mib: Option<u64>,
    pub devices: Option<Vec<u32>>,
    /// Where peers reach it.
    pub address: Option<String>,
    pub activate: Option<String>,
    /// How many folders of ended members stay on it.
    pub keep: u32,
    pub lost_after: Duration,
    /// For a machine with a [`watchdog`](crate::watchdog), which needs the default `workdir`.
    pub lease: Option<LeaseTerms>,
    pub ignored_gpu_processes: IgnoredGpuProcesses,
}

/// Which of other people's processes do not make a GPU count as in use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IgnoredGpuProcesses {
    /// Those of a desktop, such as a remote-desktop server or a browser.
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
            keep: 20,
            lost_after: Duration::from_secs(600),
            lease: None,
            ignored_gpu_processes: IgnoredGpuProcesses::default(),
        }
    }

    /// A machine whose lease, which ends at `expiry`, is renewed after each pause of `every`.
    pub fn rented(access: Rented, expiry: Option<Timestamp>, every: Duration) -> Self {
        Self {
            // The offer says what it has, and whatever runs on its GPUs is ours.
            devices: Some(Vec::new()),
            lease: Some(LeaseTerms { expiry, every }),
            ..Self::new(Access::Rented(access))
        }
    }

    /// Whether processes started under `other` can be found under this.
    pub fn is_same_place(&self, other: &Self) -> bool {
        let is_same_machine = match (&self.access, &other.access) {
            (Access::Rented(one), Access::Rented(other)) => one.known_hosts == other.known_hosts,
            _ => self.destination() == other.destination(),
        };
        is_same_machine && self.workdir == other.workdir
    }

    /// As given to `ssh`; none for this machine.
    pub fn destination(&self) -> Option<&str> {
        match &self.access {
            Access::Local => None,
            Access::Ssh(target) => Some(&target.destination),
            Access::Rented(rented) => Some(rented.routes.first().map_or("", |route| &route.host)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Local,
    Ssh(Target),
    Rented(Rented),
}

/// What it takes to log in, beyond files and the agent. It is never stored.
#[derive(Clone, Default)]
pub struct Login {
    pub password: Option<String>,
    pub answers: Answers,
}
