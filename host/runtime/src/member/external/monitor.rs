//! Runs the external scheduler's commands for one job, and reads their output.

use anyhow::Result;
use schedhost_api::views::LogKind;
use schedhost_core::{
    CommandOutput, ExternalJob, ExternalPhase, ExternalStatus, Observation, Receipt, Signal,
    one_line,
};
use schedhost_fleet::{Logs, SubmitHost};
use tokio::time::{Instant, sleep};

use super::{
    error::CommandError, launcher::Launcher, log::FetchedLog, status_query::SharedStatusQuery,
};
use crate::member::{
    files::HostFiles, free_space::FreeSpace, record::MemberRecord, reporter::Reporter,
    secrets::JobSecrets,
};

/// How many times the download of the last part of a log is tried.
const LAST_LOG_TRIES: u32 = 3;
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

/// What the commands need to know from earlier commands.
pub(super) struct MonitorState {
    /// The external scheduler's id for the job.
    id: Option<String>,
    /// The result of a status query that was started before this time is stale.
    fresh_after: Instant,
}

impl MonitorState {
    pub fn new(job: &ExternalJob) -> Self {
        Self { id: job.id.clone(), fresh_after: Instant::now() }
    }
}

impl ExternalJobMonitor<'_> {
    /// Returns the job's name for messages, such as `slurm job 42`.
    pub fn title(&self) -> String {
        let delegation = self.record.spec().delegation.as_ref();
        let scheduler = delegation.map_or("", |delegation| &delegation.scheduler);
        format!("{scheduler} job {}", self.state.id.as_ref().unwrap_or(&self.job.name))
    }

    /// Waits for a submit command that has been started, and returns its outcome.
    pub async fn receipt(&mut self, secrets: &JobSecrets) -> Result<Receipt> {
        let copy = Logs::at(&self.files.create_log_folder()?.join("submit"));
        let secrets = secrets.known();
        let output = self.submit_host.reply(&secrets, &copy).await?;
        let receipt = if NOT_RUN_CODES.contains(&output.code) {
            let error_line = copy.error_line().unwrap_or_default();
            let machine = self.record.machine_name();
            let remedy = format!("install it on {machine}, or have `activate` put it on the PATH");
            Receipt::Refused(format!("{error_line}; {remedy}"))
        } else {
            self.launcher.read_receipt(output).await
        };
        if let Receipt::Accepted(id) = &receipt {
            self.remember_id(id);
        }
        self.state.fresh_after = Instant::now();
        Ok(receipt)
    }

    /// Queries the job's status. If the queue does not list the job, this also reads the external
    /// scheduler's history, and the exit markers that the job wrote to disk.
    pub async fn poll(&mut self) -> Observation {
        let status = match self.query_queue().await {
            Ok(status) => status,
            Err(error) => return Observation::Failed(self.describe(error)),
        };
        if status.phase != ExternalPhase::Absent {
            self.remember_id(&status.id);
            return Observation::Listed(status);
        }
        let history = match &self.job.commands.history {
            Some(argv) => {
                Some(self.query_history(argv).await.map_err(|error| self.describe(error)))
            }
            None => None,
        };
        let exit_markers = if self.record.spec().has_files() {
            let markers = self.submit_host.exit_markers().await;
            Some(markers.map_err(|error| self.describe(error.into())))
        } else {
            None
        };
        Observation::Unlisted { status, history, exit_markers }
    }

    /// Is like [`poll`](Self::poll), but does not reuse a query that started before now.
    pub async fn poll_afresh(&mut self) -> Observation {
        self.state.fresh_after = Instant::now();
        self.poll().await
    }

    /// Runs the cancel command once.
    pub async fn cancel(&self) -> Result<(), String> {
        self.run_checked(&self.job.commands.cancel).await.map_err(|error| self.describe(error))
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
                Err(_) if tries < LAST_LOG_TRIES => {
                    sleep(self.job.commands.shortest_pause() * tries).await;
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
        let path = self.files.logs(0).stdout;
        let mut log = FetchedLog::open(path.clone());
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
        let has_text = !chunk.text.is_empty();
        log.append(chunk).map_err(|error| CommandError::LogNotWritten(error.into()))?;
        if has_text {
            let announce = self.files.log_listener(LogKind::Process(0));
            announce(&path, log.length());
        }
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

    async fn query_queue(&mut self) -> Result<ExternalStatus, CommandError> {
        let commands = &self.job.commands;
        // Other jobs may share this result, so the command must not depend on this job's id.
        let query = self.run(&commands.status, "", "");
        let gap = commands.shortest_pause();
        let answer = self.status_query.answer(self.state.fresh_after, gap, query).await;
        self.state.fresh_after = Instant::now();
        self.read_status(answer?).await
    }

    async fn query_history(&self, argv: &[String]) -> Result<ExternalStatus, CommandError> {
        self.read_status(self.run_for_job(argv, "").await?).await
    }

    fn remember_id(&mut self, id: &Option<String>) {
        if self.state.id.is_none() {
            self.state.id.clone_from(id);
        }
    }

    /// Returns an error's message without the job's secrets, since the core may store it.
    fn describe(&self, error: CommandError) -> String {
        self.reporter.masked(&error.to_string())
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
