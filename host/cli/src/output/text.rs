//! Formats jobs and machines as tables and descriptions for people.

use itertools::Itertools;
use schedhost_api::views::{EventView, GpuView, JobView, MachineView, MemberView, RoleView};
use schedhost_core::{Level, Link, Stage, State, WHOLE, dollars, format_duration};
use schedhost_fleet::command_line;
use schedhost_runtime::now;

use super::{
    format::{fields, path, table_without},
    rentals,
    terminal::sanitize,
};

const NOTES_SHOWN: usize = 20;

pub fn label(job: &JobView) -> String {
    format!("job {} ({})", job.id, job.name)
}

pub fn metrics<'a>(
    job: &JobView,
    metrics: impl IntoIterator<Item = (&'a String, &'a f64)>,
) -> String {
    let number = |value: f64| match value.abs() {
        _ if value.fract() == 0.0 && value.abs() < 1e9 => format!("{value}"),
        1e-3..1e6 => format!("{value:.4}"),
        _ => format!("{value:.3e}"),
    };
    let metric = |(name, &value): (&String, &f64)| {
        let share = job.format_of(name).as_percentage(value);
        format!("{name} {}", share.unwrap_or_else(|| number(value)))
    };
    metrics.into_iter().map(metric).join(", ")
}

/// Describes in one line how a job ended.
pub fn ending(job: &JobView) -> String {
    let time = run_time(job).map(|time| format!(" after {time}")).unwrap_or_default();
    let reason = job.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    sanitize(&format!("{} {}{time}{reason}", label(job), job.state))
}

/// Lists what a job has produced, as pairs of a label and a value.
pub fn results(job: &JobView) -> Vec<(&'static str, String)> {
    let files = &job.files;
    let results = [
        ("metrics", (!job.metrics.is_empty()).then(|| metrics(job, &job.metrics))),
        ("model", files.model.as_deref().map(path)),
        ("checkpoint", files.checkpoint.as_deref().map(path)),
        ("cost", cost(job)),
        ("outputs", files.has_outputs.then(|| path(&files.outputs))),
    ];
    results.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

pub fn jobs_table(jobs: &[JobView]) -> String {
    ranked_jobs_table(jobs, None)
}

/// Formats the table of jobs. The ranking `metric`, if given, comes first in each job's note.
pub fn ranked_jobs_table(jobs: &[JobView], metric: Option<&str>) -> String {
    let row = |job: &JobView| {
        let (ranked, others): (Vec<_>, Vec<_>) =
            job.metrics.iter().partition(|(name, _)| Some(name.as_str()) == metric);
        let mut parts = vec![metrics(job, ranked)];
        match &job.reason {
            Some(reason) => parts.push(reason.clone()),
            None => parts.extend([rounds(job).unwrap_or_default(), metrics(job, others)]),
        }
        let note = parts.iter().filter(|text| !text.is_empty()).join(", ");
        [
            job.id.to_string(),
            job.name.clone(),
            job.state.to_string(),
            run_time(job).unwrap_or_default(),
            job.latest_members().map(|member| &member.machine).unique().join(","),
            cost(job).unwrap_or_default(),
            job.tags.join(","),
            job.usage().map(|usage| usage.to_string()).unwrap_or_default(),
            console::truncate_str(&note, 80, "…").into_owned(),
        ]
    };
    let header = ["ID", "NAME", "STATE", "TIME", "MACHINES", "COST", "TAGS", "USAGE", "NOTE"];
    let hidden = jobs.iter().all(|job| job.state != State::Running).then_some("USAGE");
    table_without(hidden, header, jobs.iter().map(row))
}

pub fn machines_table(machines: &[MachineView]) -> String {
    let row = |machine: &MachineView| {
        let name = machine.name.clone();
        let address = machine.ssh.clone().unwrap_or("this machine".into());
        if let Link::Down { why, .. } = &machine.link {
            return [
                name,
                address,
                "unreachable".into(),
                String::new(),
                String::new(),
                String::new(),
                why.clone(),
            ];
        }
        let cpus = format!("{} of {}", machine.free_cpus, machine.cpus);
        let memory =
            format!("{} of {} GiB", machine.free_memory_mib / 1024, machine.memory_mib / 1024);
        let gpus = machine.gpus.iter().map(gpu).chain(machine.gpu_fault.clone()).join("\n");
        let usage = machine.usage.map(|usage| usage.to_string()).unwrap_or_default();
        [name, address, "up".into(), cpus, memory, usage, gpus]
    };
    let header = ["NAME", "ADDRESS", "STATE", "FREE CPUS", "FREE MEMORY", "USAGE", "GPUS"];
    let hidden = machines.iter().all(|machine| machine.usage.is_none()).then_some("USAGE");
    table_without(hidden, header, machines.iter().map(row))
}

fn gpu(gpu: &GpuView) -> String {
    let state = match (&gpu.used_by, gpu.free_share) {
        (Some(user), _) => format!("in use by {user}"),
        (None, WHOLE) => "free".into(),
        (None, 0) => "ours".into(),
        (None, share) => format!("{}% free", share * 100 / WHOLE),
    };
    let usage = gpu.usage.map(|usage| format!(" ({usage})")).unwrap_or_default();
    format!("{}: {}, {} MiB, {state}{usage}", gpu.index, gpu.model, gpu.memory_mib)
}

pub fn details(job: &JobView) -> String {
    let unless_empty = |text: String| (!text.is_empty()).then_some(text);
    let members = job.latest_members().map(|latest| member(job, latest)).join("\n");
    let facts = [
        ("state", Some(job.state.to_string())),
        ("reason", job.reason.clone()),
        ("exit code", job.exit_code().map(|code| code.to_string())),
        ("command", unless_empty(by_role(job, |role| command_line(&role.command)))),
        ("commit", job.revision.as_ref().map(ToString::to_string)),
        ("needs", unless_empty(by_role(job, needs))),
        ("runs as", external(job)),
        ("tags", unless_empty(job.tags.join(", "))),
        ("priority", (job.priority != 0).then(|| job.priority.to_string())),
        ("after", unless_empty(job.after.iter().join(", "))),
        ("submitted", Some(format!("{} ago", format_duration(now().since(job.submitted))))),
        ("ran for", run_time(job)),
        ("attempts", (job.attempts.len() > 1).then(|| job.attempts.len().to_string())),
        ("progress", rounds(job)),
        ("rentals", (!job.rentals.is_empty()).then(|| rentals::rentals_table(&job.rentals))),
        ("members", unless_empty(members)),
    ];
    let facts = facts.into_iter().filter_map(|(name, value)| Some((name, value?)));
    let notes = job.notes.iter().filter_map(|event| note(job, event)).tail(NOTES_SHOWN).join("\n");
    let history = unless_empty(notes).map(|notes| ("history", notes));
    format!("{}\n{}", label(job), fields(facts.chain(results(job)).chain(history)))
}

fn note(job: &JobView, event: &EventView) -> Option<String> {
    let (level, text) = event.as_note()?;
    let warning = if level == Level::Warning { "warning: " } else { "" };
    Some(format!("+{} {warning}{text}", format_duration(event.at.since(job.submitted))))
}

/// Formats one line for each role, with the role's name if there are several.
fn by_role(job: &JobView, line: impl Fn(&RoleView) -> String) -> String {
    match job.roles.as_slice() {
        [only] => line(only),
        roles => roles.iter().map(|role| format!("{}: {}", role.name, line(role))).join("\n"),
    }
}

fn needs(RoleView { min_nodes, max_nodes, needs, .. }: &RoleView) -> String {
    if *max_nodes == 1 {
        needs.to_string()
    } else if min_nodes == max_nodes {
        format!("{max_nodes} x ({needs})")
    } else {
        format!("{min_nodes} to {max_nodes} x ({needs})")
    }
}

fn member(job: &JobView, member: &MemberView) -> String {
    let devices = member.devices.iter().map(|device| format!(", GPU {device}")).join("");
    let exits =
        member.processes.iter().filter_map(|process| Some((process.rank, process.exit.as_ref()?)));
    let is_handed_over = job.external.as_ref().is_some_and(|external| external.name.is_some());
    let state = match (member.stage, exits.find_or_last(|(_, exit)| !exit.is_success())) {
        _ if member.lost => "lost".into(),
        (Stage::Released, Some((rank, exit))) if member.processes.len() > 1 => {
            format!("rank {rank} {exit}")
        }
        (Stage::Released, Some((_, exit))) => exit.to_string(),
        (Stage::Released, None) => "released".into(),
        (Stage::Preparing, _) => "setting up".into(),
        (Stage::Prepared | Stage::Planning, _) => "ready to start".into(),
        (Stage::Running, _) if is_handed_over => "handed over".into(),
        (Stage::Running, _) => "running".into(),
        (Stage::Stopping, _) => "stopping".into(),
    };
    let folder = member.folder.as_ref().map(|folder| format!("\n  in {folder}"));
    let details = folder.unwrap_or_default() + &usage_lines(member);
    format!("{} on {}{devices}: {state}{details}", member.name, member.machine)
}

fn usage_lines(member: &MemberView) -> String {
    let lines = [("now", member.usage), ("mean", member.mean_usage), ("peak", member.peak_usage)];
    lines.into_iter().filter_map(|(name, usage)| Some(format!("\n  {name:<4} {}", usage?))).join("")
}

fn cost(job: &JobView) -> Option<String> {
    (!job.rentals.is_empty()).then(|| dollars(job.cost))
}

fn rounds(job: &JobView) -> Option<String> {
    let training = job.training?;
    Some(format!("round {} of {}", training.committed_rounds, training.total_rounds))
}

fn run_time(job: &JobView) -> Option<String> {
    job.run_time(now()).map(format_duration)
}

/// Describes the external job, such as `slurm job 42, named train-0123456789ab`.
fn external(job: &JobView) -> Option<String> {
    let external = job.external.as_ref()?;
    let scheduler = &external.scheduler;
    let name = external.name.as_ref()?;
    Some(match &external.id {
        Some(id) => format!("{scheduler} job {id}, named {name}"),
        None => format!("{scheduler} job {name}"),
    })
}
