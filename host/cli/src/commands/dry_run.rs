//! `run --dry-run` shows the files that would be sent and the commands. No machine is contacted.

use std::{fs, path::Path, sync::Arc};

use anyhow::Result;
use bytesize::ByteSize;
use itertools::Itertools;
use schedhost_core::{
    Allocation, DataSource, Device, ExternalJob, JobId, JobSpec, MemberAllocation, MemberId, Mount,
    Placement, Plan, PlannedProcess, WHOLE, WorkspaceInfo,
};
use schedhost_fleet::{Packages, command_line};
use schedhost_runtime::protocol::DEFAULT_MACHINE;
use schedhost_snapshot::Survey;
use schedhost_spec::draft::Draft;
use serde_json::{Value, json};

use crate::{
    args::Format,
    drafting::example_external_job,
    output::{
        json,
        terminal::{print, sanitize, say, warn},
        text,
    },
    plugin_lookup::PluginLookup,
    project::Project,
};

/// A placeholder for a port that would be chosen on the machine.
const EXAMPLE_PORT: u16 = 29500;

struct Preview<'a> {
    spec: &'a JobSpec,
    packages: String,
    /// The planned processes, each with the name of its machine.
    processes: Vec<(String, PlannedProcess)>,
    /// The submit host and external job of a delegated job, which has no processes of ours.
    external: Option<(String, ExternalJob)>,
}

pub fn show(
    project: &Project,
    lookup: &PluginLookup,
    drafts: &[Draft],
    format: Format,
) -> Result<()> {
    let specs = drafts.iter().flat_map(|draft| &draft.specs);
    let survey = if specs.clone().any(JobSpec::has_files) {
        project.state.blob_store()?.survey(&project.folder, &project.rules())?
    } else {
        Survey::default()
    };
    survey.warnings.iter().for_each(warn);
    let previews: Vec<_> =
        specs.map(|spec| preview(spec, project, lookup, &survey)).try_collect()?;
    if format.json {
        return Ok(json::print(&document(&survey, &previews))?);
    }
    let total = ByteSize(survey.files.iter().map(|(_, size)| size).sum());
    let mut lines = vec![format!(
        "Files to send ({}, {total}), unless a machine has them:",
        survey.files.len()
    )];
    lines.extend(
        survey
            .files
            .iter()
            .map(|(path, size)| format!("  {} ({})", path.display(), ByteSize(*size))),
    );
    if !survey.excluded.is_empty() {
        lines.push("Left out:".into());
        lines.extend(
            survey.excluded.iter().map(|left| format!("  {} ({})", left.path.display(), left.rule)),
        );
    }
    lines.extend(
        previews.iter().map(|preview| format!("Job {}:\n{}", preview.spec.name, describe(preview))),
    );
    print(sanitize(&lines.join("\n")))?;
    say("Nothing was run. Machines, devices, addresses and ports are examples: they are chosen \
         when a job starts.");
    Ok(())
}

/// Returns the example machines, which the slots take in turn.
fn example_machines(spec: &JobSpec, project: &Project) -> Vec<String> {
    if spec.rents_all || (spec.may_rent() && project.machines.is_empty()) {
        let cloud = spec.roles.iter().flat_map(|role| &role.requirements.clouds).take(1).join("");
        return (1..=spec.slot_count()).map(|number| format!("{cloud}-{number}")).collect();
    }
    let mut machines = if spec.on.is_empty() {
        project.machines.keys().cloned().collect()
    } else {
        spec.on.clone()
    };
    if machines.is_empty() {
        machines.push(DEFAULT_MACHINE.into());
    }
    machines
}

pub fn example_plan(spec: &JobSpec, lookup: &PluginLookup) -> Result<Plan> {
    let project = lookup.project;
    let machines = example_machines(spec, lookup.project);
    let machine_of = |slot: usize| &machines[slot % machines.len()];
    let member_allocations = spec.slots().enumerate().map(|(slot, role)| {
        let name = machine_of(slot);
        let earlier = (slot / machines.len()) as u32;
        let machine = project.machines.get(name);
        let gpus = role.needs.gpus;
        let sharers = (0..spec.slot_count() as usize)
            .filter(|&other| machine_of(other) == name)
            .count() as u32;
        let devices: Vec<_> = (0..gpus).map(|device| earlier * gpus + device).collect();
        let is_mig = role.needs.gpu_model.as_ref().is_some_and(|m| Device::is_model(m, "MIG"));
        let device_id =
            |index: &u32| if is_mig { format!("MIG-UUID{index}") } else { index.to_string() };
        let workspace_info = WorkspaceInfo {
            folder: "FOLDER/project".into(),
            enter: vec!["sh".into(), "FOLDER/enter".into()],
            address: Some(
                machine.and_then(|machine| machine.address.clone()).unwrap_or(name.clone()),
            ),
            interface: None,
            ports: vec![EXAMPLE_PORT],
            device_ids: devices.iter().map(device_id).collect(),
            mounts: vec![Mount {
                source: "FOLDER".into(),
                target: "FOLDER".into(),
                writable: true,
            }],
            user: "UID:GID".into(),
            ..WorkspaceInfo::default()
        };
        MemberAllocation {
            member: MemberId { job: JobId(0), index: slot },
            placement: Placement { slot: slot as u32, machine: name.clone(), devices },
            machine_cpus: machine.and_then(|machine| machine.cpus).unwrap_or(sharers * WHOLE),
            workspace_info,
            sharers,
            rented_cpus: None,
        }
    });
    let allocation = Allocation {
        job: JobId(0),
        spec: Arc::new(spec.clone()),
        attempt: 1,
        member_allocations: member_allocations.collect(),
        peers: Vec::new(),
    };
    schedhost_runtime::plan(&lookup.plugins, allocation, &"0".repeat(32))
}

fn preview<'a>(
    spec: &'a JobSpec,
    project: &Project,
    lookup: &PluginLookup,
    survey: &Survey,
) -> Result<Preview<'a>> {
    let machines = example_machines(spec, project);
    let (plan, external) = match spec.delegation {
        Some(_) => {
            (Plan::default(), Some((machines[0].clone(), example_external_job(spec, lookup)?)))
        }
        None => (example_plan(spec, lookup)?, None),
    };
    let machine_of = |slot: usize| &machines[slot % machines.len()];
    let is_sent =
        |path: &Path| spec.has_files() && survey.files.iter().any(|(file, _)| file == path);
    let read =
        |path: &Path| Ok(is_sent(path).then(|| fs::read(project.folder.join(path)).ok()).flatten());
    let activate =
        project.machines.get(&machines[0]).and_then(|machine| machine.activate.as_deref());
    Ok(Preview {
        spec,
        external,
        packages: Packages::choose(&spec.environment, activate, &read)?.to_string(),
        processes: plan
            .processes
            .into_iter()
            .map(|process| (machine_of(process.slot as usize).clone(), process))
            .collect(),
    })
}

fn describe(Preview { spec, packages, processes, external }: &Preview) -> String {
    let data = spec.data.iter().map(|(path, source)| match source {
        DataSource::Path(source) => {
            format!("{}, uploaded from {}", path.display(), source.display())
        }
        DataSource::Fetch(command) => format!("{}, fetched by `{command}`", path.display()),
        DataSource::OnMachine(source) => format!("{}, a link to {source}", path.display()),
    });
    let commands = processes.iter().map(|(machine, process)| {
        let env = process
            .env
            .iter()
            .map(|(name, value)| format!("{name}={} ", command_line([value])))
            .join("");
        format!("rank {} on {machine}: {env}{}", process.rank, command_line(&process.argv))
    });
    let fields =
        [("packages", packages.clone())].into_iter().chain(data.map(|data| ("data", data)));
    let fields = fields.chain(spec.setup.iter().map(|setup| ("setup", setup.command.clone())));
    let fields = fields.chain(spec.secrets.iter().map(|name| ("secret", name.clone())));
    let external = external.iter().flat_map(|(machine, ExternalJob { commands, .. })| {
        let lines = commands.all().map(|(name, argv)| (name, command_line(argv)));
        let files = commands
            .files
            .iter()
            .map(|(name, text)| ("file", format!("{name}:\n{}", text.trim_end())));
        [("through", machine.clone())].into_iter().chain(lines).chain(files)
    });
    text::fields(fields.chain(commands.map(|command| ("command", command))).chain(external))
}

fn document(survey: &Survey, previews: &[Preview]) -> Value {
    let job = |Preview { spec, packages, processes, external }: &Preview| {
        let processes = processes.iter().map(|(machine, PlannedProcess { slot, rank, argv, env, .. })| {
            json!({ "slot": slot, "rank": rank, "machine": machine, "argv": argv, "env": env })
        });
        let setup = spec.setup.as_ref().map(|setup| &setup.command);
        let processes: Value = processes.collect();
        let external = external.as_ref().map(|(machine, ExternalJob { commands, .. })| {
            let argvs: Value = commands.all().map(|(name, argv)| (name, json!(argv))).collect();
            json!({ "machine": machine, "commands": argvs, "files": commands.files })
        });
        json!({
            "name": spec.name,
            "packages": packages,
            "setup": setup,
            "processes": processes,
            "outside": external,
        })
    };
    let files = survey
        .files
        .iter()
        .map(|(path, size)| json!({ "path": path.to_string_lossy(), "bytes": size }));
    let excluded = survey
        .excluded
        .iter()
        .map(|left| json!({ "path": left.path.to_string_lossy(), "rule": left.rule }));
    json!({
        "files": files.collect::<Value>(),
        "excluded": excluded.collect::<Value>(),
        "jobs": previews.iter().map(job).collect::<Value>(),
    })
}
