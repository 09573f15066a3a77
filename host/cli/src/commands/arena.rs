//! `arena` imitates Kubeflow Pipelines' Arena launcher, by running a job with the `arena` launcher.

use std::{fs, path::Path, process::ExitCode, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use schedhost_api::Selection;
use schedhost_compat::arena::{
    EXIT_FAILED, EXIT_TIMED_OUT, METRICS_FILE, Metric, PodOptions, Results, TEXT_FILES,
    has_results, metric_name,
};
use schedhost_core::{LogMetric, MetricFormat, State};
use schedhost_spec::config::{
    Command, Job, Launcher, LauncherList, Many,
    values::{Gpus, Period, Text, Variable},
};
use serde_json::{Map, Value};

use super::{approval::Prompts, dry_run, submit::queue};
use crate::{
    args::{
        WatchOptions,
        arena::{Arena, ArenaJobKind},
    },
    configuration,
    drafting::{DraftedJobs, KeyOrigin},
    output::terminal::warn,
    output_file::{OutputFile, OutputKind},
    plugin_lookup::PluginLookup,
    project::{Folder, Project},
    reading,
};

pub async fn arena(args: &Arena, project: Option<&Path>) -> Result<ExitCode> {
    let project = Project::load(&Folder::locate(project)?)?;
    let lookup = PluginLookup::new(&project)?;
    let job = job(args)?;
    let name = args.name.as_str();
    let jobs =
        DraftedJobs::new(&lookup, vec![project.job_request(name, &job)], KeyOrigin::CommandLine)?;
    let published = published_names(args)?;
    if args.dry_run {
        dry_run::show(&lookup, &jobs.drafts, args.format).await?;
        return Ok(ExitCode::SUCCESS);
    }
    // The files are checked now, so that a bad folder does not come to light hours later.
    let result_file = |name: &str| {
        let path = args.results_dir.join(name);
        OutputFile::new(&path, OutputKind::ArenaResult, &[], args.force)
            .context("cannot use the results folder, which --results-dir names")
    };
    let text_files: Vec<_> = TEXT_FILES.into_iter().map(result_file).try_collect()?;
    let metrics_file = (!published.is_empty()).then(|| result_file(METRICS_FILE)).transpose()?;

    let options = WatchOptions { format: args.format, ..WatchOptions::default() };
    let (watcher, session, jobs) =
        queue(&lookup, &configuration::load(&lookup, None)?, jobs, &options, Prompts::Allowed)
            .await?;
    let selection = Selection::of(jobs.iter().map(|job| job.id));
    let status = watcher.follow_own(session, jobs).await?;
    let job = reading::peek(&project.address, &selection)
        .await?
        .pop()
        .context("the job no longer exists")?;

    let external_phase = job.external.as_ref().and_then(|external| external.phase);
    match job.state {
        State::Succeeded => {}
        State::Failed if external_phase.is_some_and(|phase| !phase.has_ended()) => {
            return Ok(EXIT_TIMED_OUT.into());
        }
        State::Failed => return Ok(EXIT_FAILED.into()),
        _ => return Ok(status),
    }
    let metric = |(LogMetric { name, format }, published): (&LogMetric, String)| {
        let Some(&number_value) = job.metrics.get(name) else {
            warn(format_args!("the log has no value for {name}"));
            return None;
        };
        let format = if *format == MetricFormat::Percentage { "PERCENTAGE" } else { "RAW" };
        Some(Metric { name: published, number_value, format })
    };
    let metrics =
        (!published.is_empty()).then(|| published.into_iter().filter_map(metric).collect());
    let Arena { workflow_name, step_name, .. } = args;
    let results = Results { name, workflow_name, step_name, metrics };
    if let Some((file, json)) = metrics_file.zip(results.metrics_json()) {
        file.write(json.as_bytes())?;
    } else if has_results(&args.results_dir) {
        // An earlier step's metrics would pass for this one's.
        fs::remove_file(args.results_dir.join(METRICS_FILE)).ok();
    }
    for (file, text) in text_files.iter().zip(results.texts()) {
        file.write(text.as_bytes())?;
    }
    Ok(status)
}

fn job(args: &Arena) -> Result<Job> {
    let given = well_formed("--env", &args.env, '=').filter_map(|pair| pair.split_once('='));
    let own = [("WORKFLOW_NAME", &*args.workflow_name), ("STEP_NAME", &*args.step_name)];
    let env = given.chain(own.into_iter().filter(|(_, value)| !value.is_empty()));
    let env =
        env.map(|(name, value)| name.parse::<Variable>().map(|name| (name, Text(value.into()))));
    let command = match args.command.as_slice() {
        [line] if line.trim().is_empty() => bail!("the command is empty"),
        [line] => Command::Shell(line.clone()),
        argv => Command::Argv(argv.to_vec()),
    };
    Ok(Job {
        command: Some(command),
        image: Some(args.image.clone()),
        nodes: (args.kind == ArenaJobKind::Mpijob).then(|| args.workers.into()),
        gpus: Some(Gpus::Whole(args.gpus)),
        env: env.try_collect().map_err(|why: String| anyhow!("--env: {why}"))?,
        metrics: Many(args.metrics.clone()),
        max_wait: Some(period("--pending-timeout-minutes", args.pending_timeout_minutes * 60.0)?),
        max_run: Some(period("--timeout-hours", args.timeout_hours * 3600.0)?),
        on: Many(args.on.iter().cloned().collect()),
        launcher: LauncherList(vec![Launcher {
            plugin: "arena".into(),
            settings: settings(args)?,
        }]),
        ..Job::default()
    })
}

fn settings(args: &Arena) -> Result<Map<String, Value>> {
    let source = &args.sync_source;
    ensure!(source.is_empty() || source.ends_with(".git"), "--sync-source must end in .git");
    let options = PodOptions {
        is_mpi: args.kind == ArenaJobKind::Mpijob,
        cpu: &args.cpu,
        memory: &args.memory,
        rdma: args.rdma,
        tensorboard: args.tensorboard,
        tensorboard_image: &args.tensorboard_image,
        log_dir: &args.log_dir,
        sync_source: source,
        data: well_formed("--data", &args.data, ':').collect(),
    };
    let mut settings = options.to_settings();
    settings.extend(args.settings.iter().cloned());
    Ok(settings)
}

/// Returns the values that contain `mark`, and warns of the others. Pipelines pass words such as
/// `None` where they have no value, and Kubeflow's launcher skips those.
fn well_formed<'a>(flag: &str, values: &'a [String], mark: char) -> impl Iterator<Item = &'a str> {
    values.iter().map(String::as_str).filter(move |value| {
        if !value.contains(mark) {
            warn(format_args!("{flag} {value:?} has no `{mark}`, so it is skipped"));
        }
        value.contains(mark)
    })
}

fn period(flag: &str, seconds: f64) -> Result<Period> {
    let period = Duration::try_from_secs_f64(seconds).ok().filter(|period| !period.is_zero());
    period.map(Period).with_context(|| format!("{flag} must be above 0"))
}

/// Returns each metric with the name that it is published under in the pipeline.
fn published_names(args: &Arena) -> Result<Vec<(&LogMetric, String)>> {
    let metrics = args.metrics.iter().map(|metric| &metric.0).unique_by(|metric| &metric.name);
    let named = metrics.map(|metric| {
        let problem =
            || format!("a pipeline's metrics begin with a letter, unlike {}", metric.name);
        anyhow::Ok((metric, metric_name(&metric.name).with_context(problem)?))
    });
    let named: Vec<_> = named.try_collect()?;
    if let Some(name) = named.iter().map(|(_, name)| name).duplicates().next() {
        bail!("two metrics would both be published as {name}; leave one out");
    }
    Ok(named)
}
