//! Drafts a project's jobs, and reports mistakes in their keys with the config file's lines.

use std::sync::Arc;

use anyhow::{Error, Result};
use itertools::Itertools;
use schedhost_core::{
    Allocation, ExternalJob, JobId, JobSpec, MemberAllocation, MemberId, Placement, PluginRef,
    WorkspaceInfo,
};
use schedhost_runtime::protocol::MOCK_MACHINE;
use schedhost_sandbox::{DelegationPlugin, PLAIN_LAUNCHER, PluginKind};
use schedhost_spec::{
    config::Job,
    draft::{
        Context, Draft, DraftError, Drafter, ExternalScheduler, JobRequest, KeyProblem, Launchers,
    },
};
use serde_json::{Map, Value};

use crate::{output::terminal::warn, plugin_lookup::PluginLookup, project::Project};

/// Where a job's keys were written, which decides whether an error can point at a line.
#[derive(Clone, Copy)]
pub enum KeyOrigin {
    ConfigFile,
    CommandLine,
}

impl KeyOrigin {
    /// Returns an error that names the problem's line and key, if the job is in the config file.
    pub fn locate(self, project: &Project, job: &str, problem: KeyProblem) -> Error {
        match self {
            Self::ConfigFile => {
                let keys = problem.path.iter().map(String::as_str);
                let path = ["jobs", job].into_iter().chain(keys).collect_vec();
                project.source.error(&path, &problem).into()
            }
            Self::CommandLine => problem.into(),
        }
    }
}

/// Drafts one job, and prints its warnings.
pub fn draft_job(lookup: &PluginLookup, name: &str, job: &Job, origin: KeyOrigin) -> Result<Draft> {
    let request = lookup.project.job_request(name, job);
    Ok(draft_run(lookup, &[request], origin)?.remove(0))
}

/// Drafts the jobs of one run, in the order given, and prints their warnings.
pub fn draft_run(
    lookup: &PluginLookup,
    requests: &[JobRequest],
    origin: KeyOrigin,
) -> Result<Vec<Draft>> {
    let project = lookup.project;
    let machines = project.machines.keys().cloned().collect_vec();
    let mut drafter = Drafter::new(Context {
        folder: &project.folder,
        machines: &machines,
        mock_machine: MOCK_MACHINE,
        launchers: lookup,
    });
    let mut drafts = Vec::new();
    for request in requests {
        let locate = |problem| origin.locate(project, &request.name, problem);
        let (draft, warnings) = drafter.draft(request).map_err(|error| match error {
            DraftError::Key(problem) => locate(problem),
            other => other.into(),
        })?;
        warnings.into_iter().map(locate).for_each(warn);
        drafts.push(draft);
    }
    Ok(drafts)
}

impl Launchers for PluginLookup<'_> {
    fn plain(&self) -> PluginRef {
        PluginRef::builtin(PLAIN_LAUNCHER)
    }

    fn takes_setting(&self, name: &str, setting: &str) -> Result<bool, String> {
        let launcher = self.find_as(name, PluginKind::Launcher).map_err(message)?;
        let plugin = self.plugins.load(&launcher).map_err(message)?;
        let declared = plugin.describe().map_err(message)?.settings;
        Ok(!plugin.delegates() && declared.iter().any(|declared| declared == setting))
    }

    fn resolve(&self, name: &str, settings: Map<String, Value>) -> Result<PluginRef, String> {
        self.find_and_check(name, PluginKind::Launcher, settings).map_err(message)
    }

    fn external_scheduler(
        &self,
        launcher: &PluginRef,
    ) -> Result<Option<ExternalScheduler>, String> {
        let plugin = self.plugins.load(launcher).map_err(message)?;
        if !plugin.delegates() {
            return Ok(None);
        }
        let started = DelegationPlugin::start(&plugin, &launcher.settings);
        let shares_files = started.map_err(message)?.shares_files().map_err(message)?;
        let name = plugin.describe().map_err(message)?.name;
        Ok(Some(ExternalScheduler { name, shares_files }))
    }

    fn check_delegated(&self, spec: &JobSpec) -> Result<(), String> {
        example_external_job(spec, self).map(drop).map_err(message)
    }
}

/// Returns an error's text, with its causes.
fn message(error: impl Into<Error>) -> String {
    format!("{:#}", error.into())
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
