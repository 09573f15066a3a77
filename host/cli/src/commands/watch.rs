//! Follows jobs in the foreground until they end, and prints their results. This is the second half
//! of `run`, `resume` and `wait`.

use std::{io, process::ExitCode, time::Duration};

use anyhow::Result;
use itertools::Itertools;
use schedhost_api::views::JobView;
use schedhost_core::{Signal, State};
use schedhost_daemon::{Address, DaemonMode};
use schedhost_fleet::command_line;
use schedhost_runtime::now;

use super::down::await_release_for_jobs;
use crate::{
    args::WatchOptions,
    attachment::DaemonLocation,
    follow::{Followed, Follower},
    output::{
        format, json,
        logs::{LogOptions, LogPrinter},
        progress::Progress,
        report,
        terminal::{print, sanitize, say},
        text,
    },
    project::Project,
    session::Session,
    signals::{self, Signals},
};

/// The exit status that a shell reports for SIGPIPE.
const BROKEN_PIPE: u8 = 141;
/// How long `--detach` waits to see whether the fleet can hold its jobs.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);
const ADMISSION_POLL: Duration = Duration::from_millis(20);

pub struct JobWatcher<'a> {
    options: &'a WatchOptions,
    follower: Follower,
}

impl<'a> JobWatcher<'a> {
    pub async fn session(project: &Project, options: &WatchOptions) -> Result<Session> {
        // A path that cannot take the report is refused before the run, not after it.
        options.report.as_deref().map(|path| report::file(path, options.force)).transpose()?;
        let location = if options.detach {
            DaemonLocation::Spawned
        } else {
            DaemonLocation::Here(DaemonMode::Command)
        };
        Session::open(&project.address, location, project.session_credentials()).await
    }

    /// Starts catching signals. Call it before the jobs are queued, so that no Ctrl-C is missed.
    pub fn begin(options: &'a WatchOptions) -> Result<Self> {
        let follower = Follower { signals: Signals::catch()?, owns_jobs: false, since: now() };
        Ok(Self { options, follower })
    }

    /// Follows jobs that this command started. Their output is printed, and Ctrl-C cancels them.
    pub async fn follow_own(mut self, session: Session, jobs: Vec<JobView>) -> Result<ExitCode> {
        if self.options.detach {
            return self.detach(session, jobs).await;
        }
        // Logs start at the attempt that is under way, or else at the next one.
        let first_attempt = |job: &JobView| {
            let closings = job.attempts.iter().filter_map(|attempt| attempt.closed);
            closings.filter(|&at| at < self.follower.since).count() + 1
        };
        let log_options = LogOptions {
            first_attempts: jobs.iter().map(|job| (job.id, first_attempt(job))).collect(),
            shows_job_ids: jobs.len() > 1,
            stderr_only: self.options.format.json,
            ..LogOptions::default()
        };
        let logs = (!self.options.quiet).then(|| LogPrinter::new(&session.address, log_options));
        self.follower.owns_jobs = true;
        self.follow_and_report(session, jobs, logs).await
    }

    /// Follows jobs that another command started. Ctrl-C leaves them running.
    pub async fn observe(self, session: Session, jobs: Vec<JobView>) -> Result<ExitCode> {
        self.follow_and_report(session, jobs, None).await
    }

    async fn follow_and_report(
        mut self,
        mut session: Session,
        jobs: Vec<JobView>,
        logs: Option<LogPrinter>,
    ) -> Result<ExitCode> {
        let options = self.options;
        let prints_logs = logs.is_some();
        let follow = async |session: &mut Session| {
            let mut progress = Progress::new(logs, options.trace);
            let followed = self.follower.follow(session, jobs, &mut progress).await?;
            drop(progress);
            let followed = with_final_costs(session, followed).await?;
            // One explanation is enough for a sweep in which all fail alike.
            if let Some(job) = followed.jobs.iter().find(|job| job.state == State::Failed)
                && (!prints_logs || job.latest_members().all(|member| member.processes.is_empty()))
            {
                show_error_output(&session.address, job).await;
            }
            anyhow::Ok(followed)
        };
        let followed = follow(&mut session).await;
        let address = session.address.clone();
        let closed = session.close().await;
        let Followed { jobs, signal } = followed?;

        let unended = jobs.iter().find(|job| !job.has_ended());
        if let Some(job) = unended {
            say_how_to_reattach(job);
        }
        let reported = write_reports(&address, &jobs, options).await;
        print_results(&jobs, options).ok();
        closed.and(reported)?;
        Ok(if unended.is_some() && signal.is_none() {
            BROKEN_PIPE.into()
        } else {
            exit_status(&jobs, signal)
        })
    }

    async fn detach(self, mut session: Session, mut jobs: Vec<JobView>) -> Result<ExitCode> {
        let deadline = self.follower.since + ADMISSION_TIMEOUT;
        while jobs.iter().any(|job| job.awaits_admission) && now() < deadline {
            tokio::time::sleep(ADMISSION_POLL).await;
            jobs = session.jobs(jobs.iter().map(|job| job.id)).await?;
        }
        session.close().await?;
        if self.options.format.json {
            json::print(&json::jobs(&jobs))?;
        }
        for job in &jobs {
            if job.has_ended() {
                say(text::ending(job));
            } else {
                say(format_args!("{} is {}", text::label(job), job.state));
            }
            if !self.options.format.json {
                print(job.id)?;
            }
        }
        Ok(exit_status(&jobs, None))
    }
}

/// Waits for the ended jobs' rentals to be released, and updates those jobs' costs.
pub async fn with_final_costs(session: &mut Session, mut followed: Followed) -> Result<Followed> {
    let has_rented = |job: &&mut JobView| job.has_ended() && !job.rentals.is_empty();
    let renters = followed.jobs.iter_mut().filter(has_rented).collect_vec();
    let ids = renters.iter().map(|job| job.id).collect_vec();
    if !ids.is_empty() {
        await_release_for_jobs(session, &ids).await?;
        for (job, latest) in renters.into_iter().zip(session.jobs(ids).await?) {
            job.rentals = latest.rentals;
            job.cost = latest.cost;
        }
    }
    Ok(followed)
}

/// Prints the end of a failed job's output. The job's result stands even if that cannot be read.
async fn show_error_output(address: &Address, job: &JobView) {
    if let Ok(Some(output)) = report::error_output(address, job).await {
        let output = sanitize(output.trim_end());
        say(format_args!("The output of {} ends:\n{output}", text::label(job)));
    }
}

fn say_how_to_reattach(job: &JobView) {
    let elsewhere = Some(format::path(&job.project)).filter(|path| !path.is_empty());
    let option = elsewhere.map(|path| format!(" -C {}", command_line([path]))).unwrap_or_default();
    say(format_args!(
        "The jobs go on; `schedhost{option} wait` follows them, and `kill` cancels them."
    ));
}

async fn write_reports(address: &Address, jobs: &[JobView], options: &WatchOptions) -> Result<()> {
    if options.trace {
        report::print_trace(address, jobs).await?;
    }
    if let Some(path) = &options.report {
        report::write_html(address, jobs, &report::file(path, options.force)?).await?;
    }
    Ok(())
}

fn print_results(jobs: &[JobView], options: &WatchOptions) -> io::Result<()> {
    if options.format.json {
        return json::print(&json::jobs(jobs));
    }
    for job in jobs {
        let results = text::results(job);
        // A job that asked for no results gets no block on stdout, so that its stdout can be piped.
        if matches!(results[..], [("outputs", _)]) && !job.files.lists_outputs {
            let folder = format::path(&job.files.outputs);
            say(format_args!("The files that {} wrote are in {folder}.", text::label(job)));
        } else if !results.is_empty() {
            print(format_args!("{}\n{}", text::label(job), format::fields(results)))?;
        }
    }
    Ok(())
}

/// Returns 0, or the first failed job's own exit code. The status is 2 if that job could never have
/// run, and 1 if it has no code.
pub fn exit_status(jobs: &[JobView], signal: Option<Signal>) -> ExitCode {
    let first = |state| jobs.iter().find(|job| job.state == state)?.ending;
    match first(State::Failed).or(first(State::Cancelled)).filter(|_| signal.is_none()) {
        None => signals::exit_status(signal),
        Some(ending) if ending.was_rejected => 2.into(),
        Some(ending) => {
            let code = ending.exit_code.and_then(|code| u8::try_from(code).ok());
            code.filter(|&code| code != 0).unwrap_or(1).into()
        }
    }
}
