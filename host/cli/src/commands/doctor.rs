//! `doctor` checks everything that a run depends on, without running a job. Only `--rent` rents.

mod checks;
mod rent;

use std::{env, path::Path, process::ExitCode};

use anyhow::{Result, ensure};
use checks::{CheckState, Checks, line};
use itertools::Itertools;
use schedhost_api::{Configuration, PolicyChoice, Scope, Selection, views::MachineView};
use schedhost_core::{InstanceStatus, Link, PluginRef};
use schedhost_daemon::{Address, admission::prepare_renting};
use schedhost_fleet::command_line;
use schedhost_runtime::{LabelPrefix, orphans};
use schedhost_sandbox::{DEFAULT_ACQUISITION, DEFAULT_PLACEMENT, PluginKind};
use schedhost_spec::{
    config::{self, Job},
    draft::{Draft, sort_by_dependencies},
};

use super::{down_all, machines};
use crate::{
    args::renting::Doctor,
    clouds::Clouds,
    configuration,
    drafting::{KeyOrigin, draft_job},
    output::{
        json,
        terminal::{print, warn},
    },
    plugin_lookup::PluginLookup,
    project::{ConfigFormat, Folder, Project},
    reading,
};

pub async fn doctor(folder: &Folder, args: &Doctor) -> Result<ExitCode> {
    if let Some(cloud) = &args.rent {
        return rent::rent(folder, cloud, args).await;
    }
    let mut checks = Checks::default();
    let scratch = tempfile::tempdir()?;
    if let Some(project) = checks.require("config", config::FILE, Project::load(folder)) {
        check_project(project, scratch.path(), &mut checks).await?;
    }
    let printed = if args.format.json {
        json::print(&serde_json::json!({ "checks": checks.0 }))
    } else {
        print(checks.0.iter().map(line).join("\n"))
    };
    crate::output::terminal::ignore_closed_pipe(printed)?;
    Ok(u8::from(checks.has_failure()).into())
}

async fn check_project(mut project: Project, scratch: &Path, checks: &mut Checks) -> Result<()> {
    let summary = match project.format {
        ConfigFormat::Labml => "none; the machines are labml's",
        ConfigFormat::Schedhost => "valid",
        ConfigFormat::None => "none, so jobs run on this machine",
    };
    checks.add("config", config::FILE, CheckState::Ok, summary);
    checks.record(
        "state",
        &project.address.path().to_string_lossy(),
        check_records(&project.address).await,
    );
    for orphan in orphans() {
        let state = orphan.state.to_string_lossy();
        let detail = format!(
            "it was removed while it had work (jobs: {}, rented machines: {}); \
             `SCHEDHOST_STATE_DIR={} schedhost ps --all-projects` restores it",
            orphan.jobs,
            orphan.rentals,
            command_line([&state])
        );
        checks.add("state", &state, CheckState::Warning, detail);
    }
    // A scratch state folder is used, because a scheduler in the real one would go on with the jobs
    // there, and might rent for them.
    project.address = project.address.scratch_copy(scratch.join("state"))?;

    let lookup = PluginLookup::new(&project)?;
    for (name, kind) in
        [("placement", PluginKind::Placement), ("acquisition", PluginKind::Acquisition)]
    {
        checks.record(
            "policy",
            name,
            configuration::policy(&lookup, kind, None).map(|choice| choice.plugin.name),
        );
    }
    let clouds = check_clouds(&lookup, checks).await;
    let builtin = |name| PolicyChoice { plugin: PluginRef::builtin(name), force: false };
    let machines_alone = Configuration {
        project: project.folder.clone(),
        machines: project.machines.clone().into_iter().collect(),
        clouds: Default::default(),
        budget: None,
        placement: builtin(DEFAULT_PLACEMENT),
        acquisition: builtin(DEFAULT_ACQUISITION),
    };
    let fleet = machines::connect_fleet(&lookup, &machines_alone).await?;
    check_jobs(&lookup, &clouds, &fleet, checks);
    for machine in fleet {
        let (check_state, detail) = check_machine(&machine);
        checks.add("machine", &machine.name, check_state, detail);
    }
    Ok(())
}

async fn check_records(address: &Address) -> Result<String> {
    let unended = Selection { scope: Scope::Unended, ..Selection::default() };
    Ok(match reading::peek(address, &unended).await?.len() {
        _ if !address.is_in_use() => "nothing has been run here".into(),
        count => format!("readable; jobs queued or running: {count}"),
    })
}

/// Opens and checks each cloud. Listing is the one call that proves a credential and changes
/// nothing.
async fn check_clouds(lookup: &PluginLookup<'_>, checks: &mut Checks) -> Clouds {
    let config = &lookup.project.config;
    let mut clouds = Clouds::default();
    checks.require("config", "budget", configuration::budget(lookup.project));
    for name in config.clouds.keys().chain(config.jobs.values().flat_map(Job::clouds)).unique() {
        let opened = clouds.add_named(lookup, name);
        let listing = async {
            let listing = down_all::list(&opened?).await?;
            ensure!(listing.gaps.is_empty(), "it could not list {}", listing.gaps.join(", "));
            let owner = Some(LabelPrefix::current()?);
            let present =
                listing.instances.iter().filter(|instance| instance.status != InstanceStatus::Gone);
            let count =
                present.filter(|instance| LabelPrefix::of_label(&instance.label) == owner).count();
            Ok(format!("authenticated; machines that you rent there: {count}"))
        };
        checks.record("cloud", name, listing.await);
    }
    clouds
}

fn check_jobs(lookup: &PluginLookup, clouds: &Clouds, fleet: &[MachineView], checks: &mut Checks) {
    let project = lookup.project;
    let mut drafts = Vec::new();
    for (name, job) in &project.config.jobs {
        let is_open = job.clouds().all(|cloud| clouds.0.contains_key(cloud));
        let draft = draft_job(lookup, name, job, KeyOrigin::ConfigFile).and_then(|mut draft| {
            ensure!(is_open, "it rents from a cloud that failed its check");
            for machine in draft.specs.iter().take(1).flat_map(|spec| &spec.on) {
                let is_known = fleet.iter().any(|known| known.name == *machine);
                ensure!(is_known, "it is to run on {machine}, which is not in [machines]");
            }
            let warning = prepare_renting(
                &mut draft,
                &project.machine_names(),
                &clouds.facts(),
                &lookup.plugins,
            )?;
            warning.into_iter().for_each(warn);
            Ok(draft)
        });
        if let Some(draft) = checks.require("job", name, draft) {
            let (check_state, detail) = readiness(&draft);
            checks.add("job", name, check_state, detail);
            drafts.push(draft);
        }
    }
    checks.require("config", "after", sort_by_dependencies(drafts).map_err(Into::into));
}

fn readiness(draft: &Draft) -> (CheckState, String) {
    let secrets = draft.specs.iter().take(1).flat_map(|spec| &spec.secrets);
    match secrets.filter(|name| env::var_os(name).is_none()).join(", ") {
        unset if !unset.is_empty() => {
            (CheckState::Warning, format!("set {unset} before you run it, as it is a secret"))
        }
        _ if draft.specs.len() > 1 => (CheckState::Ok, format!("a sweep of {}", draft.specs.len())),
        _ => (CheckState::Ok, "valid".into()),
    }
}

fn check_machine(machine: &MachineView) -> (CheckState, String) {
    let gpus = machine.gpus.iter().map(|gpu| &gpu.model).dedup_with_count();
    let gpus = gpus.map(|(count, model)| format!(", {count} x {model}")).join("");
    match (&machine.link, &machine.gpu_fault) {
        (Link::Down { why, .. }, _) => (CheckState::Failed, why.clone()),
        (_, Some(fault)) => (CheckState::Warning, fault.clone()),
        _ => {
            let cpus = machine.cpus;
            let memory = machine.memory_mib / 1024;
            (CheckState::Ok, format!("{cpus} CPUs, {memory} GiB{gpus}"))
        }
    }
}
