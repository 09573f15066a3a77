//! Tells the user when a job has failed because a file was left out of its snapshot.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use schedhost_core::{Job, State};
use schedhost_snapshot::{BlobStore, Excluded};
use schedhost_store::Store;

use crate::{
    StateFolder, endings,
    reports::{Report, ReportSender},
    tasks::{Panic, TaskGroup},
};

const MAX_HINTS: usize = 3;
/// Only the end of a log says why its process failed.
const LINES_READ: usize = 30;
/// A line must contain one of these phrases, in upper or lower case, for a path in it to count as
/// the cause. Otherwise the line may only be saying where the job writes.
const ERROR_PHRASES: [&str; 14] = [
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

pub(super) struct HintFinder {
    store: Store,
    state: StateFolder,
    blob_store: BlobStore,
    tasks: TaskGroup,
    reports: ReportSender,
}

impl HintFinder {
    pub fn new(
        store: Store,
        state: StateFolder,
        blob_store: BlobStore,
        tasks: TaskGroup,
        reports: ReportSender,
    ) -> Self {
        Self { store, state, blob_store, tasks, reports }
    }

    /// Returns those of `jobs` that have failed since they were last stored.
    pub fn new_failures(&self, jobs: &[Job]) -> Vec<Job> {
        let was_unended = |job: &Job| {
            let stored = self.store.job(job.id).ok().flatten();
            stored.is_some_and(|stored| stored.ending.is_none())
        };
        jobs.iter()
            .filter(|job| job.state() == State::Failed && was_unended(job))
            .cloned()
            .collect()
    }

    /// Searches the jobs' logs in the background, and reports the hints as warnings.
    pub fn start_search(&self, jobs: Vec<Job>) {
        if jobs.is_empty() {
            return;
        }
        let ids = jobs.iter().map(|job| job.id).collect();
        let state = self.state.clone();
        let blob_store = self.blob_store.clone();
        let reports = self.reports.clone();
        let search = move || {
            for job in jobs {
                for hint in hints(&state, &blob_store, &job) {
                    reports.warn(job.id, hint);
                }
            }
        };
        let reports = self.reports.clone();
        self.tasks.spawn_blocking(search, move |outcome| {
            Panic::log_if_any(outcome);
            reports.send(Report::HintsSent(ids));
        });
    }
}

fn hints(state: &StateFolder, blob_store: &BlobStore, job: &Job) -> Vec<String> {
    let mut excluded = blob_store.excluded(&job.spec.snapshot);
    // The job's own data sets are left out of the snapshot, but the job does have them.
    excluded.retain(|exclusion| !job.spec.data.keys().any(|link| exclusion.path.starts_with(link)));
    if excluded.is_empty() {
        return Vec::new();
    }
    let texts = failure_texts(state, job);
    let mentioned = texts.iter().flat_map(|text| mentioned_paths(text)).unique();
    let missing = mentioned.filter_map(|path| find_excluded(&path, &excluded, &job.spec.project));
    let hint = |(path, exclusion): (PathBuf, &Excluded)| {
        let is_folder = job.spec.project.join(&exclusion.path).is_dir();
        let or_data = if is_folder && !exclusion.is_data_or_state() {
            ", or declare it as a data set with `data`"
        } else {
            ""
        };
        format!(
            "its error mentions {}, which is in the project but was left out of the snapshot \
             ({}); to send it, {}{or_data}, and run the job again",
            path.display(),
            exclusion.rule,
            exclusion.remedy()
        )
    };
    missing.unique_by(|(_, exclusion)| &exclusion.path).take(MAX_HINTS).map(hint).collect()
}

/// Returns the job's own reason, and the end of the log of the first process or setup step to fail.
fn failure_texts(state: &StateFolder, job: &Job) -> Vec<String> {
    let folder = state.job(job.id);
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
    let reason = endings::reason(job);
    logs.map(|logs| logs.tail()).into_iter().chain(reason).collect()
}

/// Returns the possible paths in the error lines at the end of `text`, with the latest first.
fn mentioned_paths(text: &str) -> Vec<PathBuf> {
    let lines = text.lines().rev().filter(|line| !line.trim().is_empty()).take(LINES_READ);
    let mut paths = Vec::new();
    for (age, line) in lines.enumerate() {
        let lower_case = line.to_lowercase();
        if age > 0 && !ERROR_PHRASES.iter().any(|words| lower_case.contains(words)) {
            continue;
        }
        let quoted = line.split(['\'', '"', '`', '‘', '’']).skip(1).step_by(2).collect_vec();
        let module = match quoted[..] {
            [module, ..] if line.contains("No module named") => Some(module.to_owned()),
            [name, package, ..] if line.contains("cannot import name") => {
                Some(format!("{package}.{name}"))
            }
            _ => None,
        };
        if let Some(module) = module {
            let module = module.replace('.', "/");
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

/// Finds the project file that a job meant by `mentioned`, if that file was left out.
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
    let is_within = |exclusion: &&Excluded| relative.starts_with(&exclusion.path);
    if let Some(exclusion) = excluded.iter().find(is_within) {
        return project.join(&relative).exists().then_some((relative, exclusion));
    }
    if mentioned.is_absolute() || project.join(&relative).exists() {
        return None;
    }
    excluded.iter().find_map(|exclusion| {
        let mut starts = relative.ancestors().filter(|start| !start.as_os_str().is_empty());
        let start = starts.find(|start| exclusion.path.ends_with(start))?;
        let mut path = exclusion.path.clone();
        path.extend(relative.strip_prefix(start).ok()?);
        project.join(&path).exists().then_some((path, exclusion))
    })
}
