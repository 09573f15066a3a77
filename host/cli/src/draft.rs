//! From a job's entry, and the flags that outrank it, to the specs that are submitted.

mod delegation;
mod files;
mod flags;
mod part;
mod roles;

use std::{collections::BTreeMap, fmt::Display, num::NonZero, time::Duration};

use anyhow::{Error, Result, anyhow, bail};
use bytesize::ByteSize;
pub use delegation::example_outside_job;
use itertools::Itertools;
use part::Part;
use schedhost_core::{JobSpec, LogMetric, PluginRef};
use schedhost_runtime::protocol::MOCK_MACHINE;
use schedhost_sandbox::{Kind, PLAIN_LAUNCHER};
use serde_json::{Map, Value};

use crate::{
    config::{Job, Launcher},
    local_sgd,
    matrix::{self, Point},
    output::terminal::warn,
    plugin_lookup::{Lookup, is_same},
    project::Project,
};

/// What the records of one run's jobs may come to.
const MAX_BYTES: u64 = 256 << 20;
const DEFAULT_GRACE: Duration = Duration::from_secs(10);

/// One entry: a job, or a sweep. Its specs lack only the snapshot.
#[derive(Clone)]
pub struct Draft {
    pub name: String,
    pub specs: Vec<JobSpec>,
    pub max_parallel: Option<u32>,
    pub after: Vec<String>,
}

pub struct Drafter<'a> {
    pub project: &'a Project,
    pub lookup: &'a Lookup<'a>,
    pub name: &'a str,
    pub job: &'a Job,
    /// Whether the job is in the config file, so that an error can point at its line.
    pub is_configured: bool,
    pub mock: bool,
}

impl<'a> Drafter<'a> {
    /// For a job that a command makes up.
    pub fn new(lookup: &'a Lookup<'a>, name: &'a str, job: &'a Job) -> Self {
        Self { project: lookup.project, lookup, name, job, is_configured: false, mock: false }
    }

    pub fn draft(&self) -> Result<Draft> {
        self.draft_among(&mut 0)
    }

    /// `bytes` adds up the sizes of a run's jobs.
    pub fn draft_among(&self, bytes: &mut u64) -> Result<Draft> {
        let Self { job, name, .. } = *self;
        if name.is_empty()
            || name.parse::<u64>().is_ok()
            || name.contains(|c: char| c == '[' || c.is_control())
        {
            bail!(
                "{name:?} cannot name a job: a number would pass for an id, and [ marks a \
                 sweep's values"
            );
        }
        let parts = self.parts()?;
        let base = self.base(&parts)?;
        *bytes += self.size(&base, &parts)?;
        if *bytes > MAX_BYTES {
            let (size, limit) = (ByteSize(*bytes), ByteSize(MAX_BYTES));
            bail!(self.error(
                "matrix",
                format!(
                    "the run's jobs come to {size} or more, and the limit is {limit}; \
                     move long commands and values to files, or split the run"
                )
            ));
        }
        let points = matrix::points(&job.matrix).map_err(|why| self.error("matrix", why))?;
        self.warn_of_matrix_mistakes(&parts);
        let spec = |point| {
            let (roles, checkpoint) = (self.roles(&parts, point)?, self.checkpoint(point)?);
            let nodes = roles.iter().map(|role| role.slots).sum();
            let local_sgd = local_sgd::of(job, nodes).map_err(|(key, why)| self.error(key, why))?;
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

    /// About what the entry's records come to.
    fn size(&self, base: &JobSpec, parts: &[Part]) -> Result<u64> {
        let checkpoint = self.job.checkpoint.as_ref().map(|path| &path.0);
        let roles = parts.iter().map(Part::unfilled).collect_vec();
        let template = serde_json::to_string(&(base, roles, checkpoint))?;
        matrix::filled_bytes(&self.job.matrix, &template).map_err(|why| self.error("matrix", why))
    }

    fn error(&self, key: &str, message: impl Display) -> Error {
        self.error_at(&[key], message)
    }

    /// `keys` lead from the job's table to the one at fault.
    fn error_at(&self, keys: &[&str], message: impl Display) -> Error {
        match self.is_configured {
            true => self.project.source.error(&[&["jobs", self.name], keys].concat(), message),
            false => anyhow!("{message:#}"),
        }
    }

    /// All that the jobs of a sweep have in common.
    fn base(&self, parts: &[Part]) -> Result<JobSpec> {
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
            sees_all_gpus: self.mock || (is_labml && parts.iter().all(Part::is_silent_on_gpus)),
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

    /// Of two with one name the later counts, which lets a flag outrank the file.
    fn log_metrics(&self) -> Result<Vec<LogMetric>> {
        let given = self.job.metrics.0.iter().map(|metric| (&metric.0.name, metric.0.clone()));
        let (metrics, most) = (given.collect::<BTreeMap<_, _>>(), LogMetric::MAX_PER_JOB);
        if metrics.len() > most {
            bail!(self.error("metrics", format!("a job may have up to {most}; leave some out")));
        }
        Ok(metrics.into_values().collect())
    }

    fn launchers(&self) -> Result<Vec<PluginRef>> {
        let chosen = self.job.launcher.0.iter().map(|launcher| {
            let plugin =
                self.lookup.checked(&launcher.plugin, Kind::Launcher, self.settings_of(launcher));
            plugin.map_err(|error| self.error("launcher", error))
        });
        [Ok(PluginRef::builtin(PLAIN_LAUNCHER))].into_iter().chain(chosen).collect()
    }

    /// `image` is that of a rented machine, and in a job that rents none, that of its containers.
    fn settings_of(&self, launcher: &Launcher) -> Map<String, Value> {
        let mut settings = launcher.settings.clone();
        if let Some(image) = &self.job.image
            && self.job.clouds().next().is_none()
            && is_same(&launcher.plugin, "launchers/docker.wasm")
        {
            settings.entry("image").or_insert(image.as_str().into());
        }
        settings
    }

    fn warn_of_matrix_mistakes(&self, parts: &[Part]) {
        let job = self.job;
        let mut templates = parts.iter().flat_map(Part::templates).cloned().collect_vec();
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
