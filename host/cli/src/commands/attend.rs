//! Staying with jobs until they end, and saying how they did: the second half of `run`, `resume`
//! and `wait`.

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use itertools::Itertools;
use schedhost_core::{Signal, State, Timestamp};
use schedhost_fleet::command_line;
use schedhost_runtime::{DaemonMode, StateFolder, now, protocol::JobStatus};

use super::down::see_off_jobs;
use crate::{
    args::View,
    follow::{Followed, Follower},
    output::{
        json,
        logs::{Choice, LogPrinter},
        progress::Progress,
        report,
        terminal::{inert, print, say},
        text,
    },
    project::Project,
    reading::Entry,
    session::{Hosting, Session},
    signals::{self, Signals},
};

/// As a shell reports SIGPIPE.
const BROKEN_PIPE: u8 = 141;
/// How long `--detach` stays to see whether the fleet can hold its jobs.
const VETTING: Duration = Duration::from_secs(10);

pub struct Attendance<'a> {
    view: &'a View,
    signals: Signals,
    since: Timestamp,
}

impl<'a> Attendance<'a> {
    pub async fn session(project: &Project, view: &View) -> Result<Session> {
        // A path that cannot take the report is refused before the run, not after it.
        view.report.as_deref().map(|path| report::file(path, view.force)).transpose()?;
        let hosting =
            if view.detach { Hosting::Spawned } else { Hosting::Here(DaemonMode::Command) };
        Session::open(&project.state, hosting, project.memory()).await
    }

    /// Call it before the jobs are queued, so that no Ctrl-C can come in between.
    pub fn begin(view: &'a View) -> Result<Self> {
        Ok(Self { view, signals: Signals::catch()?, since: now() })
    }

    /// For jobs that this command started: it prints their output, and Ctrl-C cancels them.
    pub async fn own(self, session: Session, jobs: Vec<JobStatus>) -> Result<ExitCode> {
        if self.view.detach {
            return self.detach(session, jobs).await;
        }
        // The attempt that is under way, or else the next.
        let first = |status: &JobStatus| {
            status
                .job
                .attempts
                .iter()
                .filter(|a| a.closed.is_some_and(|at| at < self.since))
                .count()
                + 1
        };
        let choice = Choice {
            first_attempts: jobs.iter().map(|status| (status.job.id, first(status))).collect(),
            names_jobs: jobs.len() > 1,
            stderr_only: self.view.format.json,
            ..Choice::default()
        };
        let logs = (!self.view.quiet).then(|| LogPrinter::new(&session.state, choice));
        self.attend(session, jobs, logs, true).await
    }

    /// For jobs that are somebody else's business.
    pub async fn observe(self, session: Session, jobs: Vec<JobStatus>) -> Result<ExitCode> {
        self.attend(session, jobs, None, false).await
    }

    async fn attend(
        self,
        mut session: Session,
        jobs: Vec<JobStatus>,
        logs: Option<LogPrinter>,
        owns_jobs: bool,
    ) -> Result<ExitCode> {
        let Self { view, signals, since } = self;
        let (state, printed_logs) = (session.state.clone(), logs.is_some());
        let mut progress = Progress::new(logs, view.trace);
        let followed =
            Follower { signals, owns_jobs, since }.follow(&mut session, jobs, &mut progress).await;
        drop(progress);
        let followed = async { with_final_costs(&mut session, followed?).await }.await;
        let closed = session.close().await;
        let Followed { entries, signal } = followed?;

        // One explanation is enough for a sweep in which all fail alike.
        let failed =
            entries.iter().find(|entry| entry.job.state() == State::Failed).map(|entry| &entry.job);
        if let Some(job) = failed
            .filter(|job| !printed_logs || job.latest_members().all(|m| m.processes.is_empty()))
            && let Some(output) = report::error_output(job, &state)
        {
            say(format_args!(
                "The output of {} ends:\n{}",
                text::label(job),
                inert(output.trim_end())
            ));
        }
        let unended = entries.iter().find(|entry| entry.job.ending.is_none());
        if let Some(Entry { job, .. }) = unended {
            let elsewhere = Some(text::path(&job.spec.project)).filter(|path| !path.is_empty());
            let option =
                elsewhere.map(|path| format!(" -C {}", command_line([path]))).unwrap_or_default();
            say(format_args!(
                "The jobs go on; `schedhost{option} wait` follows them, and `kill` cancels them."
            ));
        }
        if view.trace {
            report::say_trace(&entries);
        }
        let reported = view
            .report
            .as_deref()
            .map(|path| report::write_html(&entries, &state, &report::file(path, view.force)?));
        print_results(&entries, &state, view).ok();
        closed.and(reported.transpose())?;
        Ok(if unended.is_some() && signal.is_none() {
            BROKEN_PIPE.into()
        } else {
            exit_status(&entries, signal)
        })
    }

    async fn detach(self, mut session: Session, mut jobs: Vec<JobStatus>) -> Result<ExitCode> {
        let is_doubtful = |JobStatus { job, .. }: &JobStatus| {
            !job.is_admitted && job.ending.is_none() && job.spec.max_wait.is_none()
        };
        while jobs.iter().any(is_doubtful) && now() < self.since + VETTING {
            tokio::time::sleep(Duration::from_millis(20)).await;
            jobs = session.statuses(jobs.iter().map(|status| status.job.id)).await?;
        }
        let entries: Vec<_> = jobs.into_iter().map(Entry::from).collect();
        let state = session.state.clone();
        session.close().await?;
        if self.view.format.json {
            json::print(&json::jobs(&entries, &state, false))?;
        }
        for Entry { job, .. } in &entries {
            say(job.ending.as_ref().map_or_else(
                || format!("{} is {}", text::label(job), job.shown_state()),
                |_| text::ending(job),
            ));
            if !self.view.format.json {
                print(job.id)?;
            }
        }
        Ok(exit_status(&entries, None))
    }
}

/// Sees off the machines that were rented for jobs which have ended.
pub async fn with_final_costs(session: &mut Session, mut followed: Followed) -> Result<Followed> {
    let renters = followed.entries.iter_mut().filter(|entry| !entry.job.rentals.is_empty());
    let mut renters = renters.filter(|entry| entry.job.ending.is_some()).collect_vec();
    let ids = renters.iter().map(|entry| entry.job.id).collect_vec();
    if !ids.is_empty() {
        see_off_jobs(session, &ids).await?;
        for (entry, status) in renters.iter_mut().zip(session.statuses(ids).await?) {
            entry.rentals = status.rentals;
        }
    }
    Ok(followed)
}

fn print_results(entries: &[Entry], state: &StateFolder, view: &View) -> std::io::Result<()> {
    if view.format.json {
        return json::print(&json::jobs(entries, state, false));
    }
    for entry @ Entry { job, .. } in entries {
        let mut results = text::results(entry, state);
        // A job that names no results has stdout to itself, so that its output can be piped.
        if job.spec.outputs.is_empty()
            && let Some((_, folder)) = results.pop_if(|(name, _)| *name == "outputs")
        {
            say(format_args!("The files that {} wrote are in {folder}.", text::label(job)));
        }
        if !results.is_empty() {
            print(format_args!("{}\n{}", text::label(job), text::fields(results)))?;
        }
    }
    Ok(())
}

/// 0, or the first failed job's own code; 2 if it could never have run, and 1 if it has no code.
pub fn exit_status(entries: &[Entry], signal: Option<Signal>) -> ExitCode {
    let endings = || entries.iter().filter_map(|entry| entry.job.ending.as_ref());
    let first = |state| endings().find(|ending| ending.state == state);
    match first(State::Failed).or(first(State::Cancelled)).filter(|_| signal.is_none()) {
        None => signals::exit_status(signal),
        Some(ending) if ending.bad_request => 2.into(),
        Some(ending) => {
            let code = ending.exit_code.and_then(|code| u8::try_from(code).ok());
            code.filter(|&code| code != 0).unwrap_or(1).into()
        }
    }
}
