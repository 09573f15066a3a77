//! Jobs whose last launcher hands them to an outside engine.

use std::sync::Arc;

use anyhow::{Result, bail};
use itertools::Itertools;
use schedhost_core::{
    Allocation, Environment, ExternalJob, JobId, JobSpec, MemberAllocation, MemberId, OnLoss,
    Placement, WorkspaceInfo,
};
use schedhost_sandbox::Delegator;

use super::Drafter;
use crate::plugin_lookup::Lookup;

impl Drafter<'_> {
    /// Leaves the specs of any other job as they are.
    pub(super) fn delegate(&self, specs: &mut [JobSpec]) -> Result<()> {
        let Some((engine, shares_files)) = self.engine(specs.first())? else { return Ok(()) };
        let on = self.login_nodes(&engine)?;
        for spec in specs.iter_mut() {
            if let Some((key, why)) = self.misfit(spec, shares_files) {
                bail!(self.error(key, format!("a job for {engine} cannot have `{key}`: {why}")));
            }
            // The engine has a default of its own, which may be no limit at all.
            for role in &mut spec.roles {
                let own = self.job.roles.get(&role.name).and_then(|role| role.cpus);
                role.needs.cpus = own.or(self.job.cpus).map_or(0, |_| role.needs.cpus);
            }
            spec.on.clone_from(&on);
            spec.delegate(engine.clone(), shares_files);
        }
        // What a launcher refuses should not wait for the project to be sent.
        for spec in
            specs.iter().unique_by(|spec| spec.given_roles().iter().map(|it| it.slots).sum::<u32>())
        {
            example_outside_job(spec, self.lookup)
                .map_err(|error| self.error("launcher", error))?;
        }
        Ok(())
    }

    /// Its name, and whether it shares files.
    fn engine(&self, spec: Option<&JobSpec>) -> Result<Option<(String, bool)>> {
        let launchers = spec.map_or(&[][..], |spec| &spec.launchers[1..]);
        for (index, launcher) in launchers.iter().enumerate() {
            let plugin = self.lookup.plugins.load(launcher)?;
            if !plugin.delegates() {
                continue;
            } else if index + 1 < launchers.len() {
                let problem = "hands the job to an outside engine, so it must be the last launcher";
                bail!(self.error("launcher", format!("{} {problem}", launcher.name)));
            }
            let shares_files = Delegator::start(&plugin, &launcher.settings)?.shares_files()?;
            return Ok(Some((plugin.describe()?.name, shares_files)));
        }
        Ok(None)
    }

    fn login_nodes(&self, engine: &str) -> Result<Vec<String>> {
        let machines = self.project.machines.keys();
        match &self.job.on.0 {
            _ if self.mock => bail!("--mock runs a job here, and {engine} elsewhere; choose one"),
            on if !on.is_empty() => Ok(on.iter().unique().cloned().collect()),
            _ if machines.len() <= 1 => Ok(machines.cloned().collect()),
            _ => bail!(self.error(
                "launcher",
                format!(
                    "say with `on` or --on which machine reaches {engine}: {}",
                    { machines }.join(", ")
                )
            )),
        }
    }

    /// A key that would be ignored, and why.
    fn misfit(&self, spec: &JobSpec, shares_files: bool) -> Option<(&'static str, &'static str)> {
        const WHOLE: &str = "the engine starts and ends all of its nodes together";
        const APART: &str = "the engine's nodes do not see the machine's files, so use the image, \
                             or the engine's own volumes";
        let any_role = |test: fn(&schedhost_core::Role) -> bool| spec.roles.iter().any(test);
        let installs = matches!(spec.environment, Environment::File(_));
        let keys = [
            ("rounds", spec.local_sgd.is_some(), "weights travel only to machines that we reach"),
            ("cloud", spec.may_rent(), "the engine has machines of its own"),
            ("ports", !spec.ports.is_empty(), "we do not reach the engine's nodes"),
            ("follows_checkpoint", any_role(|role| role.follows_checkpoint), WHOLE),
            ("on_loss", any_role(|role| role.on_loss != OnLoss::Restart), WHOLE),
            ("nodes", any_role(|role| role.optional_slots > 0), "give one count, not a range"),
            ("outputs", !shares_files && !spec.outputs.is_empty(), APART),
            ("checkpoint", !shares_files && spec.checkpoint.is_some(), APART),
            ("data", !shares_files && !spec.data.is_empty(), APART),
            ("setup", !shares_files && spec.setup.is_some(), APART),
            ("environment", !shares_files && installs, APART),
        ];
        keys.into_iter().find(|(_, is_given, _)| *is_given).map(|(key, _, why)| (key, why))
    }
}

/// What a delegated job's launchers plan, with `FOLDER` for its folder on the machine.
pub fn example_outside_job(spec: &JobSpec, lookup: &Lookup) -> Result<ExternalJob> {
    let seat = MemberAllocation {
        member: MemberId { job: JobId(0), index: 0 },
        placement: Placement { slot: 0, machine: String::new(), devices: Vec::new() },
        workspace_info: WorkspaceInfo {
            folder: "FOLDER/project".into(),
            user: "UID:GID".into(),
            ..WorkspaceInfo::default()
        },
        machine_cpus: 0,
        sharers: 1,
        rented_cpus: None,
    };
    let (spec, seats) = (Arc::new(spec.clone()), vec![seat]);
    let allocation = Allocation { job: JobId(0), spec, attempt: 1, seats, peers: Vec::new() };
    Ok(schedhost_runtime::hand_over(&lookup.plugins, &allocation, &"0".repeat(32))?.1)
}
