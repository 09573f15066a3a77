//! The allocation that launchers are given, and the plan of processes that they return.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{JobId, JobSpec, MemberId, Placement};

/// What a member was given on its machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkspaceInfo {
    /// The member's own copy of the project.
    pub folder: String,
    /// The argv prefix that runs a command as part of this member, in its folder and environment.
    pub enter: Vec<String>,
    /// Where peers reach the machine, and the interface that has that address.
    pub address: Option<String>,
    pub interface: Option<String>,
    pub ports: Vec<u16>,
    /// Whether a checkpoint was put in the member's folder.
    pub restored: bool,
    /// The member's devices, as `CUDA_VISIBLE_DEVICES` names them.
    pub device_ids: Vec<String>,
    /// What a container must see of the machine's files.
    pub mounts: Vec<Mount>,
    /// The names of the variables that the host sets.
    pub variables: Vec<String>,
    /// The member's user, as `UID:GID`.
    pub user: String,
}

/// A file or folder of a machine, and where a container finds it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub source: String,
    pub target: String,
    pub writable: bool,
}

/// The members that are to be launched together.
#[derive(Clone, Debug, PartialEq)]
pub struct Allocation {
    pub job: JobId,
    pub spec: Arc<JobSpec>,
    pub attempt: usize,
    /// The members to launch, in the order of their slots.
    pub member_allocations: Vec<MemberAllocation>,
    /// The job's members that run already.
    pub peers: Vec<MemberAllocation>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MemberAllocation {
    pub member: MemberId,
    pub placement: Placement,
    pub workspace_info: WorkspaceInfo,
    /// The machine's CPUs, in thousandths.
    pub machine_cpus: u32,
    /// The job's members on that machine, this one included.
    pub sharers: u32,
    /// On a rented machine, the member's share of the CPUs that were paid for, in thousandths.
    pub rented_cpus: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub processes: Vec<PlannedProcess>,
    /// Whether the members connect to each other, so that the host should check that they can.
    pub needs_peers: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PlannedProcess {
    pub slot: u32,
    /// The number by which users know the process.
    pub rank: u32,
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The mounts to use if a later launcher puts the process in a container.
    pub mounts: Vec<Mount>,
    /// A command to run, with a signal's name appended, instead of signalling the process.
    pub signal: Option<Vec<String>>,
    /// A command that is run at least once before the member's claim is freed.
    pub clean_up: Option<Vec<String>>,
    /// Facts about the process that one launcher passes to the next.
    pub labels: BTreeMap<String, String>,
}

impl PlannedProcess {
    fn commands(&self) -> impl Iterator<Item = &Vec<String>> {
        [&self.argv].into_iter().chain(&self.signal).chain(&self.clean_up)
    }
}

impl Plan {
    /// Checks a launcher's answer before anything acts on it.
    pub fn check(&self, allocation: &Allocation) -> Result<(), String> {
        if self.processes.is_empty() {
            return Err("it planned no process".into());
        }
        if let Some(rank) = self.processes.iter().map(|process| process.rank).duplicates().next() {
            return Err(format!("it planned rank {rank} twice"));
        }
        let has_nul = |text: &String| text.contains('\0');
        self.processes.iter().try_for_each(|process| {
            let problem = if !allocation
                .member_allocations
                .iter()
                .any(|s| s.placement.slot == process.slot)
            {
                format!("is in slot {}, which is not being launched", process.slot)
            } else if process.commands().any(|argv| argv.first().is_none_or(String::is_empty)) {
                "has no command".into()
            } else if let Some(name) = process.env.keys().find(|name| !is_variable_name(name)) {
                format!("sets {name:?}, which is not a valid variable name")
            } else if process.commands().flatten().chain(process.env.values()).any(has_nul) {
                "has a NUL byte in its command or environment".into()
            } else {
                return Ok(());
            };
            Err(format!("its rank {} {problem}", process.rank))
        })
    }
}

/// Returns whether every POSIX shell, bash included, can export `name` with any value.
pub fn is_variable_name(name: &str) -> bool {
    const RESERVED: [&str; 7] =
        ["BASHOPTS", "BASH_VERSINFO", "EUID", "OPTIND", "PPID", "SHELLOPTS", "UID"];
    !RESERVED.contains(&name)
        && name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
