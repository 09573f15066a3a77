//! The allocation that launchers are given, and the plan of processes that they return.

use std::{collections::BTreeMap, mem, sync::Arc};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    ExternalJob, Handover, JobId, JobSpec, MemberId, Placement, Role,
    delegation::{NAME_SUFFIX_LEN, external_name},
};

/// The nodes cannot be asked for free ports, so each run picks its ports from this range.
const PORTS: std::ops::Range<u32> = 20000..32000;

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

impl Allocation {
    /// Returns the allocation that the launchers of a delegated job are given. It has the user's
    /// roles, with each member on a node that has a placeholder for an address. The last launcher
    /// is left out of the spec.
    pub fn on_nodes(&self, run_id: &str) -> Self {
        let mut spec = JobSpec::clone(&self.spec);
        spec.roles = self.spec.given_roles().to_vec();
        spec.sees_all_gpus = false;
        spec.launchers.pop();
        let WorkspaceInfo { folder, restored, variables, user, .. } = self.submit_host_workspace();
        let run = &run_id[..NAME_SUFFIX_LEN];
        let first_port = u32::from_str_radix(&run[..6], 16).unwrap_or(0);
        let allocation = |(slot, role): (u32, &Role)| {
            let port = |n| (PORTS.start + (first_port + 2 * slot + n) % PORTS.len() as u32) as u16;
            let address = match spec.slot_count() {
                1 => "127.0.0.1".into(),
                _ => format!("node-{slot}.{run}.invalid"),
            };
            let devices = (0..role.needs.gpus).collect_vec();
            MemberAllocation {
                member: MemberId { job: self.job, index: slot as usize },
                workspace_info: WorkspaceInfo {
                    folder: if self.spec.has_files() { folder.clone() } else { ".".into() },
                    address: Some(address),
                    ports: vec![port(0), port(1)],
                    device_ids: devices.iter().map(u32::to_string).collect(),
                    restored,
                    variables: variables.clone(),
                    user: user.clone(),
                    ..WorkspaceInfo::default()
                },
                placement: Placement { slot, machine: format!("node {slot}"), devices },
                machine_cpus: role.needs.cpus,
                sharers: 1,
                rented_cpus: None,
            }
        };
        let member_allocations = (0..).zip(spec.slots()).map(allocation).collect();
        Self {
            job: self.job,
            spec: spec.into(),
            attempt: self.attempt,
            member_allocations,
            peers: Vec::new(),
        }
    }

    pub fn handover(&self, run_id: &str) -> Handover {
        let roles = self.spec.given_roles();
        Handover {
            name: external_name(&self.spec.name, run_id),
            folder: self.beside_project(ExternalJob::FILES),
            log: self.beside_project(ExternalJob::LOG),
            image: roles.iter().find_map(|role| role.requirements.image.clone()),
            max_run: self.spec.max_run,
            // A restart would repeat the same plan, which is not told to resume, and so would
            // overwrite the checkpoint.
            may_restart: roles.iter().all(|role| role.resume_command.is_none()),
        }
    }

    /// Wraps each process in the task script, if the nodes share the submit host's files. The
    /// script finds the process's folder on the shared disk, and sets the user's own variables.
    pub fn wrap(&self, mut plan: Plan) -> Plan {
        let spec = &self.spec;
        let task = self.beside_project(ExternalJob::TASK);
        let roles = spec.given_roles().iter();
        let slots = roles.flat_map(|role| (0..role.slots).map(move |at| (role, at))).collect_vec();
        for (index, process) in plan.processes.iter_mut().enumerate().filter(|_| spec.has_files()) {
            let (role, at) = slots[process.slot as usize];
            let own = [
                ("SCHEDHOST_RANK", process.slot.to_string()),
                ("SCHEDHOST_WORLD_SIZE", slots.len().to_string()),
                ("SCHEDHOST_GPUS", role.needs.gpus.to_string()),
                ("SCHEDHOST_ROLE", role.name.clone()),
                ("SCHEDHOST_ROLE_INDEX", at.to_string()),
                ("SCHEDHOST_ROLE_SIZE", role.slots.to_string()),
            ];
            let own = own.into_iter().filter(|(name, _)| !spec.env.contains_key(*name));
            let planned = mem::take(&mut process.env).into_iter();
            let planned = planned.filter(|(name, value)| spec.env.get(name) != Some(value));
            process.argv = ["sh".into(), task.clone(), index.to_string(), "env".into()]
                .into_iter()
                .chain(own.map(|(name, value)| format!("{name}={value}")))
                .chain(planned.map(|(name, value)| format!("{name}={value}")))
                .chain(mem::take(&mut process.argv))
                .collect();
        }
        plan
    }

    fn submit_host_workspace(&self) -> WorkspaceInfo {
        self.member_allocations
            .first()
            .map(|allocation| allocation.workspace_info.clone())
            .unwrap_or_default()
    }

    fn beside_project(&self, path: &str) -> String {
        let project = self.submit_host_workspace().folder;
        format!("{}/{path}", project.rsplit_once('/').map_or(".", |(member, _)| member))
    }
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
    fn check(&self, allocation: &Allocation) -> Result<(), PlanError> {
        let Self { rank, slot, .. } = *self;
        let has_nul = |text: &String| text.contains('\0');
        if allocation.member_allocations.iter().all(|member| member.placement.slot != slot) {
            Err(PlanError::WrongSlot { rank, slot })
        } else if self.commands().any(|argv| argv.first().is_none_or(String::is_empty)) {
            Err(PlanError::NoCommand { rank })
        } else if let Some(name) = self.env.keys().find(|name| !is_variable_name(name)) {
            Err(PlanError::InvalidVariable { rank, name: name.clone() })
        } else if self.commands().flatten().chain(self.env.values()).any(has_nul) {
            Err(PlanError::NulByte { rank })
        } else {
            Ok(())
        }
    }

    fn commands(&self) -> impl Iterator<Item = &Vec<String>> {
        [&self.argv].into_iter().chain(&self.signal).chain(&self.clean_up)
    }
}

/// Why the host would not act on a launcher's plan.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PlanError {
    #[error("it planned no process")]
    NoProcess,
    #[error("it planned rank {rank} twice")]
    DuplicateRank { rank: u32 },
    #[error("its rank {rank} is in slot {slot}, which is not being launched")]
    WrongSlot { rank: u32, slot: u32 },
    #[error("its rank {rank} has no command")]
    NoCommand { rank: u32 },
    #[error("its rank {rank} sets {name:?}, which is not a valid variable name")]
    InvalidVariable { rank: u32, name: String },
    #[error("its rank {rank} has a NUL byte in its command or environment")]
    NulByte { rank: u32 },
}

impl Plan {
    /// Checks a launcher's answer before anything acts on it.
    pub fn check(&self, allocation: &Allocation) -> Result<(), PlanError> {
        if self.processes.is_empty() {
            return Err(PlanError::NoProcess);
        }
        if let Some(rank) = self.processes.iter().map(|process| process.rank).duplicates().next() {
            return Err(PlanError::DuplicateRank { rank });
        }
        self.processes.iter().try_for_each(|process| process.check(allocation))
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
