//! Converts allocations and plans to and from WIT types, for both sorts of launcher.

use std::collections::BTreeMap;

use schedhost_core::{Allocation, MemberAllocation, Mount, Plan, PlannedProcess};

use crate::{
    bindings::{json, launcher as wit},
    views::GpuModels,
};

pub(crate) fn wit_plan(Plan { processes, needs_peers }: Plan) -> wit::Plan {
    wit::Plan { processes: processes.into_iter().map(Into::into).collect(), needs_peers }
}

pub(crate) fn wit_launch(allocation: &Allocation, run_id: &str) -> wit::Launch {
    let Allocation { job, spec, attempt, member_allocations, peers } = allocation;
    let wit_member = |member: &MemberAllocation| {
        let role = spec.role_of(member.placement.slot).cloned().unwrap_or_default();
        wit::Member {
            number: member.member.index as u32,
            placement: (&member.placement).into(),
            role: role.name,
            command: role
                .resume_command
                .filter(|_| member.workspace_info.restored)
                .unwrap_or(role.command),
            folder: member.workspace_info.folder.clone(),
            enter: member.workspace_info.enter.clone(),
            address: member.workspace_info.address.clone(),
            interface: member.workspace_info.interface.clone(),
            ports: member.workspace_info.ports.clone(),
            cpus: role.needs.cpus,
            machine_cpus: member.machine_cpus,
            sharers: member.sharers,
            device_ids: member.workspace_info.device_ids.clone(),
            mounts: member.workspace_info.mounts.iter().cloned().map(Into::into).collect(),
            variables: member.workspace_info.variables.clone(),
            user: member.workspace_info.user.clone(),
            labels: Vec::new(),
        }
    };
    // A launcher is not shown the fleet, so each GPU model keeps the spelling that the job uses.
    let mut models = GpuModels::default();
    let wanted = spec.roles.iter().filter_map(|role| role.needs.gpu_model.as_deref());
    for model in wanted {
        models.add(model, 0);
    }
    wit::Launch {
        job: job.0,
        name: spec.name.clone(),
        attempt: *attempt as u32,
        run_id: run_id.to_owned(),
        slots: spec.slot_count(),
        roles: spec.roles.iter().map(|role| models.role(role)).collect(),
        sees_all_gpus: spec.sees_all_gpus,
        local_sgd: spec.local_sgd.is_some(),
        env: pairs(spec.env.clone()),
        secrets: spec.secrets.clone(),
        params: json(&spec.params),
        members: member_allocations.iter().map(wit_member).collect(),
        peers: peers.iter().map(wit_member).collect(),
        labels: Vec::new(),
    }
}

impl From<PlannedProcess> for wit::Process {
    fn from(process: PlannedProcess) -> Self {
        let PlannedProcess { slot, rank, argv, env, mounts, signal, clean_up, labels } = process;
        let env = pairs(env);
        let mounts = mounts.into_iter().map(Into::into).collect();
        Self { slot, rank, argv, env, mounts, signal, clean_up, labels: pairs(labels) }
    }
}

impl From<wit::Process> for PlannedProcess {
    fn from(process: wit::Process) -> Self {
        let wit::Process { slot, rank, argv, env, mounts, signal, clean_up, labels } = process;
        let env = env.into_iter().collect();
        let mounts = mounts.into_iter().map(Into::into).collect();
        let labels = labels.into_iter().collect();
        Self { slot, rank, argv, env, mounts, signal, clean_up, labels }
    }
}

impl From<Mount> for wit::Mount {
    fn from(Mount { source, target, writable }: Mount) -> Self {
        Self { source, target, writable }
    }
}

impl From<wit::Mount> for Mount {
    fn from(wit::Mount { source, target, writable }: wit::Mount) -> Self {
        Self { source, target, writable }
    }
}

fn pairs(map: BTreeMap<String, String>) -> Vec<(String, String)> {
    map.into_iter().collect()
}
