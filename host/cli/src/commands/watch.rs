//! Follows jobs in the foreground until they end, and prints their results. This is the second half
//! of `run`, `resume` and `wait`.

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use itertools::Itertools;
use schedhost_core::{Signal, State, Timestamp};
use schedhost_fleet::command_line;
use schedhost_runtime::{DaemonMode, StateFolder, now, protocol::JobStatus};

use super::down::await_release_for_jobs;
use crate::{
    args::View,
    follow::{Followed, Follower},
    output::{
        json,
        logs::{LogOptions, LogPrinter},
        progress::Progress,
        report,
        terminal::{print, sanitize, say},
        text,
    },
    project::Project,
    reading::JobView,
    session::{DaemonLocation, Session},
    signals::{self, Signals},
};

/// The exit status that a shell reports for SIGPIPE.
const BROKEN_PIPE: u8 = 141;
/// How long `--detach` waits to see whether the fleet can hold its jobs.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);

pub struct JobWatcher<'a> {
    view: &'a View,
    signals: Signals,
    since: Timestamp,
}

impl<'a> JobWatcher<'a> {
    pub async fn session(project: &Project, view: &View) -> Result<Session> {
        // A path that cannot take the report is refused before the run, not after it.
        view.report.as_deref().map(|path| report::file(path, view.force)).transpose()?;
        let location = if view.detach {
            DaemonLocation::Spawned
        } else {
            DaemonLocation::Here(DaemonMode::Command)
        };
        Session::open(&project.state, location, project.session_credentials()).await
    }

    /// Starts catching signals. Call it before the jobs are queued, so that no Ctrl-C is missed.
    pub fn begin(view: &'a View) -> Result<Self> {
        Ok(Self { view, signals: Signals::catch()?, since: now() })
    }

    /// Follows jobs that this command started. Their output is printed, and Ctrl-C cancels them.
    pub async fn follow_own(self, session: Session, jobs: Vec<JobStatus>) -> Result<ExitCode> {
        if self.view.detach {
            return self.detach(session, jobs).await;
        }
        // Logs start at the attempt that is under way, or else at the next one.
        let first = |status: &JobStatus| {
            let closings = status.job.attempts.iter().filter_map(|attempt| attempt.closed);
            closings.filter(|&at| at < self.since).count() + 1
        };
        let options = LogOptions {
            first_attempts: jobs.iter().map(|status| (status.job.id, first(status))).collect(),
            shows_job_ids: jobs.len() > 1,
            stderr_only: self.view.format.json,
            ..LogOptions::default()
        };
        let logs = (!self.view.quiet).then(|| LogPrinter::new(&session.state, options));
        self.follow_and_report(session, jobs, logs, true).await
    }

    /// Follows jobs that another command started. Ctrl-C leaves them running.
    pub async fn observe(self, session: Session, jobs: Vec<JobStatus>) -> Result<ExitCode> {
        self.follow_and_report(session, jobs, None, false).await
    }

    async fn follow_and_report(
        self,
        mut session: Session,
        jobs: Vec<JobStatus>,
        logs: Option<LogPrinter>,
        owns_jobs: bool,
    ) -> Result<ExitCode> {
        let Self { view, signals, since } = self;
        let state = session.state.clone();
        let printed_logs = logs.is_some();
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
                sanitize(output.trim_end())
            ));
        }
        let unended = entries.iter().find(|entry| entry.job.ending.is_none());
        if let Some(JobView { job, .. }) = unended {
            let elsewhere = Some(text::path(&job.spec.project)).filter(|path| !path.is_empty());
            let option =
                elsewhere.map(|path| format!(" -C {}", command_line([path]))).unwrap_or_default();
            say(format_args!(
                "The jobs go on; `schedhost{option} wait` follows them, and `kill` cancels them."
            ));
        }
        if view.trace {
            report::print_trace(&entries);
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
        let awaits_admission = |JobStatus { job, .. }: &JobStatus| {
            !job.is_admitted && job.ending.is_none() && job.spec.max_wait.is_none()
        };
        while jobs.iter().any(awaits_admission) && now() < self.since + ADMISSION_TIMEOUT {
            tokio::time::sleep(Duration::from_millis(20)).await;
            jobs = session.statuses(jobs.iter().map(|status| status.job.id)).await?;
        }
        let entries: Vec<_> = jobs.into_iter().map(JobView::from).collect();
        let state = session.state.clone();
        session.close().await?;
        if self.view.format.json {
            json::print(&json::jobs(&entries, &state, false))?;
        }
        for JobView { job, .. } in &entries {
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

/// Waits for the ended jobs' rentals to be released, and updates those jobs' costs.
pub async fn with_final_costs(session: &mut Session, mut followed: Followed) -> Result<Followed> {
    let renters = followed.entries.iter_mut().filter(|entry| !entry.job.rentals.is_empty());
    let mut renters = renters.filter(|entry| entry.job.ending.is_some()).collect_vec();
    let ids = renters.iter().map(|entry| entry.job.id).collect_vec();
    if !ids.is_empty() {
        await_release_for_jobs(session, &ids).await?;
        for (entry, status) in renters.iter_mut().zip(session.statuses(ids).await?) {
            entry.rentals = status.rentals;
        }
    }
    Ok(followed)
}

fn print_results(entries: &[JobView], state: &StateFolder, view: &View) -> std::io::Result<()> {
    if view.format.json {
        return json::print(&json::jobs(entries, state, false));
    }
    for entry @ JobView { job, .. } in entries {
        let mut results = text::results(entry, state);
        // For a job that lists no outputs this goes to stderr, so that its stdout can be piped.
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

/// Returns 0, or the first failed job's own exit code. The status is 2 if that job could never have
/// run, and 1 if it has no code.
pub fn exit_status(entries: &[JobView], signal: Option<Signal>) -> ExitCode {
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
