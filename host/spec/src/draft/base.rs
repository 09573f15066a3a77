//! Builds the part of a spec that all jobs of a sweep share.

use std::{collections::BTreeMap, time::Duration};

use itertools::Itertools;
use schedhost_core::{JobSpec, LogMetric, PluginRef, one_line};
use serde_json::Map;

use super::{
    error::KeyProblem,
    files::FileKeys,
    request::{Context, JobRequest, Launchers},
    role_template::RoleTemplate,
};
use crate::config::{Job, Launcher, values::Metric};

const DEFAULT_GRACE: Duration = Duration::from_secs(10);
const MAX_VARIANT_CHARS: usize = 200;
/// The launcher setting that a job's `image` key fills.
const IMAGE_SETTING: &str = "image";

pub(super) fn base_spec(
    request: &JobRequest,
    context: Context,
    role_templates: &[RoleTemplate],
) -> Result<JobSpec, KeyProblem> {
    let JobRequest { name, variant, keys: job, defaults, files: facts, mock } = request;
    // The pattern has no `..`, so that a new key does not compile until it is handled.
    let Job {
        on,
        launcher,
        image,
        params,
        env,
        secrets,
        tags,
        priority,
        retries,
        max_wait,
        max_run,
        estimate,
        deadline,
        grace,
        outputs,
        metrics,
        ports,
        model_size,
        // Only the client reads this, when it chooses the jobs to run.
        manual: _,
        // `Drafter` reads these.
        after: _,
        matrix: _,
        max_parallel: _,
        // `RoleTemplate` reads these.
        command: _,
        script: _,
        lr: _,
        batch_size: _,
        resume_args: _,
        nodes: _,
        roles: _,
        on_loss: _,
        gpus: _,
        gpu: _,
        vram: _,
        cpus: _,
        memory: _,
        cloud: _,
        spot: _,
        max_price: _,
        disk: _,
        cuda: _,
        // `FileKeys` reads these.
        data: _,
        max_log: _,
        max_download: _,
        checkpoint: _,
        checkpoint_every: _,
        activate: _,
        environment: _,
        setup: _,
        setup_inputs: _,
        // `local_sgd::settings` reads these.
        rounds: _,
        local_steps: _,
        round_time: _,
        min_nodes: _,
        quorum: _,
        round_grace: _,
        outer: _,
        outer_lr: _,
        outer_momentum: _,
        compress: _,
        overlap: _,
        save_frozen: _,
    } = job;
    if let Some(secret) = secrets.0.iter().find(|secret| env.contains_key(secret)) {
        let problem = format!("{} is in `env` too, which is stored; remove it there", secret.0);
        return Err(KeyProblem::new("secrets", problem));
    }
    let env = defaults.env.iter().chain(env).map(|(name, text)| (name.0.clone(), text.0.clone()));
    let on = if *mock {
        vec![context.mock_machine.to_owned()]
    } else if on.0.is_empty() {
        defaults.on.clone()
    } else {
        on.0.iter().unique().cloned().collect()
    };
    let leaves_gpus_unset = role_templates.iter().all(RoleTemplate::leaves_gpus_unset);
    // In a job that may rent, `image` is for the rented machines.
    let container_image = image.as_deref().filter(|_| job.clouds().next().is_none());
    let files = FileKeys { job, facts };
    Ok(JobSpec {
        name: variant.as_ref().map_or_else(
            || name.clone(),
            |variant| format!("{name}[{}]", one_line(variant, MAX_VARIANT_CHARS)),
        ),
        tags: tags.0.iter().unique().cloned().collect(),
        project: context.folder.to_owned(),
        sees_all_gpus: *mock || (defaults.sees_all_gpus && leaves_gpus_unset),
        launchers: resolve_launchers(&launcher.0, container_image, context.launchers)
            .map_err(|why| KeyProblem::new("launcher", why))?,
        env: env.collect(),
        secrets: secrets.0.iter().map(|name| name.0.clone()).unique().collect(),
        params: params.clone(),
        priority: priority.unwrap_or(0),
        retries: retries.unwrap_or(0),
        max_wait: max_wait.map(|period| period.0),
        max_run: max_run.map(|period| period.0),
        estimate: estimate.map(|period| period.0),
        deadline: deadline.map(|period| period.0),
        grace: grace.map_or(DEFAULT_GRACE, |period| period.0),
        on,
        environment: files.environment()?,
        setup: files.setup()?,
        data: files.data()?,
        outputs: files.listed_outputs().map(Into::into).collect(),
        downloads_changes: outputs.as_ref().is_none_or(|paths| !paths.0.is_empty()),
        limits: files.limits()?,
        model_bytes: model_size.map(|size| size.0.saturating_mul(1 << 20)),
        ports: ports.0.iter().map(|port| port.0).collect(),
        log_metrics: log_metrics(&metrics.0)?,
        // These differ between the jobs of a sweep, so `Drafter` fills them in.
        roles: Vec::new(),
        swept_variables: Vec::new(),
        matrix: Map::new(),
        local_sgd: None,
        checkpoint: None,
        delegation: None,
        // These come from the project's files and its clouds, so the caller fills them in.
        snapshot: String::new(),
        revision: None,
        data_versions: BTreeMap::new(),
        upload_bytes: 0,
        installs_packages: false,
        needs_peers: false,
        rents_all: false,
    })
}

/// Returns the metrics to read from the log. Of two with the same name the later wins, which lets a
/// flag override the file.
fn log_metrics(given: &[Metric]) -> Result<Vec<LogMetric>, KeyProblem> {
    let metrics: BTreeMap<_, _> =
        given.iter().map(|Metric(metric)| (&metric.name, metric.clone())).collect();
    let most = LogMetric::MAX_PER_JOB;
    if metrics.len() > most {
        return Err(KeyProblem::new(
            "metrics",
            format!("a job may have up to {most}; leave some out"),
        ));
    }
    Ok(metrics.into_values().collect())
}

/// Resolves a job's launchers. `image` is the default for each that has a setting of that name.
fn resolve_launchers(
    chosen: &[Launcher],
    image: Option<&str>,
    launchers: &dyn Launchers,
) -> Result<Vec<PluginRef>, String> {
    let mut resolved = vec![launchers.plain()];
    for Launcher { plugin, settings } in chosen {
        let mut settings = settings.clone();
        if let Some(image) = image
            && launchers.takes_setting(plugin, IMAGE_SETTING)?
        {
            settings.entry(IMAGE_SETTING).or_insert(image.into());
        }
        resolved.push(launchers.resolve(plugin, settings)?);
    }
    Ok(resolved)
}
