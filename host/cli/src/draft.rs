//! Turns a job's config table, and the flags that override it, into the specs to submit.

mod delegation;
mod files;
mod flags;
mod role_template;
mod roles;

use std::{collections::BTreeMap, fmt::Display, num::NonZero, time::Duration};

use anyhow::{Error, Result, anyhow, bail};
use bytesize::ByteSize;
pub use delegation::example_external_job;
use itertools::Itertools;
use role_template::RoleTemplate;
use schedhost_core::{JobSpec, LogMetric, PluginRef};
use schedhost_runtime::protocol::MOCK_MACHINE;
use schedhost_sandbox::{PLAIN_LAUNCHER, PluginKind};
use serde_json::{Map, Value};

use crate::{
    config::{Job, Launcher},
    local_sgd,
    matrix::{self, Point},
    output::terminal::warn,
    plugin_lookup::{PluginLookup, is_same_plugin},
    project::Project,
};

/// The limit on the total size of the records of one run's jobs.
const MAX_BYTES: u64 = 256 << 20;
const DEFAULT_GRACE: Duration = Duration::from_secs(10);

/// The specs of one job table, which is a single job or a sweep. They lack only the snapshot.
#[derive(Clone)]
pub struct Draft {
    pub name: String,
    pub specs: Vec<JobSpec>,
    pub max_parallel: Option<u32>,
    pub after: Vec<String>,
}

pub struct Drafter<'a> {
    pub project: &'a Project,
    pub lookup: &'a PluginLookup<'a>,
    pub name: &'a str,
    pub job: &'a Job,
    /// Whether the job is in the config file, so that an error can point at its line.
    pub is_configured: bool,
    pub mock: bool,
}

impl<'a> Drafter<'a> {
    /// Creates a drafter for a job that a command builds, which is not in the config file.
    pub fn new(lookup: &'a PluginLookup<'a>, name: &'a str, job: &'a Job) -> Self {
        Self { project: lookup.project, lookup, name, job, is_configured: false, mock: false }
    }

    pub fn draft(&self) -> Result<Draft> {
        self.draft_in_run(&mut 0)
    }

    /// Drafts the job as one of several in a run, and adds its size to the run's total in `bytes`.
    pub fn draft_in_run(&self, bytes: &mut u64) -> Result<Draft> {
        let Self { job, name, .. } = *self;
        if name.is_empty()
            || name.parse::<u64>().is_ok()
            || name.contains(|c: char| c == '[' || c.is_control())
        {
            bail!(
                "{name:?} is not a valid job name: a number would be mistaken for an id, and [ \
                 marks a sweep's values"
            );
        }
        let role_templates = self.role_templates()?;
        let base = self.base(&role_templates)?;
        *bytes += self.size(&base, &role_templates)?;
        if *bytes > MAX_BYTES {
            let size = ByteSize(*bytes);
            let limit = ByteSize(MAX_BYTES);
            bail!(self.error(
                "matrix",
                format!(
                    "the run's jobs come to {size} or more, and the limit is {limit}; \
                     move long commands and values to files, or split the run"
                )
            ));
        }
        let points = matrix::points(&job.matrix).map_err(|why| self.error("matrix", why))?;
        self.warn_of_matrix_mistakes(&role_templates);
        let spec = |point| {
            let roles = self.roles(&role_templates, point)?;
            let checkpoint = self.checkpoint(point)?;
            let nodes = roles.iter().map(|role| role.slots).sum();
            let local_sgd =
                local_sgd::settings(job, nodes).map_err(|(key, why)| self.error(key, why))?;
            let outputs = self.outputs(point)?;
            anyhow::Ok(JobSpec { roles, checkpoint, local_sgd, outputs, ..at_point(&base, point) })
        };
        let mut specs: Vec<_> = points.iter().map(spec).try_collect()?;
        self.delegate(&mut specs)?;
        Ok(Draft {
            name: name.to_owned(),
            specs,
            max_parallel: job.max_parallel.map(NonZero::get),
            after: job.after.0.clone(),
        })
    }

    /// Estimates the total size in bytes of the records of this draft's jobs.
    fn size(&self, base: &JobSpec, role_templates: &[RoleTemplate]) -> Result<u64> {
        let checkpoint = self.job.checkpoint.as_ref().map(|path| &path.0);
        let roles = role_templates.iter().map(RoleTemplate::unfilled_text).collect_vec();
        let template = serde_json::to_string(&(base, roles, checkpoint))?;
        matrix::filled_bytes(&self.job.matrix, &template).map_err(|why| self.error("matrix", why))
    }

    fn error(&self, key: &str, message: impl Display) -> Error {
        self.error_at(&[key], message)
    }

    /// Makes an error about a nested key. `keys` is the path from the job's table to that key.
    fn error_at(&self, keys: &[&str], message: impl Display) -> Error {
        if self.is_configured {
            self.project.source.error(&[&["jobs", self.name], keys].concat(), message)
        } else {
            anyhow!("{message:#}")
        }
    }

    /// Builds the part of the spec that all jobs of a sweep share.
    fn base(&self, role_templates: &[RoleTemplate]) -> Result<JobSpec> {
        let Self { job, project, .. } = *self;
        let mut env: BTreeMap<_, _> =
            job.env.iter().map(|(name, text)| (name.0.clone(), text.0.clone())).collect();
        let secrets = job.secrets.0.iter().map(|name| name.0.clone()).unique().collect_vec();
        if let Some(name) = secrets.iter().find(|name| env.contains_key(*name)) {
            bail!(self.error(
                "secrets",
                format!("{name} is in `env` too, which is stored; remove it there")
            ));
        }
        let is_labml = project.labml.is_some();
        if is_labml {
            env.entry("PYTHONPATH".into()).or_insert(".:src".into());
        }
        let on = match &job.on.0 {
            _ if self.mock => vec![MOCK_MACHINE.to_owned()],
            // In labml, the file's order gives the node ranks.
            on if on.is_empty() && is_labml => project.machines.keys().cloned().collect(),
            on => on.iter().unique().cloned().collect(),
        };
        Ok(JobSpec {
            name: self.name.to_owned(),
            tags: job.tags.0.iter().unique().cloned().collect(),
            project: project.folder.clone(),
            snapshot: String::new(),
            sees_all_gpus: self.mock
                || (is_labml && role_templates.iter().all(RoleTemplate::leaves_gpus_unset)),
            launchers: self.launchers()?,
            env,
            secrets,
            params: job.params.clone(),
            matrix: Map::new(),
            priority: job.priority.unwrap_or(0),
            retries: job.retries.unwrap_or(0),
            max_wait: job.max_wait.map(|period| period.0),
            max_run: job.max_run.map(|period| period.0),
            estimate: job.estimate.map(|period| period.0),
            grace: job.grace.map_or(DEFAULT_GRACE, |period| period.0),
            on,
            environment: self.environment()?,
            setup: self.setup()?,
            data: self.data()?,
            outputs: self.listed_outputs().map(Into::into).collect(),
            downloads_changes: job.outputs.as_ref().is_none_or(|paths| !paths.0.is_empty()),
            limits: self.limits()?,
            model_bytes: self.job.model_size.map(|size| size.0.saturating_mul(1 << 20)),
            ports: job.ports.0.iter().map(|port| port.0).collect(),
            log_metrics: self.log_metrics()?,
            deadline: job.deadline.map(|period| period.0),
            ..JobSpec::default()
        })
    }

    /// Returns the metrics to read from the log. Of two with the same name the later wins, which
    /// lets a flag override the file.
    fn log_metrics(&self) -> Result<Vec<LogMetric>> {
        let given = self.job.metrics.0.iter().map(|metric| (&metric.0.name, metric.0.clone()));
        let metrics: BTreeMap<_, _> = given.collect();
        let most = LogMetric::MAX_PER_JOB;
        if metrics.len() > most {
            bail!(self.error("metrics", format!("a job may have up to {most}; leave some out")));
        }
        Ok(metrics.into_values().collect())
    }

    fn launchers(&self) -> Result<Vec<PluginRef>> {
        let chosen = self.job.launcher.0.iter().map(|launcher| {
            let plugin = self.lookup.find_and_check(
                &launcher.plugin,
                PluginKind::Launcher,
                self.settings_of(launcher),
            );
            plugin.map_err(|error| self.error("launcher", error))
        });
        [Ok(PluginRef::builtin(PLAIN_LAUNCHER))].into_iter().chain(chosen).collect()
    }

    /// Returns a launcher's settings. A job's `image` is normally for its rented machines, but in a
    /// job that rents none it goes to the Docker launcher.
    fn settings_of(&self, launcher: &Launcher) -> Map<String, Value> {
        let mut settings = launcher.settings.clone();
        if let Some(image) = &self.job.image
            && self.job.clouds().next().is_none()
            && is_same_plugin(&launcher.plugin, "launchers/docker.wasm")
        {
            settings.entry("image").or_insert(image.as_str().into());
        }
        settings
    }

    fn warn_of_matrix_mistakes(&self, role_templates: &[RoleTemplate]) {
        let job = self.job;
        let mut templates =
            role_templates.iter().flat_map(RoleTemplate::templates).cloned().collect_vec();
        templates.push(Value::from(job.params.clone()).to_string());
        templates.extend(job.env.values().chain(&job.resume_args.0).map(|text| text.0.clone()));
        let paths = job.outputs.iter().flat_map(|paths| &paths.0).chain(&job.checkpoint);
        let paths = paths.map(|path| path.0.to_string_lossy().into_owned()).collect_vec();
        for mistake in matrix::mistakes(&job.matrix, &templates, &paths) {
            warn(self.error("matrix", mistake));
        }
    }
}

fn at_point(base: &JobSpec, point: &Point) -> JobSpec {
    let mut spec = JobSpec { name: point.name(&base.name), matrix: point.values(), ..base.clone() };
    for (name, value) in &mut spec.env {
        let filled = point.fill(value);
        if filled != *value {
            spec.swept_variables.push(name.clone());
            *value = filled;
        }
    }
    spec.params.values_mut().for_each(|value| point.fill_json(value));
    spec
}
