//! Machines, as the scheduler sees them.

use std::{collections::BTreeMap, fmt, ops::RangeInclusive, time::Duration};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Needs, Timestamp, WHOLE, gpu_name, needs::counted_units};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capacity {
    /// The number of CPUs, in thousandths.
    pub cpus: u32,
    pub memory_mib: u64,
    pub devices: Vec<Device>,
    /// Why the machine's GPUs could not be listed.
    pub gpu_fault: Option<String>,
}

impl fmt::Display for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} MiB of memory", counted_units(self.cpus, "CPU"), self.memory_mib)?;
        if self.devices.is_empty() {
            f.write_str(", no GPU")?;
            if let Some(fault) = &self.gpu_fault {
                write!(f, " ({fault})")?;
            }
            return Ok(());
        }
        let kinds = self.devices.iter().map(|device| (&device.model, device.memory_mib));
        kinds
            .dedup_with_count()
            .try_for_each(|(count, (model, mib))| write!(f, ", {count} x {model} ({mib} MiB)"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Device {
    /// The device's number in `nvidia-smi`.
    pub index: u32,
    pub model: String,
    pub memory_mib: u64,
}

impl Device {
    /// Returns whether the device is of the model and size that `needs` asks for.
    pub fn suits(&self, needs: &Needs) -> bool {
        self.memory_mib >= needs.vram_mib
            && needs.gpu_model.as_ref().is_none_or(|wanted| self.is_named_by(wanted))
    }

    /// Returns whether a job's `gpu` setting matches this device. Unlike an offer, a device whose
    /// name states no size may have more memory than the size in `wanted`, because placement
    /// policies know only names and a minimum of memory.
    pub fn is_named_by(&self, wanted: &str) -> bool {
        let is_larger = |range: RangeInclusive<u64>| self.memory_mib > *range.end();
        gpu_name::is_gpu(&self.model, self.memory_mib, wanted)
            || (gpu_name::vram_range(wanted).is_some_and(is_larger)
                && gpu_name::is_model(&self.model, wanted))
    }

    /// Returns whether `wanted` names `model`, judging by the names alone.
    pub fn is_model(model: &str, wanted: &str) -> bool {
        gpu_name::is_model(model, wanted)
    }
}

/// The state of the connection to a machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Link {
    /// The machine has not answered yet.
    #[default]
    Untried,
    Up,
    Down {
        since: Timestamp,
        why: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MachineRules {
    /// How long the machine may be unreachable before its members are given up.
    pub lost_after: Duration,
    /// Whether only the jobs that name the machine may use it.
    pub reserved: bool,
}

/// A machine's capacity and what is claimed of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MachineView {
    pub name: String,
    pub link: Link,
    pub reserved: bool,
    pub capacity: Capacity,
    pub claimed_cpus: u32,
    pub claimed_memory_mib: u64,
    /// The claimed share of each device in thousandths, by device index.
    pub claimed_devices: BTreeMap<u32, u32>,
    /// The devices that another user's process is using, each with the owner of that process.
    pub foreign: BTreeMap<u32, String>,
}

impl MachineView {
    pub fn free_cpus(&self) -> u32 {
        self.capacity.cpus.saturating_sub(self.claimed_cpus)
    }

    pub fn free_memory_mib(&self) -> u64 {
        self.capacity.memory_mib.saturating_sub(self.claimed_memory_mib)
    }

    pub(crate) fn is_overcommitted(&self) -> bool {
        self.claimed_cpus > self.capacity.cpus || self.claimed_memory_mib > self.capacity.memory_mib
    }

    /// Chooses the devices for one more member, or returns `None` if there is no room for it. The
    /// fullest devices that still have room are chosen first.
    pub(crate) fn fit(&self, needs: &Needs) -> Option<Vec<u32>> {
        let suitable = self.capacity.devices.iter().filter(|device| device.suits(needs));
        let free = suitable.map(|d| d.index).filter(|&d| self.free_share(d) >= needs.gpu_share);
        let devices = free.k_smallest_by_key(needs.gpus as usize, |&d| (self.free_share(d), d));
        let has_room = self.free_cpus() >= needs.cpus && self.free_memory_mib() >= needs.memory_mib;
        (has_room && devices.len() == needs.gpus as usize).then(|| devices.collect())
    }

    pub(crate) fn claim(&mut self, needs: &Needs, devices: &[u32]) {
        self.claimed_cpus += needs.cpus;
        self.claimed_memory_mib += needs.memory_mib;
        for &device in devices {
            *self.claimed_devices.entry(device).or_default() += needs.gpu_share;
        }
    }

    /// Claims room for one more member, and returns whether there was any.
    pub(crate) fn try_claim(&mut self, needs: &Needs) -> bool {
        let Some(devices) = self.fit(needs) else { return false };
        self.claim(needs, &devices);
        true
    }

    pub fn free_share(&self, device: u32) -> u32 {
        if self.foreign.contains_key(&device) {
            return 0;
        }
        WHOLE.saturating_sub(self.claimed_devices.get(&device).copied().unwrap_or(0))
    }
}

/// Where one slot's member is, or is to be.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub slot: u32,
    pub machine: String,
    pub devices: Vec<u32>,
}

/// Why a placement is not valid. Each phrase follows a machine's name and the word "which".
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Misfit {
    #[error("is not a reachable machine")]
    Unreachable,
    #[error("the job may not use")]
    NotAllowed,
    #[error("has too few CPUs free")]
    TooFewCpus,
    #[error("has too little memory free")]
    TooLittleMemory,
    #[error("was not given the number of devices that the job needs")]
    WrongDeviceCount,
    #[error("has no such suitable device free")]
    NoSuchDevice,
}

/// A GPU that another user's process is using.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ForeignDevice {
    pub machine: String,
    pub index: u32,
    pub user: String,
}

impl fmt::Display for ForeignDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} of {} is in use by {}", self.index, self.machine, self.user)
    }
}
