//! Plans a job on made-up machines, to see what its launchers would do before it is placed.

use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;
use schedhost_core::{
    Allocation, Device, ExternalJob, JobId, JobSpec, MemberAllocation, MemberId, Mount, Placement,
    Plan, Role, WHOLE, WorkspaceInfo,
};
use schedhost_runtime::{DEFAULT_MACHINE, Plugins};

/// A placeholder for a port that would be chosen on the machine.
const EXAMPLE_PORT: u16 = 29500;
const EXAMPLE_RUN_ID: &str = "00000000000000000000000000000000";

/// A machine, with as much as is known of it without logging in.
#[derive(Clone)]
pub struct ExampleMachine {
    pub name: String,
    pub address: Option<String>,
    /// The number of CPUs, in thousandths.
    pub cpus: Option<u32>,
}

impl ExampleMachine {
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), address: None, cpus: None }
    }
}

/// Returns the machines that a job's slots take in turn. There is at least one.
pub fn example_machines(spec: &JobSpec, own: &[ExampleMachine]) -> Vec<ExampleMachine> {
    if spec.rents_all || (spec.may_rent() && own.is_empty()) {
        let cloud = spec.roles.iter().flat_map(|role| &role.requirements.clouds).take(1).join("");
        let rented = |number| ExampleMachine::named(format!("{cloud}-{number}"));
        (1..=spec.slot_count().max(1)).map(rented).collect()
    } else if !spec.on.is_empty() {
        let known = |name: &String| own.iter().find(|machine| machine.name == *name).cloned();
        spec.on
            .iter()
            .map(|name| known(name).unwrap_or_else(|| ExampleMachine::named(name)))
            .collect()
    } else if own.is_empty() {
        vec![ExampleMachine::named(DEFAULT_MACHINE)]
    } else {
        own.to_vec()
    }
}

/// Returns what a job's launchers plan, with `FOLDER` for each member's folder on its machine.
pub fn example_plan(spec: &JobSpec, own: &[ExampleMachine], plugins: &Plugins) -> Result<Plan> {
    let machines = example_machines(spec, own);
    let slot_count = spec.slot_count() as usize;
    let member = |(slot, role): (usize, &Role)| {
        let turn = slot % machines.len();
        let machine = &machines[turn];
        let sharers = (turn..slot_count).step_by(machines.len()).len() as u32;
        let first_device = (slot / machines.len()) as u32 * role.needs.gpus;
        let devices = (first_device..first_device + role.needs.gpus).collect_vec();
        MemberAllocation {
            member: MemberId { job: JobId(0), index: slot },
            workspace_info: example_workspace(machine, role, &devices),
            placement: Placement { slot: slot as u32, machine: machine.name.clone(), devices },
            machine_cpus: machine.cpus.unwrap_or(sharers * WHOLE),
            sharers,
            rented_cpus: None,
        }
    };
    let members = spec.slots().enumerate().map(member).collect();
    schedhost_runtime::plan(plugins, allocation(spec, members), EXAMPLE_RUN_ID)
}

/// Returns what a delegated job's launchers plan, with `FOLDER` for its folder on the submit host.
pub fn example_external_job(spec: &JobSpec, plugins: &Plugins) -> Result<ExternalJob> {
    let member = MemberAllocation {
        member: MemberId { job: JobId(0), index: 0 },
        placement: Placement { slot: 0, machine: String::new(), devices: Vec::new() },
        workspace_info: placeholder_workspace(),
        machine_cpus: 0,
        sharers: 1,
        rented_cpus: None,
    };
    let allocation = allocation(spec, vec![member]);
    let (_, external_job) =
        schedhost_runtime::plan_delegated(plugins, &allocation, EXAMPLE_RUN_ID)?;
    Ok(external_job)
}

fn allocation(spec: &JobSpec, member_allocations: Vec<MemberAllocation>) -> Allocation {
    let spec = Arc::new(spec.clone());
    Allocation { job: JobId(0), spec, attempt: 1, member_allocations, peers: Vec::new() }
}

fn placeholder_workspace() -> WorkspaceInfo {
    WorkspaceInfo {
        folder: "FOLDER/project".into(),
        user: "UID:GID".into(),
        ..WorkspaceInfo::default()
    }
}

fn example_workspace(machine: &ExampleMachine, role: &Role, devices: &[u32]) -> WorkspaceInfo {
    let is_mig = role.needs.gpu_model.as_ref().is_some_and(|model| Device::is_model(model, "MIG"));
    let device_id =
        |index: &u32| if is_mig { format!("MIG-UUID{index}") } else { index.to_string() };
    WorkspaceInfo {
        enter: vec!["sh".into(), "FOLDER/enter".into()],
        address: Some(machine.address.clone().unwrap_or_else(|| machine.name.clone())),
        ports: vec![EXAMPLE_PORT],
        device_ids: devices.iter().map(device_id).collect(),
        mounts: vec![Mount { source: "FOLDER".into(), target: "FOLDER".into(), writable: true }],
        ..placeholder_workspace()
    }
}
