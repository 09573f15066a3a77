//! Drafts a project's jobs as the daemon will, to report mistakes in their keys with the config
//! file's lines, and to learn which files they need.

use std::mem;

use anyhow::{Error, Result};
use itertools::Itertools;
use schedhost_core::JobSpec;
use schedhost_daemon::admission::{LaunchersOf, prepare_renting};
use schedhost_runtime::MOCK_MACHINE;
use schedhost_spec::{
    config::Job,
    draft::{Context, Draft, DraftError, Drafter, JobRequest, KeyProblem, sort_by_dependencies},
};

use crate::{
    clouds::Clouds, output::terminal::warn, plugin_lookup::PluginLookup, project::Project,
};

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

/// Some job tables, and the specs that the daemon will make of them.
pub struct DraftedJobs {
    pub requests: Vec<JobRequest>,
    pub drafts: Vec<Draft>,
}

impl DraftedJobs {
    /// Drafts the jobs of one run, and prints their warnings.
    pub fn new(
        lookup: &PluginLookup,
        requests: Vec<JobRequest>,
        origin: KeyOrigin,
    ) -> Result<Self> {
        let project = lookup.project;
        let machines = project.machine_names();
        let launchers = LaunchersOf(lookup);
        let mut drafter = Drafter::new(Context {
            folder: &project.folder,
            machines: &machines,
            mock_machine: MOCK_MACHINE,
            launchers: &launchers,
        });
        let mut drafts = Vec::new();
        for request in &requests {
            let locate = |problem| origin.locate(project, &request.name, problem);
            let (draft, warnings) = drafter.draft(request).map_err(|error| match error {
                DraftError::Key(problem) => locate(problem),
                other => other.into(),
            })?;
            warnings.into_iter().map(locate).for_each(warn);
            drafts.push(draft);
        }
        Ok(Self { requests, drafts })
    }

    /// Makes the daemon's checks of order and renting, so that a run which it would refuse uploads
    /// and configures nothing. Returns their warnings. The drafts are put in the order of their ids.
    pub fn check(&mut self, lookup: &PluginLookup, clouds: &Clouds) -> Result<Vec<String>> {
        self.drafts = sort_by_dependencies(mem::take(&mut self.drafts))?;
        let machines = lookup.project.machine_names();
        let clouds = clouds.facts();
        let mut warnings = Vec::new();
        for draft in &mut self.drafts {
            warnings.extend(prepare_renting(draft, &machines, &clouds, &lookup.plugins)?);
        }
        Ok(warnings)
    }

    pub fn specs(&self) -> impl Iterator<Item = &JobSpec> {
        self.drafts.iter().flat_map(|draft| &draft.specs)
    }
}

/// Drafts one job, and prints its warnings.
pub fn draft_job(lookup: &PluginLookup, name: &str, job: &Job, origin: KeyOrigin) -> Result<Draft> {
    let request = lookup.project.job_request(name, job);
    Ok(DraftedJobs::new(lookup, vec![request], origin)?.drafts.remove(0))
}
