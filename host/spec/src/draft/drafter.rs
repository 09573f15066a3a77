//! Expands a job table into one spec for each point of its sweep, and orders the results.

use std::{collections::HashSet, num::NonZero};

use bytesize::ByteSize;
use itertools::Itertools;
use schedhost_core::JobSpec;
use serde_json::Value;

use super::{
    base::base_spec,
    delegation::delegate,
    error::{DraftError, KeyProblem},
    files::FileKeys,
    local_sgd,
    request::{Context, JobRequest},
    role_template::RoleTemplate,
    roles,
};
use crate::{
    config::Job,
    matrix::{self, Point},
};

/// The limit on the total size of the records of one run's jobs.
const MAX_BYTES: u64 = 256 << 20;

/// The specs of one job table, which is a single job or a sweep. They lack the snapshot, and the
/// other facts that come from the project's files and clouds.
#[derive(Clone, Debug, PartialEq)]
pub struct Draft {
    pub name: String,
    pub specs: Vec<JobSpec>,
    pub max_parallel: Option<u32>,
    pub after: Vec<String>,
}

/// Drafts the job tables of one run, and keeps their total size within a limit.
pub struct Drafter<'a> {
    context: Context<'a>,
    total_bytes: u64,
}

impl<'a> Drafter<'a> {
    pub fn new(context: Context<'a>) -> Self {
        Self { context, total_bytes: 0 }
    }

    /// Validates a request. Returns its draft, and warnings about keys that are likely mistakes.
    pub fn draft(&mut self, request: &JobRequest) -> Result<(Draft, Vec<KeyProblem>), DraftError> {
        let JobRequest { name, keys: job, .. } = request;
        if !is_job_name(name) {
            return Err(DraftError::InvalidName(name.clone()));
        }
        let role_templates = roles::templates(request, self.context.folder)?;
        let base = base_spec(request, self.context, &role_templates)?;
        let matrix_problem = |why| KeyProblem::new("matrix", why);
        let bytes = estimate_bytes(job, &base, &role_templates).map_err(matrix_problem)?;
        self.add_bytes(bytes).map_err(matrix_problem)?;

        let files = FileKeys { job, facts: &request.files };
        let mut specs = Vec::new();
        for point in &matrix::points(&job.matrix).map_err(matrix_problem)? {
            let mut spec = at_point(&base, point);
            spec.roles = roles::at_point(&role_templates, point)?;
            spec.checkpoint = files.checkpoint(point)?;
            spec.local_sgd = local_sgd::settings(job, spec.slot_count())?;
            spec.outputs = files.outputs(point)?;
            specs.push(spec);
        }
        delegate(&mut specs, request, self.context)?;

        let mut warnings = Vec::from_iter(roles::missing_leader(job));
        warnings.extend(matrix_mistakes(job, &role_templates).into_iter().map(matrix_problem));
        let draft = Draft {
            name: name.clone(),
            specs,
            max_parallel: job.max_parallel.map(NonZero::get),
            after: job.after.0.clone(),
        };
        Ok((draft, warnings))
    }

    fn add_bytes(&mut self, bytes: u64) -> Result<(), String> {
        self.total_bytes += bytes;
        if self.total_bytes <= MAX_BYTES {
            return Ok(());
        }
        let size = ByteSize(self.total_bytes);
        let limit = ByteSize(MAX_BYTES);
        Err(format!(
            "the run's jobs come to {size} or more, and the limit is {limit}; \
             move long commands and values to files, or split the run"
        ))
    }
}

/// Sorts the drafts in the file's order, except that each follows those named in its `after`.
pub fn sort_by_dependencies(mut drafts: Vec<Draft>) -> Result<Vec<Draft>, DraftError> {
    let mut ordered = Vec::new();
    let mut pending: HashSet<_> = drafts.iter().map(|draft| draft.name.clone()).collect();
    while !drafts.is_empty() {
        let waits = |draft: &Draft| {
            draft.after.iter().any(|other| *other != draft.name && pending.contains(other))
        };
        let Some(next) = drafts.iter().position(|draft| !waits(draft)) else {
            let names = drafts.into_iter().map(|draft| draft.name);
            return Err(DraftError::DependencyCycle(names.collect()));
        };
        pending.remove(&drafts[next].name);
        ordered.push(drafts.remove(next));
    }
    Ok(ordered)
}

fn is_job_name(name: &str) -> bool {
    !name.is_empty()
        && name.parse::<u64>().is_err()
        && !name.contains(|c: char| c == '[' || c.is_control())
}

/// Estimates the total size of the records of a table's jobs, without making the jobs.
fn estimate_bytes(
    job: &Job,
    base: &JobSpec,
    role_templates: &[RoleTemplate],
) -> Result<u64, String> {
    let checkpoint = job.checkpoint.as_ref().map(|path| &path.0);
    let roles = role_templates.iter().map(RoleTemplate::unfilled_text).collect_vec();
    let template =
        serde_json::to_string(&(base, roles, checkpoint)).map_err(|error| error.to_string())?;
    matrix::filled_bytes(&job.matrix, &template)
}

fn matrix_mistakes(job: &Job, role_templates: &[RoleTemplate]) -> Vec<String> {
    let mut templates =
        role_templates.iter().flat_map(RoleTemplate::templates).cloned().collect_vec();
    templates.push(Value::from(job.params.clone()).to_string());
    templates.extend(job.env.values().map(|text| text.0.clone()));
    let paths = job.outputs.iter().flat_map(|paths| &paths.0).chain(&job.checkpoint);
    let paths = paths.map(|path| path.0.to_string_lossy().into_owned()).collect_vec();
    matrix::mistakes(&job.matrix, &templates, &paths)
}

/// Returns a copy of the shared spec, with one point's values in its name, `env` and `params`.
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
