//! `prepare` runs an empty job on each machine, which needs the same set-up as a real job.

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use schedhost_core::JobSpec;
use schedhost_spec::{
    config::{Command, Job, Many, suggestion, values::Amount},
    draft::Draft,
};

use super::{machines::fleet, submit::submit};
use crate::{
    args::{Format, View},
    configuration,
    drafting::{KeyOrigin, draft_job},
    plugin_lookup::PluginLookup,
    project::{Folder, Project},
};

pub async fn prepare(folder: &Folder, chosen: &[String], format: Format) -> Result<ExitCode> {
    let project = Project::load(folder)?;
    let lookup = PluginLookup::new(&project)?;
    let configuration = configuration::load(&lookup, None)?;
    let all = fleet(&project, &configuration, false).await?;
    let all = all.into_iter().map(|machine| machine.view.name).collect_vec();
    if let Some(name) = chosen.iter().find(|name| !all.contains(name)) {
        bail!("there is no machine {name}; {}", suggestion(name, all.iter().map(String::as_str)));
    }

    let plain = Job::default();
    let machines = if chosen.is_empty() { &all } else { chosen };
    let jobs = project.config.jobs.values().chain(project.config.jobs.is_empty().then_some(&plain));
    let mut specs: Vec<JobSpec> = Vec::new();
    for (job, machine) in jobs.cartesian_product(machines) {
        if !job.on.0.is_empty() && !job.on.0.contains(machine) {
            continue;
        }
        let job = setup_only_job(job, machine);
        for spec in draft_job(&lookup, "prepare", &job, KeyOrigin::CommandLine)?.specs {
            let spec = JobSpec { name: format!("prepare[{machine}]"), sees_all_gpus: true, ..spec };
            if !specs.contains(&spec) {
                specs.push(spec);
            }
        }
    }
    ensure!(!specs.is_empty(), "no job of the project may run on {}", machines.join(" or "));
    let draft = |spec: JobSpec| Draft {
        name: spec.name.clone(),
        specs: vec![spec],
        max_parallel: None,
        after: Vec::new(),
    };
    let view = View { format, ..View::default() };
    submit(&project, &configuration, specs.into_iter().map(draft).collect(), &view, true).await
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
