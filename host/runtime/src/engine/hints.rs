//! Tells the user when a job has failed for a file that was left out of its snapshot.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use schedhost_core::{Event, EventKind, Job, JobId, Level, State};
use schedhost_snapshot::Excluded;

use super::Services;
use crate::now;

const MAX_HINTS: usize = 3;
/// Only the end of a log says why its process failed.
const LINES_READ: usize = 30;
/// A line must have one of these, in any case, for a path in it to count as the cause. Otherwise
/// it may only be saying where the job writes.
const COMPLAINTS: [&str; 14] = [
    "assert",
    "can't",
    "cannot",
    "could not",
    "couldn't",
    "error",
    "exception",
    "failed",
    "missing",
    "no rule",
    "no such",
    "not exist",
    "not found",
    "unable",
];

/// Returns notes for those of `jobs` that have failed since they were last stored.
pub(super) fn for_new_failures(services: &Services, jobs: &[Job]) -> Vec<(JobId, Event)> {
    let was_unended = |job: &Job| {
        services.store.job(job.id).is_ok_and(|stored| stored.is_some_and(|it| it.ending.is_none()))
    };
    let mut notes = Vec::new();
    for job in jobs.iter().filter(|job| job.state() == State::Failed && was_unended(job)) {
        for hint in hints(services, job) {
            notes.push((job.id, Event { at: now(), what: EventKind::Note(Level::Warning, hint) }));
        }
    }
    notes
}

fn hints(services: &Services, job: &Job) -> Vec<String> {
    let mut excluded = services.blob_store.excluded(&job.spec.snapshot);
    // The job does have its own data sets.
    excluded.retain(|left| !job.spec.data.keys().any(|link| left.path.starts_with(link)));
    if excluded.is_empty() {
        return Vec::new();
    }
    let texts = failure_texts(services, job);
    let mentioned = texts.iter().flat_map(|text| mentioned_paths(text)).unique();
    let missing = mentioned.filter_map(|path| find_excluded(&path, &excluded, &job.spec.project));
    let hint = |(path, left): (PathBuf, &Excluded)| {
        let is_folder = job.spec.project.join(&left.path).is_dir();
        let or_data = if is_folder && !left.is_data_or_state() {
            ", or declare it as a data set with `data`"
        } else {
            ""
        };
        format!(
            "its error mentions {}, which is in the project but was left out of the snapshot \
             ({}); to send it, {}{or_data}, and run the job again",
            path.display(),
            left.rule,
            left.remedy()
        )
    };
    missing.unique_by(|(_, left)| &left.path).take(MAX_HINTS).map(hint).collect()
}

/// Returns the job's own reason, and the end of the log of the first process or setup step to fail.
fn failure_texts(services: &Services, job: &Job) -> Vec<String> {
    let folder = services.state.job(job.id);
    let mut failures = Vec::new();
    for member in job.latest_members() {
        for (index, process) in member.processes.iter().enumerate() {
            if let Some(exit) = process.exit.as_ref().filter(|exit| !exit.is_success()) {
                failures.push((exit.at, member.id, index));
            }
        }
    }
    let logs = match failures.into_iter().min() {
        Some((_, member, index)) => Some(folder.logs(member, index)),
        None => (job.latest_members().filter(|member| member.workspace_info.is_none()))
            .find_map(|member| folder.setup_logs(member.id).pop()),
    };
    let reason = job.ending.as_ref().and_then(|ending| ending.reason.clone());
    logs.map(|logs| logs.tail()).into_iter().chain(reason).collect()
}

/// Returns what may be paths in the complaints at the end of `text`, with the latest first.
fn mentioned_paths(text: &str) -> Vec<PathBuf> {
    let lines = text.lines().rev().filter(|line| !line.trim().is_empty()).take(LINES_READ);
    let mut paths = Vec::new();
    for (age, line) in lines.enumerate() {
        let lower_case = line.to_lowercase();
        if age > 0 && !COMPLAINTS.iter().any(|words| lower_case.contains(words)) {
            continue;
        }
        let quoted = line.split(['\'', '"', '`', '‘', '’']).skip(1).step_by(2).collect_vec();
        let modules = match quoted[..] {
            [module, ..] if line.contains("No module named") => Some(module.to_owned()),
            [name, package, ..] if line.contains("cannot import name") => {
                Some(format!("{package}.{name}"))
            }
            _ => None,
        };
        for module in modules.into_iter().map(|module| module.replace('.', "/")) {
            paths.push(format!("{module}.py").into());
            paths.push(module.into());
        }
        paths.extend(quoted.into_iter().map(PathBuf::from));
        // A plain word is a path only where a program such as `cat` puts one, before a colon.
        let words = line.split(|c: char| c.is_whitespace() || "'\"`()[]<>,;=".contains(c));
        let words = words.filter(|word| word.trim_end_matches('.').contains(['/', '.', ':']));
        paths.extend(words.map(|word| PathBuf::from(word.trim_end_matches([':', '.']))));
    }
    paths
}

/// Finds the project file that a job meant by `mentioned`, if that was left out.
fn find_excluded<'a>(
    mentioned: &Path,
    excluded: &'a [Excluded],
    project: &Path,
) -> Option<(PathBuf, &'a Excluded)> {
    // The job ran in a folder named `project` on its machine, or in one beneath that.
    let mut parts = mentioned.iter().filter(|part| *part != "." && *part != "..").collect_vec();
    if mentioned.is_absolute() {
        parts.drain(..=parts.iter().rposition(|part| *part == "project")?);
    }
    let relative = PathBuf::from_iter(parts);
    let is_within = |left: &&Excluded| relative.starts_with(&left.path);
    if let Some(left) = excluded.iter().find(is_within) {
        return project.join(&relative).exists().then_some((relative, left));
    }
    if mentioned.is_absolute() || project.join(&relative).exists() {
        return None;
    }
    excluded.iter().find_map(|left| {
        let mut starts = relative.ancestors().filter(|start| !start.as_os_str().is_empty());
        let start = starts.find(|start| left.path.ends_with(start))?;
        let mut path = left.path.clone();
        path.extend(relative.strip_prefix(start).ok()?);
        project.join(&path).exists().then_some((path, left))
    })
}
