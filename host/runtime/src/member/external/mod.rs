//! Runs the member of a delegated job: it submits the job to the external scheduler, follows the
//! job, and cancels it if necessary.

mod error;
mod launcher;
mod log;
mod monitor;
mod status_query;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures::future::{try_join, try_join_all};
pub(super) use launcher::Launcher;
use monitor::{ExternalJobMonitor, MonitorState};
use schedhost_core::{
    ExternalJob, ExternalJobEvent, ExternalPhase, ExternalStatus, Receipt, Signal, format_duration,
};
use schedhost_fleet::{ExitMarkers, Machine, SubmitHost, Workspace};
pub(super) use status_query::SharedStatusQueries;
use status_query::SharedStatusQuery;
use tokio::time::{Instant, sleep, timeout};

use super::{
    checkpoint::Checkpoints, files::HostFiles, free_space::FreeSpace, processes::Processes,
    record::MemberRecord, reporter::Reporter, secrets::JobSecrets,
};

/// How long a cancellation waits for a checkpoint to be downloaded, or for a submit command to end.
const PRE_CANCEL_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a job has to end before it is cancelled again.
const CANCEL_RETRY_PERIOD: Duration = Duration::from_secs(30);
const MAX_POLL_PAUSE_AFTER_CANCEL: Duration = Duration::from_secs(5);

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
    /// Submits the job, unless that has been done already, and follows it until it ends.
    pub async fn run(&self) -> Result<()> {
        let mut monitor = self.monitor();
        self.files.create_log_folder()?;
        // The stored record is trusted over the submit host, whose folder may have been removed.
        if !self.job.is_accepted {
            let receipt = self.submit(&mut monitor).await?;
            if let Receipt::Refused(why) = receipt {
                monitor.report(ExternalJobEvent::Refused(why));
                return Ok(());
            }
        }
        let ended = self.follow(&mut monitor).await?;
        let ended = self.add_failure_details(ended, &monitor).await;
        monitor.report(ExternalJobEvent::Status(ended));
        Ok(())
    }

    /// Makes sure that the external scheduler runs nothing more of the job. The member is then
    /// stopped like any other.
    pub async fn withdraw(&self, signal: Signal) {
        let job = &self.job;
        let mut monitor = self.monitor();
        let has_ended = job.phase.has_ended() && job.phase != ExternalPhase::Absent;
        if !has_ended {
            monitor.submit_host.close().await.ok();
            // A checkpoint written while the external scheduler ends the job may be incomplete, so
            // one is saved now as a fallback.
            if signal != Signal::Kill {
                let save = self.checkpoints.save_before_stop(signal, self.record.spec().grace);
                timeout(PRE_CANCEL_TIMEOUT, save).await.ok();
            }
            monitor.submit_host.forbid_starts().await.ok();
            if !job.is_accepted {
                let may_be_submitted = self.finish_submission(&mut monitor).await;
                if !may_be_submitted {
                    return;
                }
            }
            self.cancel(&mut monitor, signal).await;
            self.monitor_processes().await.ok();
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

    /// Follows the job until it ends, and returns its last status once its logs are downloaded.
    async fn follow(&self, monitor: &mut ExternalJobMonitor<'_>) -> Result<ExternalStatus> {
        let mut status = monitor.next_status().await;
        while status.phase == ExternalPhase::Waiting {
            status = monitor.next_status().await;
        }
        monitor.submit_host.open().await?;
        let watch = async {
            while !status.phase.has_ended() {
                if status.phase == ExternalPhase::Running {
                    monitor.fetch_log().await.ok();
                }
                status = monitor.next_status().await;
            }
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

    /// Cancels the job, and returns once the external scheduler says that it has ended. If
    /// cancelling keeps failing, this gives up only after the user has asked for KILL.
    async fn cancel(&self, monitor: &mut ExternalJobMonitor<'_>, signal: Signal) {
        let job = monitor.job;
        if job.phase == ExternalPhase::Running {
            // The log is fetched first, because cancelling the job may delete it.
            monitor.fetch_log().await.ok();
            if signal == Signal::Kill {
                monitor.signal(signal).await.ok();
            }
        }
        let mut cancelled_at = None::<Instant>;
        let mut cancel_error = None;
        let mut pause = monitor.first_pause();
        let mut failures = 0;
        let mut absences = 1;
        loop {
            if cancelled_at.is_none_or(|at| at.elapsed() > CANCEL_RETRY_PERIOD) {
                cancel_error = monitor.run_checked(&job.commands.cancel).await.err();
                cancelled_at = cancel_error.is_none().then(Instant::now);
            }
            let error = match monitor.query_fresh_status().await {
                // A submission that timed out may still be on its way to the queue.
                Ok(ExternalStatus { phase: ExternalPhase::Absent, .. })
                    if monitor.is_submission_unconfirmed()
                        && absences < ExternalJobMonitor::MAX_TRIES =>
                {
                    absences += 1;
                    cancelled_at = None;
                    None
                }
                Ok(status) if status.phase.has_ended() => return,
                Ok(_) => cancel_error.clone(),
                Err(why) => cancel_error.clone().or(Some(why)),
            };
            if let Some(why) = error {
                failures += 1;
                let title = monitor.title();
                if failures >= ExternalJobMonitor::MAX_TRIES && self.record.is_killed() {
                    let text = format!("{title} may still run, so cancel it by hand: {why}");
                    return self.reporter.warn(text);
                } else if failures == ExternalJobMonitor::MAX_TRIES {
                    let text = format!(
                        "cancelling {title} failed: {why}; it is tried again every {}, until \
                         `schedhost kill --signal KILL {}` gives up",
                        format_duration(MAX_POLL_PAUSE_AFTER_CANCEL),
                        self.record.job().id
                    );
                    self.reporter.warn(text);
                }
            }
            sleep(pause).await;
            pause = (pause * 2).min(MAX_POLL_PAUSE_AFTER_CANCEL);
        }
    }

    /// Waits for the submit command of a job that is to be cancelled, and that the external scheduler
    /// is not known to have. Returns whether the job may have been submitted.
    async fn finish_submission(&self, monitor: &mut ExternalJobMonitor<'_>) -> bool {
        if !monitor.submit_host.was_submitted().await {
            return false;
        }
        let receipt = timeout(PRE_CANCEL_TIMEOUT, monitor.receipt(&self.secrets)).await;
        if receipt.is_err() {
            // The submit command is killed, so that it cannot succeed after the job has been looked
            // for.
            self.workspace.stop(&[], Signal::Kill, Duration::ZERO).await.ok();
        }
        !matches!(receipt, Ok(Ok(Receipt::Refused(_))))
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
