//! `prepare` runs an empty job on each machine, which needs the same set-up as a real job.

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use schedhost_api::requests::ListMachines;
use schedhost_spec::{
    config::{Command, Job, Many, suggestion, values::Amount},
    draft::JobRequest,
};

use super::{approval::Prompts, machines::with_configured_session, submit::submit};
use crate::{
    args::{Format, WatchOptions},
    configuration,
    drafting::{DraftedJobs, KeyOrigin},
    plugin_lookup::PluginLookup,
    project::{Folder, Project},
    session::Session,
};

pub async fn prepare(folder: &Folder, chosen: &[String], format: Format) -> Result<ExitCode> {
    let project = Project::load(folder)?;
    let lookup = PluginLookup::new(&project)?;
    let configuration = configuration::load(&lookup, None)?;
    let list = async |session: &mut Session| session.call(&ListMachines {}).await;
    let all = with_configured_session(&lookup, &configuration, list).await?;
    let all = all.into_iter().map(|machine| machine.name).collect_vec();
    if let Some(name) = chosen.iter().find(|name| !all.contains(name)) {
        bail!("there is no machine {name}; {}", suggestion(name, all.iter().map(String::as_str)));
    }

    let plain = Job::default();
    let machines = if chosen.is_empty() { &all } else { chosen };
    let jobs = project.config.jobs.values().chain(project.config.jobs.is_empty().then_some(&plain));
    let mut requests: Vec<JobRequest> = Vec::new();
    for (job, machine) in jobs.cartesian_product(machines) {
        if !job.on.0.is_empty() && !job.on.0.contains(machine) {
            continue;
        }
        let mut request = project.job_request("prepare", &setup_only_job(job, machine));
        request.variant = Some(machine.clone());
        request.defaults.sees_all_gpus = true;
        if !requests.contains(&request) {
            requests.push(request);
        }
    }
    ensure!(!requests.is_empty(), "no job of the project may run on {}", machines.join(" or "));
    let jobs = DraftedJobs::new(&lookup, requests, KeyOrigin::CommandLine)?;
    let options = WatchOptions { format, ..WatchOptions::default() };
    submit(&lookup, &configuration, jobs, &options, Prompts::Allowed).await
}

/// Returns an empty job with `job`'s packages, data and set-up, which waits behind no other job.
fn setup_only_job(job: &Job, machine: &str) -> Job {
    let Job { env, secrets, activate, environment, setup, setup_inputs, data, .. } = job.clone();
    Job {
        command: Some(Command::Argv(vec!["true".into()])),
        on: Many(vec![machine.to_owned()]),
        cpus: Some(Amount(0.0)),
        priority: Some(i32::MAX),
        outputs: Some(Many::default()),
        env,
        secrets,
        activate,
        environment,
        setup,
        setup_inputs,
        data,
        ..Job::default()
    }
}
