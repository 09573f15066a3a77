//! Formats jobs and machines as tables and descriptions for people.

use std::{env, path::Path};

use comfy_table::{Table, presets::NOTHING};
use itertools::Itertools;
use schedhost_core::{
    EventKind, Job, Level, Link, Member, Rental, Role, Stage, dollars, format_duration, units,
};
use schedhost_fleet::{command_line, retired_path};
use schedhost_runtime::{StateFolder, now, protocol::MachineStatus};

use super::{rentals, terminal::sanitize};
use crate::reading::JobView;

const NOTES_SHOWN: usize = 20;

pub fn label(job: &Job) -> String {
    format!("job {} ({})", job.id, job.spec.name)
}

pub fn metrics<'a>(job: &Job, metrics: impl IntoIterator<Item = (&'a String, &'a f64)>) -> String {
    let number = |value: f64| match value.abs() {
        _ if value.fract() == 0.0 && value.abs() < 1e9 => format!("{value}"),
        1e-3..1e6 => format!("{value:.4}"),
        _ => format!("{value:.3e}"),
    };
    let metric = |(name, &value): (&String, &f64)| {
        let share = job.spec.format_of(name).as_percentage(value);
        format!("{name} {}", share.unwrap_or_else(|| number(value)))
    };
    metrics.into_iter().map(metric).join(", ")
}

/// Formats a path relative to the current folder, if it lies within that folder.
pub fn path(path: &Path) -> String {
    path.strip_prefix(env::current_dir().unwrap_or_default()).unwrap_or(path).display().to_string()
}

/// Describes in one line how a job ended.
pub fn ending(job: &Job) -> String {
    let time = run_time(job).map(|time| format!(" after {time}")).unwrap_or_default();
    let reason = job.ending.as_ref().and_then(|ending| ending.reason.as_ref());
    sanitize(&format!(
        "{} {}{time}{}",
        label(job),
        job.state(),
        reason.map(|r| format!(": {r}")).unwrap_or_default()
    ))
}

/// Lists what a job has produced, as pairs of a label and a value.
pub fn results(
    JobView { job, rentals: rented, .. }: &JobView,
    state: &StateFolder,
) -> Vec<(&'static str, String)> {
    let folder = state.job(job.id);
    let outputs = Some(folder.outputs(job.attempts.len()));
    let outputs = outputs
        .filter(|folder| folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()));
    let results = [
        ("metrics", (!job.metrics.is_empty()).then(|| metrics(job, &job.metrics))),
        ("model", folder.model(job).map(|model| path(&model))),
        ("checkpoint", folder.first_checkpoint(job).map(|checkpoint| path(&checkpoint))),
        ("cost", cost(job, rented)),
        ("outputs", outputs.map(|outputs| path(&outputs))),
    ];
    results.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

pub fn jobs_table(entries: &[JobView]) -> String {
    ranked_jobs_table(entries, None)
}

/// Formats the table of jobs. The ranking `metric`, if given, comes first in each job's note.
pub fn ranked_jobs_table(entries: &[JobView], metric: Option<&str>) -> String {
    let row = |JobView { job, waiting, rentals, .. }: &JobView| {
        let reason = job.ending.as_ref().map_or(waiting, |ending| &ending.reason).clone();
        let (rank, rest): (Vec<_>, Vec<_>) =
            job.metrics.iter().partition(|(name, _)| Some(name.as_str()) == metric);
        let status =
            reason.map_or_else(|| [rounds(job), Some(metrics(job, rest))], |why| [Some(why), None]);
        let parts = [metrics(job, rank)].into_iter().chain(status.into_iter().flatten());
        let note = parts.filter(|text| !text.is_empty()).join(", ");
        [
            job.id.to_string(),
            job.spec.name.clone(),
            job.shown_state().to_string(),
            run_time(job).unwrap_or_default(),
            job.latest_members().map(|member| &member.placement.machine).unique().join(","),
            cost(job, rentals).unwrap_or_default(),
            job.spec.tags.join(","),
            console::truncate_str(&note, 80, "…").into_owned(),
        ]
    };
    table(
        ["ID", "NAME", "STATE", "TIME", "MACHINES", "COST", "TAGS", "NOTE"],
        entries.iter().map(row),
    )
}

pub fn machines_table(machines: &[MachineStatus]) -> String {
    let row = |MachineStatus { view, spec, .. }: &MachineStatus| {
        let name = view.name.clone();
        let address = spec.destination().unwrap_or("this machine").to_owned();
        if let Link::Down { why, .. } = &view.link {
            return [
                name,
                address,
                "unreachable".into(),
                String::new(),
                String::new(),
                why.clone(),
            ];
        }
        let gpus = view.capacity.devices.iter().map(|device| {
            let state = match (view.foreign.get(&device.index), view.free_share(device.index)) {
                (Some(user), _) => format!("in use by {user}"),
                (None, 1000) => "free".into(),
                (None, 0) => "ours".into(),
                (None, share) => format!("{}% free", share / 10),
            };
            format!("{}: {}, {} MiB, {state}", device.index, device.model, device.memory_mib)
        });
        let cpus = format!("{} of {}", units(view.free_cpus()), units(view.capacity.cpus));
        let memory =
            format!("{} of {} GiB", view.free_memory_mib() / 1024, view.capacity.memory_mib / 1024);
        [
            name,
            address,
            "up".into(),
            cpus,
            memory,
            gpus.chain(view.capacity.gpu_fault.clone()).join("\n"),
        ]
    };
    table(
        ["NAME", "ADDRESS", "STATE", "FREE CPUS", "FREE MEMORY", "GPUS"],
        machines.iter().map(row),
    )
}

pub fn details(
    entry @ JobView { job, waiting, rentals, history }: &JobView,
    state: &StateFolder,
) -> String {
    let spec = &job.spec;
    let ending = job.ending.as_ref();
    let listed = |items: String| (!items.is_empty()).then_some(items);
    let facts = [
        ("state", Some(job.shown_state().to_string())),
        ("reason", ending.map_or(waiting, |ending| &ending.reason).clone()),
        ("exit code", ending.and_then(|ending| ending.exit_code).map(|code| code.to_string())),
        ("command", listed(by_role(job, |role| command_line(&role.command)))),
        ("commit", spec.revision.as_ref().map(ToString::to_string)),
        ("needs", listed(by_role(job, needs))),
        ("runs as", external(job)),
        ("tags", listed(spec.tags.join(", "))),
        ("priority", (spec.priority != 0).then(|| spec.priority.to_string())),
        ("after", listed(job.after.iter().join(", "))),
        ("submitted", Some(format!("{} ago", format_duration(now().since(job.submitted))))),
        ("ran for", run_time(job)),
        ("attempts", (job.attempts.len() > 1).then(|| job.attempts.len().to_string())),
        ("progress", rounds(job)),
        ("rentals", (!rentals.is_empty()).then(|| rentals::rentals_table(rentals))),
        ("members", listed(job.latest_members().map(|latest| member(job, latest)).join("\n"))),
    ];
    let notes = history.events.iter().filter_map(|event| match &event.what {
        EventKind::Note(level, text) => {
            let warning = if *level == Level::Warning { "warning: " } else { "" };
            Some(format!("+{} {warning}{text}", format_duration(event.at.since(job.submitted))))
        }
        EventKind::Span(_) => None,
    });
    let facts = facts.into_iter().filter_map(|(name, value)| Some((name, value?)));
    let notes = listed(notes.tail(NOTES_SHOWN).join("\n")).map(|notes| ("history", notes));
    format!("{}\n{}", label(job), fields(facts.chain(results(entry, state)).chain(notes)))
}

/// Formats names and values in two indented columns.
pub fn fields(fields: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let line = |(name, value): (_, String)| {
        format!("  {name:<10} {}", sanitize(&value).replace('\n', "\n             "))
    };
    fields.into_iter().map(line).join("\n")
}

/// Formats one line for each role, with the role's name if there are several.
fn by_role(job: &Job, line: impl Fn(&Role) -> String) -> String {
    match job.spec.given_roles() {
        [only] => line(only),
        roles => roles.iter().map(|role| format!("{}: {}", role.name, line(role))).join("\n"),
    }
}

fn needs(Role { slots, optional_slots, needs, .. }: &Role) -> String {
    match optional_slots {
        0 => format!("{slots} x ({needs})"),
        _ => format!("{} to {slots} x ({needs})", slots - optional_slots),
    }
}

fn member(job: &Job, member: &Member) -> String {
    let devices = member.placement.devices.iter().map(|device| format!(", GPU {device}")).join("");
    let exits = member
        .processes
        .iter()
        .filter_map(|process| Some((process.plan.rank, process.exit.as_ref()?)));
    let state = match (member.stage, exits.find_or_last(|(_, exit)| !exit.is_success())) {
        _ if member.lost => "lost".into(),
        (Stage::Released, Some((rank, exit))) if member.processes.len() > 1 => {
            format!("rank {rank} {exit}")
        }
        (Stage::Released, Some((_, exit))) => exit.to_string(),
        (Stage::Released, None) => "released".into(),
        (Stage::Preparing, _) => "setting up".into(),
        (Stage::Prepared | Stage::Planning, _) => "ready to start".into(),
        (Stage::Running, _) if job.external_job(member).is_some() => "handed over".into(),
        (Stage::Running, _) => "running".into(),
        (Stage::Stopping, _) => "stopping".into(),
    };
    let folder = folder(job, member).map(|folder| format!("\n  in {folder}")).unwrap_or_default();
    format!("{}{devices}: {state}{folder}", job.describe(member))
}

/// Returns where a member's copy of the project is now, on its machine.
pub fn folder(job: &Job, member: &Member) -> Option<String> {
    let is_in_place =
        member.stage != Stage::Released || job.attempts[member.attempt - 1].left_results;
    let folder = &member.workspace_info.as_ref()?.folder;
    Some(if is_in_place { folder.clone() } else { retired_path(folder, member.id, job.submitted) })
}

fn cost(job: &Job, rented: &[Rental]) -> Option<String> {
    (!rented.is_empty()).then(|| dollars(rentals::cost(job.id, rented)))
}

fn rounds(job: &Job) -> Option<String> {
    job.spec.local_sgd.map(|sgd| format!("round {} of {}", job.training.committed, sgd.rounds))
}

/// Formats how long the latest attempt has run.
fn run_time(job: &Job) -> Option<String> {
    let attempt = job.attempts.last()?;
    Some(format_duration(attempt.closed.unwrap_or_else(now).since(job.start_of(attempt)?)))
}

/// Describes the external job, such as `slurm job 42, named train-0123456789ab`.
fn external(job: &Job) -> Option<String> {
    let delegation = job.spec.delegation.as_ref()?;
    let external = job.attempts.last()?.external.as_ref()?;
    let name = external.id.as_ref().map(|_| format!(", named {}", external.name));
    Some(format!("{} {external}{}", delegation.engine, name.unwrap_or_default()))
}

pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table
        .load_preset(NOTHING)
        .set_header(header)
        .add_rows(rows.map(|row| row.map(|cell| sanitize(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}
