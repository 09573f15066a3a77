//! Monitors an external job. It runs the launcher's commands on the submit host, and has the
//! launcher parse their output.

use std::time::Duration;

use anyhow::Result;
use schedhost_core::{
    CommandOutput, ExternalJob, ExternalJobEvent, ExternalPhase, ExternalStatus, Input, Receipt,
    Signal, one_line,
};
use schedhost_fleet::{ExitMarkers, Logs, SubmitHost};
use tokio::time::{Instant, sleep};

use super::{
    error::CommandError, launcher::Launcher, log::FetchedLog, status_query::SharedStatusQuery,
};
use crate::member::{
    files::HostFiles, free_space::FreeSpace, record::MemberRecord, reporter::Reporter,
    secrets::JobSecrets,
};

/// The pause between status polls right after a change. It then grows to the launcher's own pause.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(3600);
/// The codes with which a shell says that it could not run a program.
const NOT_RUN_CODES: [i32; 2] = [126, 127];

pub(super) struct ExternalJobMonitor<'a> {
    pub record: &'a MemberRecord,
    pub job: &'a ExternalJob,
    pub submit_host: SubmitHost<'a>,
    pub launcher: &'a Launcher,
    pub status_query: &'a SharedStatusQuery,
    pub files: &'a HostFiles,
    pub reporter: &'a Reporter,
    pub state: MonitorState,
}

/// What has been learned about the job since its record was stored.
pub(super) struct MonitorState {
    id: Option<String>,
    /// The submit command's error, which is kept until the external scheduler is seen to have the
    /// job.
    submit_error: Option<String>,
    /// The result of a status query that was started before this time is stale.
    fresh_after: Instant,
    pause: Duration,
    phase: Option<ExternalPhase>,
}

impl MonitorState {
    pub fn new(job: &ExternalJob) -> Self {
        Self {
            id: job.id.clone(),
            submit_error: None,
            fresh_after: Instant::now(),
            pause: Duration::ZERO,
            phase: None,
        }
    }
}

impl ExternalJobMonitor<'_> {
    /// How many times in a row a query must fail, or not find the job, before that is believed.
    pub const MAX_TRIES: u32 = 3;

    pub fn report(&self, event: ExternalJobEvent) {
        self.reporter.input(Input::External(self.record.id(), event));
    }

    /// Returns the job's name for messages, such as `slurm job 42`.
    pub fn title(&self) -> String {
        let engine =
            self.record.spec().delegation.as_ref().map_or("", |delegation| &delegation.scheduler);
        format!("{engine} job {}", self.state.id.as_ref().unwrap_or(&self.job.name))
    }

    /// Returns whether the submit command failed or hung, but may still have submitted the job.
    pub fn is_submission_unconfirmed(&self) -> bool {
        self.state.submit_error.is_some()
    }

    pub fn first_pause(&self) -> Duration {
        self.job.commands.pause.clamp(MIN_PAUSE, FIRST_PAUSE)
    }

    /// Waits for a submit command that has been started, and returns its outcome.
    pub async fn receipt(&mut self, secrets: &JobSecrets) -> Result<Receipt> {
        let copy = Logs::at(&self.files.create_log_folder()?.join("submit"));
        let secrets = secrets.known();
        // This error remains if the caller stops waiting for the command.
        self.state.submit_error = (!self.job.is_accepted).then(|| "it gave no answer".into());
        let output = self.submit_host.reply(&secrets, &copy).await?;
        let receipt = if NOT_RUN_CODES.contains(&output.code) {
            let error_line = copy.error_line().unwrap_or_default();
            let machine = self.record.machine_name();
            let remedy = format!("install it on {machine}, or have `activate` put it on the PATH");
            Receipt::Refused(format!("{error_line}; {remedy}"))
        } else {
            self.launcher.read_receipt(output).await
        };
        self.state.submit_error = None;
        match &receipt {
            Receipt::Accepted(id) => {
                self.state.id = self.state.id.take().or(id.clone());
                self.report(ExternalJobEvent::Accepted(id.clone()));
            }
            Receipt::Unsure(why) if !self.job.is_accepted => {
                self.state.submit_error = Some(why.clone())
            }
            _ => {}
        }
        self.state.fresh_after = Instant::now();
        Ok(receipt)
    }

    /// Waits for the job's next status from the external scheduler. The status is also reported to
    /// the core, unless the job has ended.
    pub async fn next_status(&mut self) -> ExternalStatus {
        let mut failures = 0;
        let mut absences = 0;
        loop {
            let longest = self.job.commands.pause.clamp(MIN_PAUSE, MAX_PAUSE);
            self.state.pause = self.state.pause.mul_f64(1.5).clamp(self.first_pause(), longest);
            sleep(self.state.pause).await;
            let mut status = match self.query_status().await {
                Ok(status) => status,
                Err(why) => {
                    failures += 1;
                    absences = 0;
                    if failures == Self::MAX_TRIES {
                        self.report(ExternalJobEvent::StatusUnavailable(why.to_string()));
                    }
                    continue;
                }
            };
            let previous_phase = self.state.phase.replace(status.phase);
            if previous_phase != Some(status.phase) {
                self.state.pause = Duration::ZERO;
            }
            if status.phase == ExternalPhase::Absent {
                absences += 1;
                if absences < Self::MAX_TRIES {
                    continue;
                }
                let submit_error = self
                    .state
                    .submit_error
                    .take()
                    .map(|why| format!("submitting it had failed: {why}"));
                status.detail = submit_error.unwrap_or_default();
            }
            self.state.id = self.state.id.take().or(status.id.clone());
            self.state.submit_error = None;
            if !status.phase.has_ended() {
                self.report(ExternalJobEvent::Status(status.clone()));
            }
            return status;
        }
    }

    /// Queries the job's status, without reusing the result of a query that started before now.
    pub async fn query_fresh_status(&mut self) -> Result<ExternalStatus, CommandError> {
        self.state.fresh_after = Instant::now();
        self.query_status().await
    }

    /// Downloads the new part of the log, if the launcher has a command that prints the log.
    pub async fn fetch_log(&self) -> Result<(), CommandError> {
        while self.fetch_part_of_log().await? {}
        Ok(())
    }

    /// Downloads the rest of the log of a job that has ended. It retries, and waits for free space,
    /// because there is no later chance.
    pub async fn fetch_last_log(&self, free_space: &FreeSpace) {
        let mut waits_for_space = self.job.commands.logs.is_some();
        let mut tries = 1;
        loop {
            if waits_for_space {
                waits_for_space =
                    free_space.wait_for(SubmitHost::MAX_OUTPUT_BYTES as u64).await.is_ok();
            }
            match self.fetch_part_of_log().await {
                Ok(true) => {}
                Ok(false) => return,
                Err(_) if tries < Self::MAX_TRIES => {
                    sleep(self.first_pause() * tries).await;
                    tries += 1;
                }
                Err(why) => {
                    let text = format!("the log of {} is incomplete: {why}", self.title());
                    return self.reporter.warn(text);
                }
            }
        }
    }

    /// Downloads the next part of the log, and returns whether there is more.
    async fn fetch_part_of_log(&self) -> Result<bool, CommandError> {
        let Some(argv) = &self.job.commands.logs else { return Ok(false) };
        let mut log = FetchedLog::open(self.files.logs(0).stdout);
        if log.length() >= self.record.spec().limits.log_bytes {
            return Err(CommandError::LogTooLong);
        }
        let cursor = log.cursor().to_owned();
        let mut output = self.run_for_job(argv, &cursor).await?;
        let is_truncated = output.stdout.len() == SubmitHost::MAX_OUTPUT_BYTES;
        if is_truncated {
            output.code = 0;
        }
        let chunk = self.launcher.read_logs(cursor, output).await?;
        let is_stuck = chunk.cursor == log.cursor();
        log.append(chunk).map_err(|error| CommandError::LogNotWritten(error.into()))?;
        if is_truncated && is_stuck {
            return Err(CommandError::LogCursorStuck);
        }
        Ok(is_truncated)
    }

    pub async fn signal(&self, signal: Signal) -> Result<(), CommandError> {
        let argv = self.job.commands.signal.as_ref().ok_or(CommandError::SignalsUnsupported)?;
        if self.job.phase != ExternalPhase::Running {
            return Err(CommandError::NotRunning);
        }
        self.run_checked(&[argv.as_slice(), &[signal.to_string()]].concat()).await
    }

    /// Runs a command for its effect alone. If the command fails, the error is its last line of
    /// stderr.
    pub async fn run_checked(&self, argv: &[String]) -> Result<(), CommandError> {
        let CommandOutput { code, stderr, .. } = self.run_for_job(argv, "").await?;
        if code == 0 {
            return Ok(());
        }
        match stderr.lines().rfind(|line| !line.trim().is_empty()) {
            Some(error_line) => Err(CommandError::Failed(one_line(error_line.trim(), 500))),
            None => Err(CommandError::FailedSilently(code)),
        }
    }

    /// Queries the job's status. It tries the external scheduler's queue, then its job history, and
    /// then the exit markers that the job wrote to disk.
    async fn query_status(&mut self) -> Result<ExternalStatus, CommandError> {
        let commands = &self.job.commands;
        // Other jobs may share this result, so the command must not depend on this job's id.
        let query = self.run(&commands.status, "", "");
        let answer =
            self.status_query.answer(self.state.fresh_after, self.first_pause(), query).await;
        self.state.fresh_after = Instant::now();
        let status = self.read_status(answer?).await?;
        if status.phase != ExternalPhase::Absent {
            return Ok(status);
        }
        let from_history = match &commands.history {
            Some(argv) => async { self.read_status(self.run_for_job(argv, "").await?).await }.await,
            None => Ok(status.clone()),
        };
        let is_outcome =
            |past: &ExternalStatus| past.phase.has_ended() && past.phase != status.phase;
        if from_history.as_ref().is_ok_and(is_outcome) {
            return from_history;
        }
        let phase = if self.record.spec().has_files() {
            match self.submit_host.exit_markers().await? {
                ExitMarkers::AllSucceeded => ExternalPhase::Succeeded,
                ExitMarkers::Failed { .. } => ExternalPhase::Failed,
                ExitMarkers::Unfinished | ExitMarkers::None => {
                    from_history.map(|_| status.phase)?
                }
            }
        } else {
            from_history.map(|_| status.phase)?
        };
        Ok(ExternalStatus { phase, ..status })
    }

    async fn read_status(&self, output: CommandOutput) -> Result<ExternalStatus, CommandError> {
        if output.stdout.len() == SubmitHost::MAX_OUTPUT_BYTES {
            return Err(CommandError::StatusTooLong);
        }
        self.launcher.read_status(self.job.name.clone(), output).await
    }

    async fn run_for_job(
        &self,
        argv: &[String],
        cursor: &str,
    ) -> Result<CommandOutput, CommandError> {
        self.run(argv, self.state.id.as_deref().unwrap_or_default(), cursor).await
    }

    async fn run(
        &self,
        argv: &[String],
        id: &str,
        cursor: &str,
    ) -> Result<CommandOutput, CommandError> {
        let variables = [("SCHEDHOST_OUTSIDE_ID", id), ("SCHEDHOST_CURSOR", cursor)];
        self.submit_host.ask(argv, &variables).await.map_err(CommandError::from)
    }
}
