//! Writes the HTML report and prints the trace of a set of jobs.

use std::{collections::BTreeMap, env, path::Path};

use anyhow::Result;
use schedhost_core::{Job, State};
use schedhost_fleet::{Mask, Secrets};
use schedhost_report::History;
use schedhost_runtime::{StateFolder, curves, now};

use super::terminal::{self, say};
use crate::{
    output_file::{OutputFile, OutputKind},
    reading::JobView,
};

/// Returns the end of the log that most likely explains a failure: that of the first process to
/// fail, or of the last set-up command. Returns `None` if any of the job's secrets is unset here,
/// since a scheduler that lacked them could not mask its logs.
pub fn error_output(job: &Job, state: &StateFolder) -> Option<String> {
    let secrets =
        job.spec.secrets.iter().filter_map(|name| Some((name.clone(), env::var(name).ok()?)));
    let secrets: Secrets = secrets.collect();
    if job.state() != State::Failed || secrets.len() < job.spec.secrets.len() {
        return None;
    }
    let folder = state.job(job.id);
    let code = job.ending.as_ref()?.exit_code?;
    let exits = job.latest_members().flat_map(|member| {
        let exits = member.processes.iter().enumerate();
        exits.filter_map(|(index, process)| Some((process.exit.as_ref()?, member.id, index)))
    });
    let logs =
        match exits.filter(|(exit, ..)| exit.code == Some(code)).min_by_key(|(exit, ..)| exit.at) {
            Some((_, member, index)) => folder.logs(member, index),
            None => job.latest_members().find_map(|member| folder.setup_logs(member.id).pop())?,
        };
    Some(Mask::of(&secrets).text(&logs.tail())).filter(|tail| !tail.is_empty())
}

pub fn write_html(entries: &[JobView], state: &StateFolder, file: &OutputFile) -> Result<()> {
    let mut histories: Vec<_> = entries.iter().map(history).collect();
    let from_logs: BTreeMap<_, _> = (schedhost_report::detailed_jobs(&histories).into_iter())
        .map(|&History { job, .. }| {
            (job.id, (error_output(job, state), curves(job, &state.job(job.id))))
        })
        .collect();
    for history in &mut histories {
        if let Some((error, logged)) = from_logs.get(&history.job.id) {
            history.error_output = error.as_deref();
            history.logged = Some(logged);
        }
    }
    save(&schedhost_report::html(&histories, now()), file)
}

pub fn save(html: &str, file: &OutputFile) -> Result<()> {
    file.write(html.as_bytes())?;
    say(format_args!("Report: {}", file.path().display()));
    Ok(())
}

/// Checks that a report may be written at `path`.
pub fn file(path: &Path, force: bool) -> Result<OutputFile> {
    OutputFile::new(path, OutputKind::Report, &[], force)
}

pub fn print_trace(entries: &[JobView]) {
    let histories: Vec<_> = entries.iter().map(history).collect();
    say(format_args!("\n{}", schedhost_report::gantt(&histories, now(), terminal::width())));
    say(schedhost_report::summary(&histories, now()));
}

fn history(JobView { job, history, rentals, .. }: &JobView) -> History<'_> {
    History {
        job,
        events: &history.events,
        rounds: &history.rounds,
        rentals,
        error_output: None,
        logged: None,
    }
}
