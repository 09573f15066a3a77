//! Launchers.

use std::collections::BTreeMap;

use schedhost_core::{Allocation, Plan, PlannedProcess, Seat};
use serde_json::{Map, Value};

use crate::{
    Error, Plugin, Problem,
    bindings::{json, launcher as wit},
    guest::{Guest, tame},
};

/// A configured launcher.
pub struct Launcher(Guest<wit::LauncherPlugin>);

impl Launcher {
    pub fn start(plugin: &Plugin, settings: &Map<String, Value>) -> Result<Self, Error> {
        Guest::start(plugin, settings).map(Self)
    }

    /// Gives the launcher's new plan, checked. One instance serves one launch.
    pub fn revise(
        mut self,
        allocation: &Allocation,
        run_id: &str,
        plan: Plan,
    ) -> Result<Plan, Error> {
        let launch = launch(allocation, run_id);
        let processes =
            plan.processes.into_iter().map(|PlannedProcess { slot, rank, argv, env }| {
                wit::Process { slot, rank, argv, env: pairs(env) }
            });
        let plan = wit::Plan { processes: processes.collect(), needs_peers: plan.needs_peers };

        let answer = (self.0).call(|world, store| {
            world.schedhost_plugin_launcher().call_revise(store, &launch, &plan)
        })?;
        let plan = answer.map_err(|why| self.0.plugin.error(Problem::Refused(tame(&why))))?;

        let processes = plan.processes.into_iter().map(|wit::Process { slot, rank, argv, env }| {
            PlannedProcess { slot, rank, argv, env: env.into_iter().collect() }
        });
        let plan = Plan { processes: processes.collect(), needs_peers: plan.needs_peers };
        plan.check(allocation).map_err(|why| self.0.plugin.error(Problem::Nonsense(tame(&why))))?;
        Ok(plan)
    }
}

fn launch(Allocation { job, spec, attempt, seats }: &Allocation, run_id: &str) -> wit::Launch {
    let member = |seat: &Seat| {
        let role = spec.role_of(seat.placement.slot).cloned().unwrap_or_default();
        wit::Member {
            placement: (&seat.placement).into(),
            role: role.name,
            command: role.resume_command.filter(|_| seat.site.restored).unwrap_or(role.command),
            folder: seat.site.folder.clone(),
            enter: seat.site.enter.clone(),
            address: seat.site.address.clone(),
            interface: seat.site.interface.clone(),
            ports: seat.site.ports.clone(),
            machine_cpus: seat.machine_cpus,
            sharers: seat.sharers,
            labels: Vec::new(),
        }
    };
    wit::Launch {
        job: job.0,
        name: spec.name.clone(),
        attempt: *attempt as u32,
        run_id: run_id.to_owned(),
        slots: spec.slot_count(),
        local_sgd: spec.local_sgd.is_some(),
        env: pairs(spec.env.clone()),
        secrets: spec.secrets.clone(),
        params: json(&spec.params),
        members: seats.iter().map(member).collect(),
        labels: Vec::new(),
    }
}

fn pairs(map: BTreeMap<String, String>) -> Vec<(String, String)> {
    map.into_iter().collect()
}
