//! Checks and drafts jobs whose last launcher hands them to an external scheduler.

use std::sync::Arc;

use anyhow::{Result, bail};
use itertools::Itertools;
use schedhost_core::{
    Allocation, Environment, ExternalJob, JobId, JobSpec, MemberAllocation, MemberId, OnLoss,
    Placement, WorkspaceInfo,
};
use schedhost_sandbox::DelegationPlugin;

use super::Drafter;
use crate::plugin_lookup::PluginLookup;

impl Drafter<'_> {
    /// Marks the specs as delegated if their last launcher delegates. Other specs stay unchanged.
    pub(super) fn delegate(&self, specs: &mut [JobSpec]) -> Result<()> {
        let Some((scheduler, shares_files)) = self.external_scheduler(specs.first())? else {
            return Ok(());
        };
        let on = self.submit_hosts(&scheduler)?;
        for spec in specs.iter_mut() {
            if let Some((key, why)) = self.unsupported_key(spec, shares_files) {
                bail!(self.error(key, format!("a job for {scheduler} cannot have `{key}`: {why}")));
            }
            // Unless the user gave `cpus`, the external scheduler applies its own default, which
            // may be no limit at all.
            for role in &mut spec.roles {
                let own = self.job.roles.get(&role.name).and_then(|role| role.cpus);
                role.needs.cpus = own.or(self.job.cpus).map_or(0, |_| role.needs.cpus);
            }
            spec.on.clone_from(&on);
            spec.delegate(scheduler.clone(), shares_files);
        }
        // The launchers are tried now, so that a refusal comes before the project is uploaded.
        let slot_count =
            |spec: &&JobSpec| spec.given_roles().iter().map(|role| role.slots).sum::<u32>();
        for spec in specs.iter().unique_by(slot_count) {
            example_external_job(spec, self.lookup)
                .map_err(|error| self.error("launcher", error))?;
        }
        Ok(())
    }

    /// Returns the name of the job's external scheduler, if it has one, and whether that
    /// scheduler's nodes see the submit host's files.
    fn external_scheduler(&self, spec: Option<&JobSpec>) -> Result<Option<(String, bool)>> {
        let launchers = spec.map_or(&[][..], |spec| &spec.launchers[1..]);
        for (index, launcher) in launchers.iter().enumerate() {
            let plugin = self.lookup.plugins.load(launcher)?;
            if !plugin.delegates() {
                continue;
            } else if index + 1 < launchers.len() {
                let problem =
                    "hands the job to an external scheduler, so it must be the last launcher";
                bail!(self.error("launcher", format!("{} {problem}", launcher.name)));
            }
            let shares_files =
                DelegationPlugin::start(&plugin, &launcher.settings)?.shares_files()?;
            return Ok(Some((plugin.describe()?.name, shares_files)));
        }
        Ok(None)
    }

    fn submit_hosts(&self, scheduler: &str) -> Result<Vec<String>> {
        let mut machines = self.project.machines.keys();
        match &self.job.on.0 {
            _ if self.mock => {
                bail!("--mock runs a job here, and {scheduler} elsewhere; choose one")
            }
            on if !on.is_empty() => Ok(on.iter().unique().cloned().collect()),
            _ if machines.len() <= 1 => Ok(machines.cloned().collect()),
            _ => bail!(self.error(
                "launcher",
                format!(
                    "say with `on` or --on which machine reaches {scheduler}: {}",
                    machines.join(", ")
                )
            )),
        }
    }

    /// Returns a key of the job that the external scheduler would ignore, and the reason.
    fn unsupported_key(
        &self,
        spec: &JobSpec,
        shares_files: bool,
    ) -> Option<(&'static str, &'static str)> {
        const STARTS_TOGETHER: &str =
            "the external scheduler starts and ends all of its nodes together";
        const NO_SHARED_FILES: &str = "the external scheduler's nodes do not see the machine's \
            files, so use the image, or that scheduler's own volumes";
        let any_role = |test: fn(&schedhost_core::Role) -> bool| spec.roles.iter().any(test);
        let installs = matches!(spec.environment, Environment::File(_));
        let keys = [
            (
                "rounds",
                spec.local_sgd.is_some(),
                "weights are sent only to machines that schedhost connects to",
            ),
            ("cloud", spec.may_rent(), "the external scheduler has machines of its own"),
            (
                "ports",
                !spec.ports.is_empty(),
                "schedhost does not connect to the external scheduler's nodes",
            ),
            ("follows_checkpoint", any_role(|role| role.follows_checkpoint), STARTS_TOGETHER),
            ("on_loss", any_role(|role| role.on_loss != OnLoss::Restart), STARTS_TOGETHER),
            ("nodes", any_role(|role| role.optional_slots > 0), "give one count, not a range"),
            ("outputs", !shares_files && !spec.outputs.is_empty(), NO_SHARED_FILES),
            ("checkpoint", !shares_files && spec.checkpoint.is_some(), NO_SHARED_FILES),
            ("data", !shares_files && !spec.data.is_empty(), NO_SHARED_FILES),
            ("setup", !shares_files && spec.setup.is_some(), NO_SHARED_FILES),
            ("environment", !shares_files && installs, NO_SHARED_FILES),
        ];
        keys.into_iter().find(|(_, is_given, _)| *is_given).map(|(key, _, why)| (key, why))
    }
}

/// Returns what a delegated job's launchers plan, with `FOLDER` for its folder on the machine.
pub fn example_external_job(spec: &JobSpec, lookup: &PluginLookup) -> Result<ExternalJob> {
    let member = MemberAllocation {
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
    let spec = Arc::new(spec.clone());
    let member_allocations = vec![member];
    let allocation =
        Allocation { job: JobId(0), spec, attempt: 1, member_allocations, peers: Vec::new() };
    Ok(schedhost_runtime::plan_delegated(&lookup.plugins, &allocation, &"0".repeat(32))?.1)
}
