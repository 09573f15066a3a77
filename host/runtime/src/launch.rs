//! Asks a job's launchers for a plan, and checks that the members can reach each other.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};
use itertools::Itertools;
use schedhost_core::{
    Allocation, ExternalJob, ExternalJobEvent, Input, JobSpec, MemberAllocation, Plan,
    PlannedProcess, Role, Timestamp, WHOLE,
};
use schedhost_fleet::{Logs, Machine, Peer, ScriptFile, Workspace, check_peers};
use schedhost_sandbox::{DelegationPlugin, Launcher};

use crate::{Plugins, StateFolder, tasks::run_blocking};

/// The variables that size the thread pools of OpenMP, the BLAS libraries and other common ones.
const THREAD_VARIABLES: [&str; 8] = [
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "VECLIB_MAXIMUM_THREADS",
];

/// Runs the job's launchers, innermost first.
pub fn plan(plugins: &Plugins, mut allocation: Allocation, run_id: &str) -> Result<Plan> {
    let Allocation { spec, member_allocations, peers, .. } = &mut allocation;
    if member_allocations
        .iter()
        .chain(&*peers)
        .map(|allocated| &allocated.placement.machine)
        .all_equal()
    {
        // A member that joins later may be on another machine, and must get the same addresses.
        let may_spread = spec.takes_late_members() && spec.local_sgd.is_none();
        for MemberAllocation { workspace_info, .. } in member_allocations.iter_mut().chain(peers) {
            if !may_spread || workspace_info.address.is_none() {
                workspace_info.address = Some("127.0.0.1".into());
                workspace_info.interface = None;
            }
        }
    }
    if spec.has_files() {
        use_script_files(Arc::make_mut(spec));
    }
    let mut plan = Plan::default();
    for (position, launcher) in allocation.spec.launchers.iter().enumerate() {
        let launcher = Launcher::start(&plugins.load(launcher)?, &launcher.settings)?;
        plan = launcher.revise(&allocation, run_id, plan)?;
        // The first launcher makes the processes, and later ones may wrap them in a container.
        if position == 0 {
            for process in &mut plan.processes {
                limit_threads(&allocation, process);
            }
        }
    }
    Ok(plan)
}

/// Replaces commands with calls to the script files that were written for them when the members
/// were prepared.
fn use_script_files(spec: &mut JobSpec) {
    for role in &mut spec.roles {
        for command in [&mut role.command].into_iter().chain(&mut role.resume_command) {
            if let Some(script) = ScriptFile::of(command) {
                *command = script.command();
            }
        }
    }
}

fn limit_threads(
    Allocation { spec, member_allocations, .. }: &Allocation,
    process: &mut PlannedProcess,
) {
    let Some(role) = spec.role_of(process.slot) else { return };
    // A rented container sees every core of its host, and not only those that were paid for.
    let allocated = member_allocations.iter().find(|member| member.placement.slot == process.slot);
    let rented = allocated.and_then(|member| member.rented_cpus).map(|cpus| cpus / WHOLE);
    let Some(threads) = role.threads.or(rented) else { return };
    // The BLAS libraries fall back on this variable, so setting their own would override the user.
    if spec.env.contains_key("OMP_NUM_THREADS") {
        return;
    }
    let threads = (u64::from(threads) / processes_per_member(spec, role)).max(1);
    for name in THREAD_VARIABLES.into_iter().filter(|name| !spec.env.contains_key(*name)) {
        process.env.insert(name.to_owned(), threads.to_string());
    }
}

/// Launchers such as torchrun start a process for each GPU, unless they are given a number.
fn processes_per_member(spec: &JobSpec, role: &Role) -> u64 {
    let mut given =
        spec.launchers.iter().filter_map(|launcher| launcher.settings.get("nproc_per_node"));
    let usual = if spec.launchers.len() > 1 { role.needs.gpus } else { 1 };
    given.find_map(|count| count.as_u64()).unwrap_or(usual.into()).max(1)
}

/// Runs the launchers of a delegated job. The returned plan has the processes whose logs will be
/// downloaded.
pub fn plan_delegated(
    plugins: &Plugins,
    allocation: &Allocation,
    run_id: &str,
) -> Result<(Plan, ExternalJob)> {
    let nodes = allocation.on_nodes(run_id);
    let handover = allocation.handover(run_id);
    let mut plan = plan(plugins, nodes.clone(), run_id)?;
    let name = handover.name.clone();
    let wrapped = allocation.wrap(plan.clone());
    let commands = start_delegation_plugin(plugins, &allocation.spec)?
        .delegate(&nodes, run_id, wrapped, handover)?;
    if !allocation.spec.has_files() {
        plan.processes.truncate(1);
    }
    for process in &mut plan.processes {
        // These commands are meant for the process's node, but would run on the submit host.
        process.signal = None;
        process.clean_up = None;
    }
    Ok((plan, ExternalJob { name, commands, ..ExternalJob::default() }))
}

/// Starts a new instance of a delegated job's last launcher.
pub(crate) fn start_delegation_plugin(
    plugins: &Plugins,
    spec: &JobSpec,
) -> Result<DelegationPlugin> {
    let launcher = spec.launchers.last().context("the job has no launcher")?;
    Ok(DelegationPlugin::start(&plugins.load(launcher)?, &launcher.settings)?)
}

/// Carries out the core's action to plan.
#[derive(Clone)]
pub(crate) struct Planner {
    state: StateFolder,
    installation: Arc<str>,
    plugins: Plugins,
}

impl Planner {
    pub fn new(state: StateFolder, installation: Arc<str>, plugins: Plugins) -> Self {
        Self { state, installation, plugins }
    }

    /// Plans the allocation's processes, and returns the input that reports the outcome.
    pub async fn plan(
        &self,
        allocation: Allocation,
        submitted: Timestamp,
        machines: BTreeMap<String, Arc<Machine>>,
    ) -> Input {
        let members = allocation.member_allocations.iter().map(|it| it.member).collect_vec();
        let outcome = match members.first() {
            Some(&member) if allocation.spec.delegation.is_some() => {
                let planned = self.plan_external(allocation, submitted).await;
                planned.map(|event| Input::External(member, event))
            }
            _ => {
                let plan = self.plan_and_check(allocation, submitted, machines).await;
                plan.map(|plan| Input::Planned(members.clone(), Ok(plan)))
            }
        };
        outcome.unwrap_or_else(|error| Input::Planned(members, Err(format!("{error:#}"))))
    }

    async fn plan_external(
        &self,
        allocation: Allocation,
        submitted: Timestamp,
    ) -> Result<ExternalJobEvent> {
        let plugins = self.plugins.clone();
        let run_id = self.run_id(&allocation, submitted);
        let (plan, external_job) =
            run_blocking(move || plan_delegated(&plugins, &allocation, &run_id)).await??;
        Ok(ExternalJobEvent::Planned(plan, external_job.into()))
    }

    fn run_id(&self, allocation: &Allocation, submitted: Timestamp) -> String {
        let Allocation { job, attempt, .. } = allocation;
        let identity = format!("{}/{job}/{}/{attempt}", self.installation, submitted.0);
        blake3::hash(identity.as_bytes()).to_hex()[..32].to_owned()
    }

    async fn plan_and_check(
        &self,
        allocation: Allocation,
        submitted: Timestamp,
        machines: BTreeMap<String, Arc<Machine>>,
    ) -> Result<Plan> {
        let run_id = self.run_id(&allocation, submitted);
        let plugins = self.plugins.clone();
        let members = allocation.member_allocations.clone();
        let token = run_id.clone();
        let plan = run_blocking(move || plan(&plugins, allocation, &run_id)).await??;
        if !plan.needs_peers || machines.len() < 2 {
            return Ok(plan);
        }
        let mut peers = Vec::new();
        for (name, machine) in machines {
            if let Some(allocated) =
                members.iter().find(|allocated| allocated.placement.machine == name)
                && let Some(address) = allocated.workspace_info.address.clone()
                && let Some(&port) = allocated.workspace_info.ports.last()
            {
                let logs = Logs::at(
                    &self
                        .state
                        .job(allocated.member.job)
                        .member_logs(allocated.member)
                        .join("peers"),
                );
                peers.push(Peer {
                    workspace: Workspace::open(machine, allocated.member, submitted)
                        .await
                        .at(&allocated.workspace_info),
                    address,
                    port,
                    logs,
                });
            }
        }
        check_peers(&peers, &token).await?;
        Ok(plan)
    }
}
