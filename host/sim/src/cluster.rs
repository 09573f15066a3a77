//! The machines that a trace is replayed on, and how the trace's jobs are split to fit them.

use std::{cmp::Reverse, fmt, iter, str::FromStr};

use itertools::Itertools;
use schedhost_core::{Capacity, Device, Needs, Role, WHOLE};

pub const MAX_GPUS: u32 = 100_000;

/// Machines with identical GPUs. A flat pool is one machine that has them all.
#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    /// The number of GPUs in each machine, in descending order.
    machines: Vec<u32>,
}

impl Cluster {
    pub fn pool(gpus: u32) -> Result<Self, String> {
        Self::from_groups(&[(1, gpus)])
    }

    /// Builds a cluster from groups, each a number of machines and the GPUs per machine.
    fn from_groups(groups: &[(u32, u32)]) -> Result<Self, String> {
        let sizes = groups.iter().map(|&(count, gpus)| count.saturating_mul(gpus));
        if sizes.clone().contains(&0) || sizes.fold(0, u32::saturating_add) > MAX_GPUS {
            return Err(format!(
                "a cluster has from 1 to {MAX_GPUS} GPUs, and some on each machine"
            ));
        }
        let machines = groups.iter().flat_map(|&(n, gpus)| iter::repeat_n(gpus, n as usize));
        Ok(Self { machines: machines.sorted_by_key(|&gpus| Reverse(gpus)).collect() })
    }

    pub fn gpus(&self) -> u32 {
        self.machines.iter().sum()
    }

    /// Returns each machine's name and capacity. A trace records only GPUs, so the machines have
    /// no other resources, and the jobs need no others.
    pub(crate) fn machines(&self) -> impl Iterator<Item = (String, Capacity)> {
        let digits = self.machines.len().to_string().len();
        self.machines.iter().zip(1..).map(move |(&gpus, number): (_, u32)| {
            let devices = (0..gpus).map(|index| Device { index, ..Device::default() }).collect();
            (format!("m{number:0digits$}"), Capacity { devices, ..Capacity::default() })
        })
    }

    /// Splits a job of `gpus` GPUs into as few members as possible: whole machines first, and
    /// then one member for the remainder. Members of the same size form one role.
    pub(crate) fn roles(&self, gpus: u32) -> Vec<Role> {
        let mut remaining = gpus;
        let mut members = Vec::new();
        for &size in &self.machines {
            members.push(remaining.min(size));
            if remaining <= size {
                break;
            }
            remaining -= size;
        }
        let role = |(slots, gpus): (usize, u32)| Role {
            name: format!("x{gpus}"),
            slots: slots as u32,
            needs: Needs { gpus, gpu_share: WHOLE, ..Needs::default() },
            ..Role::default()
        };
        members.into_iter().dedup_with_count().map(role).collect()
    }
}

/// Parses text such as `8x4,2x8`, which means eight machines with four GPUs and two with eight.
impl FromStr for Cluster {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let group = |text: &str| {
            let (count, gpus) = text.split_once(['x', 'X', '×'])?;
            Some((count.trim().parse().ok()?, gpus.trim().parse().ok()?))
        };
        let groups: Option<Vec<_>> = text.split(',').map(group).collect();
        Self::from_groups(
            &groups.ok_or("write MACHINESxGPUS, such as 8x4, or 8x4,2x8 for two kinds")?,
        )
    }
}

impl fmt::Display for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.gpus(), self.machines.len()) {
            (1, _) => f.write_str("1 GPU"),
            (gpus, 1) => write!(f, "a pool of {gpus} GPUs"),
            (gpus, machines) => write!(f, "{gpus} GPUs in {machines} machines"),
        }
    }
}
