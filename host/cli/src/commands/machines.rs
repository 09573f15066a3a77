//! `machines`, `prepare` and `ssh`.

use std::{env, os::unix::process::CommandExt, process, process::ExitCode};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use schedhost_core::{JobSpec, Rental, RentalStage};
use schedhost_fleet::{Access, command_line};
use schedhost_runtime::{
    Tenure,
    protocol::{Configuration, DEFAULT_MACHINE, MachineStatus, Selection},
};

use super::submit::submit;
use crate::{
    args::{Format, View},
    config::{
        Job, suggestion,
        values::{Amount, Command, Many},
    },
    draft::{Draft, Drafter},
    output::{json, rentals, terminal::print, text},
    plugin_lookup::Lookup,
    project::{Folder, Project},
    reading,
    session::{Hosting, Session},
};

pub async fn list(folder: &Folder, format: Format) -> Result<()> {
    let project = Project::load(folder)?;
    let machines = fleet(&project, &Lookup::new(&project)?.configuration(None)?, true).await?;
    let rented = live_rentals(&project).await?;
    if format.json {
        let mut document = json::machines(&machines);
        document["rentals"] = rentals::rentals_json(&rented);
        return Ok(json::print(&document)?);
    }
    let rented = (!rented.is_empty()).then(|| rentals::rentals_table(&rented));
    Ok(print([text::machines_table(&machines)].into_iter().chain(rented).join("\n\n"))?)
}

async fn live_rentals(project: &Project) -> Result<Vec<Rental>> {
    let mut rented = reading::rentals(&project.state, &Selection::default()).await?;
    rented.retain(|rental| rental.stage != RentalStage::Ended);
    Ok(rented)
}

pub(super) async fn fleet(
    project: &Project,
    configuration: &Configuration,
    connect: bool,
) -> Result<Vec<MachineStatus>> {
    let mut session =
        Session::open(&project.state, Hosting::Here(Tenure::Command), project.memory()).await?;
    let list = async {
        session.configure(configuration).await?;
        match connect {
            true => session.meet_machines(true).await,
            false => session.ask(async |client| client.machines(false).await).await,
        }
    };
    let machines = list.await;
    session.close().await.and(machines)
}

/// Runs, on each machine, a job that does nothing but has the needs of a real one.
pub async fn prepare(folder: &Folder, chosen: &[String], format: Format) -> Result<ExitCode> {
    let project = Project::load(folder)?;
    let lookup = Lookup::new(&project)?;
    let configuration = lookup.configuration(None)?;
    let all = fleet(&project, &configuration, false)
        .await?
        .into_iter()
        .map(|m| m.view.name)
        .collect_vec();
    if let Some(name) = chosen.iter().find(|name| !all.contains(name)) {
        bail!("there is no machine {name}; {}", suggestion(name, all.iter().map(String::as_str)));
    }

    let plain = Job::default();
    let jobs = project.config.jobs.values().chain(project.config.jobs.is_empty().then_some(&plain));
    let mut specs: Vec<JobSpec> = Vec::new();
    for (job, machine) in jobs.cartesian_product(if chosen.is_empty() { &all } else { chosen }) {
        if !job.on.0.is_empty() && !job.on.0.contains(machine) {
            continue;
        }
        let Job { env, secrets, activate, environment, setup, setup_inputs, data, .. } =
            job.clone();
        let job = Job {
            command: Some(Command::Argv(vec!["true".into()])),
            on: Many(vec![machine.clone()]),
            cpus: Some(Amount(0.0)),
            priority: Some(i32::MAX),
            ..Job {
                env,
                secrets,
                activate,
                environment,
                setup,
                setup_inputs,
                data,
                ..Job::default()
            }
        };
        let drafter = Drafter {
            project: &project,
            lookup: &lookup,
            name: "prepare",
            job: &job,
            is_configured: false,
            mock: false,
        };
        for spec in drafter.draft()?.specs {
            let spec = JobSpec { name: format!("prepare[{machine}]"), sees_all_gpus: true, ..spec };
            if !specs.contains(&spec) {
                specs.push(spec);
            }
        }
    }
    if specs.is_empty() {
        bail!("no job of the project may run on {}", chosen.join(" or "));
    }
    let draft = |spec: JobSpec| Draft {
        name: spec.name.clone(),
        specs: vec![spec],
        max_parallel: None,
        after: Vec::new(),
    };
    submit(
        &project,
        &configuration,
        specs.into_iter().map(draft).collect(),
        &View { format, ..View::default() },
        true,
    )
    .await
}

/// Becomes OpenSSH's own client, which is better at terminals than anything written here.
pub async fn ssh(folder: &Folder, name: &str, command: &[String]) -> Result<()> {
    let project = Project::load(folder)?;
    // One word is a shell command; several are argv.
    let line = match command {
        [] => None,
        [line] => Some(line.clone()),
        argv => Some(command_line(argv)),
    };
    let mut program;
    match project.machines.get(name).map(|machine| &machine.access) {
        Some(Access::Ssh(target)) => {
            program = process::Command::new("ssh");
            program.args(target.ssh_args()?).args(line);
        }
        Some(Access::Rented(rented)) => {
            program = process::Command::new("ssh");
            program.args(rented.ssh_args()?).args(line);
        }
        None if name != DEFAULT_MACHINE => {
            let rented = live_rentals(&project).await?;
            let names = rented.iter().map(Rental::machine).collect_vec();
            let Some(rental) = rented.iter().find(|rental| rental.machine() == name) else {
                let known = project.machines.keys().chain(&names).map(String::as_str);
                bail!("the project has no machine {name}; {}", suggestion(name, known))
            };
            let access = project.state.access_to(rental);
            program = process::Command::new("ssh");
            program.args(access.with_context(|| format!("{name} is not up yet"))?.ssh_args()?);
            program.args(line);
        }
        _ => {
            program = process::Command::new(env::var_os("SHELL").unwrap_or("sh".into()));
            program.args(line.iter().flat_map(|line| ["-c", line]));
        }
    }
    let error = program.exec();
    bail!("cannot run {}: {error}", program.get_program().display())
}
