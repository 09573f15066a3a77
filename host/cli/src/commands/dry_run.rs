//! `run --dry-run` shows the files that would be sent and the commands. No machine is contacted.

use std::{fs, path::Path};

use anyhow::Result;
use bytesize::ByteSize;
use itertools::Itertools;
use schedhost_core::{DataSource, ExternalJob, JobSpec, Plan, PlannedProcess};
use schedhost_daemon::admission::{example_external_job, example_machines, example_plan};
use schedhost_fleet::{Packages, command_line};
use schedhost_snapshot::Survey;
use schedhost_spec::draft::Draft;
use serde_json::{Value, json};

use crate::{
    args::Format,
    connection::Connection,
    output::{
        format, json,
        terminal::{print, sanitize, say, warn},
    },
    plugin_lookup::PluginLookup,
    project::Project,
    upload::last_capture,
};

struct Preview<'a> {
    spec: &'a JobSpec,
    packages: String,
    /// The planned processes, each with the name of its machine.
    processes: Vec<(String, PlannedProcess)>,
    /// The submit host and external job of a delegated job, which has no processes of ours.
    external: Option<(String, ExternalJob)>,
}

pub async fn show(lookup: &PluginLookup<'_>, drafts: &[Draft], format: Format) -> Result<()> {
    let project = lookup.project;
    let specs = drafts.iter().flat_map(|draft| &draft.specs);
    let survey = if specs.clone().any(JobSpec::has_files) {
        let last_capture = last_capture(&mut Connection::new(&project.address), project).await?;
        schedhost_snapshot::survey(&project.folder, &project.rules(), &last_capture)?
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

fn preview<'a>(
    spec: &'a JobSpec,
    project: &Project,
    lookup: &PluginLookup,
    survey: &Survey,
) -> Result<Preview<'a>> {
    let own_machines = project.example_machines();
    let machines = example_machines(spec, &own_machines);
    let machines = machines.into_iter().map(|machine| machine.name).collect_vec();
    let (plan, external) = match spec.delegation {
        Some(_) => (
            Plan::default(),
            Some((machines[0].clone(), example_external_job(spec, &lookup.plugins)?)),
        ),
        None => (example_plan(spec, &own_machines, &lookup.plugins)?, None),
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
    format::fields(fields.chain(commands.map(|command| ("command", command))).chain(external))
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
