//! Runs the member of a delegated job. It submits, polls and cancels the job as the core commands,
//! and reports what it saw.

mod error;
mod exchange;
mod launcher;
mod log;
mod monitor;
mod status_query;

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use exchange::Exchange;
pub(super) use exchange::ExternalCommands;
use futures::future::{try_join, try_join_all};
pub(super) use launcher::Launcher;
use monitor::{ExternalJobMonitor, MonitorState};
use schedhost_core::{
    ExitMarkers, ExternalCommand, ExternalJob, ExternalJobEvent, ExternalPhase, ExternalStatus,
    Receipt, Signal,
};
use schedhost_fleet::{Machine, SubmitHost, Workspace};
pub(super) use status_query::SharedStatusQueries;
use status_query::SharedStatusQuery;
use tokio::time::{sleep, timeout};

use super::{
    checkpoint::Checkpoints, files::HostFiles, free_space::FreeSpace, processes::Processes,
    record::MemberRecord, reporter::Reporter, secrets::JobSecrets,
};

/// How long a cancellation waits for a checkpoint to be downloaded, or for a submit command to end.
const PRE_CANCEL_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct ExternalMember {
    pub record: MemberRecord,
    pub job: ExternalJob,
    pub machine: Arc<Machine>,
    pub workspace: Workspace,
    pub launcher: Launcher,
    pub status_query: Arc<SharedStatusQuery>,
    pub processes: Processes,
    pub checkpoints: Checkpoints,
    pub files: HostFiles,
    pub secrets: JobSecrets,
    pub free_space: FreeSpace,
    pub reporter: Reporter,
}

impl ExternalMember {
    /// Carries out the core's commands until the job has ended and its logs are downloaded.
    pub async fn run(&self, commands: ExternalCommands) -> Result<()> {
        let mut exchange = Exchange::new(self.record.id(), &self.reporter, commands);
        let mut monitor = self.monitor();
        self.files.create_log_folder()?;
        let mut command = exchange.ask(ExternalJobEvent::ReadyToFollow).await;
        if command == ExternalCommand::Submit {
            let receipt = self.submit(&mut monitor).await?;
            command = exchange.ask(ExternalJobEvent::Submitted(receipt)).await;
        }
        // There are no logs to follow until the job has left the queue.
        while let ExternalCommand::PollQueued { pause } = command {
            sleep(pause).await;
            command = exchange.ask(ExternalJobEvent::Polled(monitor.poll().await)).await;
        }
        let ended = self.follow(&mut monitor, &mut exchange, command).await?;
        let ended = self.add_failure_details(ended, &monitor).await;
        exchange.report(ExternalJobEvent::Collected(ended));
        Ok(())
    }

    /// Makes sure that the external scheduler runs nothing more of the job. The member is then
    /// stopped like any other.
    pub async fn withdraw(&self, signal: Signal, commands: ExternalCommands) {
        let job = &self.job;
        let mut monitor = self.monitor();
        let has_ended = !job.may_still_run();
        if !has_ended {
            let receipt = self.prepare_to_cancel(&mut monitor, signal).await;
            self.cancel(&mut monitor, receipt, commands).await;
        }
        if let Some(argv) = job.commands.clean_up.as_ref().filter(|_| job.is_accepted)
            && let Err(why) = monitor.run_checked(argv).await
            && has_ended
        {
            self.reporter.warn(format!("removing {} failed: {why}", monitor.title()));
        }
    }

    pub async fn signal(&self, signal: Signal) {
        let monitor = self.monitor();
        // A cancelling signal need not get through, because the job is being cancelled anyway.
        if let Err(why) = monitor.signal(signal).await
            && !signal.cancels()
        {
            let title = monitor.title();
            self.reporter.warn(format!("sending {signal} to {title} failed: {why}"));
        }
    }

    async fn submit(&self, monitor: &mut ExternalJobMonitor<'_>) -> Result<Receipt> {
        if !monitor.submit_host.was_submitted().await {
            for name in self.secrets.missing() {
                self.reporter.warn(format!("waits for the secret {name}"));
            }
            monitor.submit_host.submit(&self.secrets.wait_for_all().await).await?;
        }
        monitor.receipt(&self.secrets).await
    }

    /// Follows the job's processes, and carries out `command` and those after it. Returns the job's
    /// last status once its logs are downloaded.
    async fn follow(
        &self,
        monitor: &mut ExternalJobMonitor<'_>,
        exchange: &mut Exchange<'_>,
        mut command: ExternalCommand,
    ) -> Result<ExternalStatus> {
        monitor.submit_host.open().await?;
        let watch = async {
            let status = loop {
                match command {
                    ExternalCommand::Collect(status) => break status,
                    ExternalCommand::PollQueued { pause } => sleep(pause).await,
                    ExternalCommand::PollRunning { pause } => {
                        monitor.fetch_log().await.ok();
                        sleep(pause).await;
                    }
                    _ => bail!("the scheduler sent an unexpected command: {command:?}"),
                }
                command = exchange.ask(ExternalJobEvent::Polled(monitor.poll().await)).await;
            };
            if status.phase != ExternalPhase::Absent {
                monitor.fetch_last_log(&self.free_space).await;
            }
            monitor.submit_host.close().await?;
            anyhow::Ok(status)
        };
        let checkpoints = async {
            self.checkpoints.keep_syncing().await;
            std::future::pending().await
        };
        tokio::select! {
            ended = try_join(watch, self.monitor_processes()) => Ok(ended?.0),
            never = checkpoints => never,
        }
    }

    /// Downloads the logs, messages and metrics in the same way as for any other process.
    async fn monitor_processes(&self) -> Result<()> {
        let monitors = (0..self.record.process_count()).map(|index| self.processes.monitor(index));
        try_join_all(monitors).await.map(drop)
    }

    /// Adds to a failed status which process failed first, with its exit code and its error line.
    async fn add_failure_details(
        &self,
        status: ExternalStatus,
        monitor: &ExternalJobMonitor<'_>,
    ) -> ExternalStatus {
        if status.phase != ExternalPhase::Failed {
            return status;
        }
        let error_line = |index| self.files.logs(index).error_line();
        if !self.record.spec().has_files() {
            return ExternalStatus { error_line: error_line(0), ..status };
        }
        let error_line = match (
            monitor.submit_host.exit_markers().await,
            monitor.submit_host.scheduler_error_line().await,
        ) {
            (Ok(ExitMarkers::Failed { process, code }), _) => {
                return ExternalStatus {
                    exit_code: Some(code),
                    failed_process: Some(process),
                    error_line: error_line(process),
                    ..status
                };
            }
            (Ok(ExitMarkers::None), Ok(None)) if status.ran.is_some() => Some(format!(
                "it left no log; if it started, the nodes may not see {} on {}, so set `workdir` \
                 to a folder that they share",
                self.machine.spec().workdir,
                self.machine.name()
            )),
            (_, line) => line.ok().flatten().filter(|line| !line.is_empty()),
        };
        ExternalStatus { error_line: error_line.map(|line| self.reporter.masked(&line)), ..status }
    }

    /// Saves what cancelling the job would lose, and keeps the job from starting. Returns the submit
    /// command's receipt, if that command has ever been started.
    async fn prepare_to_cancel(
        &self,
        monitor: &mut ExternalJobMonitor<'_>,
        signal: Signal,
    ) -> Option<Receipt> {
        monitor.submit_host.close().await.ok();
        // A checkpoint written while the external scheduler ends the job may be incomplete, so one
        // is saved now as a fallback.
        if signal != Signal::Kill {
            let save = self.checkpoints.save_before_stop(signal, self.record.spec().grace);
            timeout(PRE_CANCEL_TIMEOUT, save).await.ok();
        }
        monitor.submit_host.forbid_starts().await.ok();
        if !self.job.is_accepted {
            return self.finish_submission(monitor).await;
        }
        if self.job.phase == ExternalPhase::Running {
            // The log is fetched first, because cancelling the job may delete it.
            monitor.fetch_log().await.ok();
            if signal == Signal::Kill {
                monitor.signal(signal).await.ok();
            }
        }
        Some(Receipt::Accepted(self.job.id.clone()))
    }

    /// Waits for the submit command and returns its receipt, if that command has ever been started.
    async fn finish_submission(&self, monitor: &mut ExternalJobMonitor<'_>) -> Option<Receipt> {
        if !monitor.submit_host.was_submitted().await {
            return None;
        }
        let receipt = timeout(PRE_CANCEL_TIMEOUT, monitor.receipt(&self.secrets)).await;
        if receipt.is_err() {
            // The submit command is killed, so that it cannot succeed after the job has been looked
            // for.
            self.workspace.stop(&[], Signal::Kill, Duration::ZERO).await.ok();
        }
        match receipt {
            Ok(Ok(receipt)) => Some(receipt),
            Ok(Err(_)) | Err(_) => Some(Receipt::Unsure("it gave no answer".into())),
        }
    }

    /// Carries out the core's commands until it is done with cancelling the job.
    async fn cancel(
        &self,
        monitor: &mut ExternalJobMonitor<'_>,
        receipt: Option<Receipt>,
        commands: ExternalCommands,
    ) {
        let mut exchange = Exchange::new(self.record.id(), &self.reporter, commands);
        let mut event = ExternalJobEvent::ReadyToCancel(receipt);
        loop {
            event = match exchange.ask(event).await {
                ExternalCommand::Cancel { pause } => {
                    sleep(pause).await;
                    let result = monitor.cancel().await;
                    ExternalJobEvent::CancelSent(result, monitor.poll_afresh().await)
                }
                ExternalCommand::PollCancelled { pause } => {
                    sleep(pause).await;
                    ExternalJobEvent::PolledAfterCancel(monitor.poll_afresh().await)
                }
                ExternalCommand::SkipCancelling => return,
                ExternalCommand::FinishCancelling => break,
                command => unreachable!("only a running member is sent {command:?}"),
            };
        }
        self.monitor_processes().await.ok();
    }

    fn monitor(&self) -> ExternalJobMonitor<'_> {
        ExternalJobMonitor {
            record: &self.record,
            job: &self.job,
            submit_host: SubmitHost::new(&self.workspace, &self.job, self.record.process_count()),
            launcher: &self.launcher,
            status_query: &self.status_query,
            files: &self.files,
            reporter: &self.reporter,
            state: MonitorState::new(&self.job),
        }
    }
}
