//! The member of a delegated job: it submits the job, follows it and, if need be, cancels it.

mod inquiries;
mod liaison;
mod log;

use std::time::Duration;

use anyhow::Result;
use futures::future::{try_join, try_join_all};
pub(crate) use inquiries::SharedStatusQueries;
use itertools::Itertools;
use liaison::ExternalJobMonitor;
use schedhost_core::{
    ExternalJob, ExternalJobEvent, ExternalPhase, ExternalStatus, Level, Receipt, Signal, brief,
};
use schedhost_fleet::{ExitMarkers, Workspace};
use tokio::time::{Instant, sleep, timeout};

use super::{MemberRunner, messages::Inbox};

/// How long a cancellation waits for a checkpoint to come home, or for a submit command to end.
const LAST_ERRANDS: Duration = Duration::from_secs(60);
/// How long a job has to end before it is cancelled again.
const CANCEL_AGAIN: Duration = Duration::from_secs(30);
const SLOWEST_LOOK_AFTER_CANCEL: Duration = Duration::from_secs(5);

impl MemberRunner {
    pub(super) fn external_job(&self) -> Option<&ExternalJob> {
        self.job.external_job(&self.member)
    }

    /// Submits the job, unless that has been done, and follows it to its end.
    pub(super) async fn run_outside(&self, job: &ExternalJob) {
        let workspace = self.workspace().await;
        let mut liaison = ExternalJobMonitor::new(self, &workspace, job);
        let run = async {
            self.create_log_folder()?;
            // The record outranks the machine, whose folder may have gone.
            if !job.is_accepted
                && let Receipt::Refused(why) = self.submit_outside(&mut liaison).await?
            {
                return Ok(ExternalJobEvent::Refused(why));
            }
            let ended = self.follow_outside(&workspace, &mut liaison).await?;
            anyhow::Ok(ExternalJobEvent::Status(self.explained(ended, &liaison).await))
        };
        match run.await {
            Ok(bulletin) => liaison.tell(bulletin),
            Err(error) => self.fault(&error),
        }
    }

    /// Sees that the engine runs nothing more of it. The member is then stopped like any other.
    pub(super) async fn withdraw(&self, workspace: &Workspace, job: &ExternalJob, signal: Signal) {
        let mut liaison = ExternalJobMonitor::new(self, workspace, job);
        let has_ended = job.phase.has_ended() && job.phase != ExternalPhase::Absent;
        if !has_ended {
            liaison.outpost.close().await.ok();
            // What it writes while the engine ends it will be in doubt, so this is the fallback.
            if signal != Signal::Kill {
                let save = self.save_before_stop(workspace, signal, self.job.spec.grace);
                timeout(LAST_ERRANDS, save).await.ok();
            }
            liaison.outpost.bar().await.ok();
            if !job.is_accepted && !may_be_submitted(workspace, &mut liaison).await {
                return;
            }
            self.cancel_outside(&mut liaison, signal).await;
            self.attend_outside(workspace).await.ok();
        }
        if let Some(argv) = job.commands.clean_up.as_ref().filter(|_| job.is_accepted)
            && let Err(why) = liaison.order(argv).await
            && has_ended
        {
            self.note(Level::Warning, format!("removing {} failed: {why}", liaison.title()));
        }
    }

    pub(super) async fn signal_outside(&self, job: &ExternalJob, signal: Signal) {
        let workspace = self.workspace().await;
        let liaison = ExternalJobMonitor::new(self, &workspace, job);
        // One that is being cancelled needs no more than that.
        if let Err(why) = liaison.signal(signal).await
            && !signal.cancels()
        {
            let title = liaison.title();
            self.note(Level::Warning, format!("sending {signal} to {title} failed: {why}"));
        }
    }

    async fn submit_outside(&self, liaison: &mut ExternalJobMonitor<'_>) -> Result<Receipt> {
        if !liaison.outpost.was_submitted().await {
            for name in self.missing_secrets() {
                self.note(Level::Warning, format!("waits for the secret {name}"));
            }
            liaison.outpost.submit(&self.all_secrets().await).await?;
        }
        liaison.receipt().await
    }

    /// Gives its last status, once its logs are home.
    async fn follow_outside(
        &self,
        workspace: &Workspace,
        liaison: &mut ExternalJobMonitor<'_>,
    ) -> Result<ExternalStatus> {
        let mut status = liaison.next_status().await;
        while status.phase == ExternalPhase::Waiting {
            status = liaison.next_status().await;
        }
        liaison.outpost.open().await?;
        let watch = async {
            while !status.phase.has_ended() {
                if status.phase == ExternalPhase::Running {
                    liaison.fetch_log().await.ok();
                }
                status = liaison.next_status().await;
            }
            if status.phase != ExternalPhase::Absent {
                liaison.fetch_last_log().await;
            }
            liaison.outpost.close().await?;
            anyhow::Ok(status)
        };
        let checkpoints = async {
            self.carry_checkpoints(workspace).await.ok();
            std::future::pending().await
        };
        tokio::select! {
            ended = try_join(watch, self.attend_outside(workspace)) => Ok(ended?.0),
            never = checkpoints => never,
        }
    }

    /// Logs, messages and metrics come home as any process's do.
    async fn attend_outside(&self, workspace: &Workspace) -> Result<()> {
        let inboxes = self.member.processes.iter().map(|_| Inbox::default()).collect_vec();
        let attend = |(index, inbox)| self.attend(workspace, index, inbox);
        try_join_all(inboxes.iter().enumerate().map(attend)).await.map(drop)
    }

    /// Adds to a failure which process failed first, with its own code and its last words.
    async fn explained(
        &self,
        status: ExternalStatus,
        liaison: &ExternalJobMonitor<'_>,
    ) -> ExternalStatus {
        if status.phase != ExternalPhase::Failed {
            return status;
        }
        let error_line = |index| self.folder().logs(self.member.id, index).error_line();
        if !self.job.spec.has_files() {
            return ExternalStatus { error_line: error_line(0), ..status };
        }
        let error_line = match (
            liaison.outpost.traces().await,
            liaison.outpost.engine_words().await,
        ) {
            (Ok(ExitMarkers::Failed { process, code }), _) => {
                let (exit_code, culprit) = (Some(code), Some(process));
                return ExternalStatus {
                    exit_code,
                    culprit,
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
            (_, words) => words.ok().flatten().filter(|words| !words.is_empty()),
        };
        ExternalStatus { error_line: error_line.map(|words| self.masked(&words)), ..status }
    }

    /// Returns once the engine says that the job has ended, or its user has lost patience.
    async fn cancel_outside(&self, liaison: &mut ExternalJobMonitor<'_>, signal: Signal) {
        let job = liaison.job;
        if job.phase == ExternalPhase::Running {
            // Its log may go with it.
            liaison.fetch_log().await.ok();
            if signal == Signal::Kill {
                liaison.signal(signal).await.ok();
            }
        }
        let (mut cancelled, mut complaint) = (None::<Instant>, None);
        let (mut pause, mut setbacks, mut absences) = (liaison.first_pause(), 0, 1);
        loop {
            if cancelled.is_none_or(|at| at.elapsed() > CANCEL_AGAIN) {
                complaint = liaison.order(&job.commands.cancel).await.err();
                cancelled = complaint.is_none().then(Instant::now);
            }
            let trouble = match liaison.look_afresh().await {
                // A submission that timed out may still be on its way to the queue.
                Ok(ExternalStatus { phase: ExternalPhase::Absent, .. })
                    if liaison.is_in_doubt() && absences < ExternalJobMonitor::TRIES =>
                {
                    (absences, cancelled) = (absences + 1, None);
                    None
                }
                Ok(status) if status.phase.has_ended() => return,
                Ok(_) => complaint.clone(),
                Err(why) => complaint.clone().or(Some(why)),
            };
            if let Some(why) = trouble {
                setbacks += 1;
                let title = liaison.title();
                if setbacks >= ExternalJobMonitor::TRIES
                    && self.attempt_now().is_some_and(|it| it.cancelled == Some(Signal::Kill))
                {
                    let text = format!("{title} may still run, so cancel it by hand: {why}");
                    return self.note(Level::Warning, text);
                } else if setbacks == ExternalJobMonitor::TRIES {
                    let text = format!(
                        "cancelling {title} failed: {why}; it is tried again every {}, until \
                         `schedhost kill --signal KILL {}` gives up",
                        brief(SLOWEST_LOOK_AFTER_CANCEL),
                        self.job.id
                    );
                    self.note(Level::Warning, text);
                }
            }
            sleep(pause).await;
            pause = (pause * 2).min(SLOWEST_LOOK_AFTER_CANCEL);
        }
    }
}

/// For a job that is to be cancelled, and that the engine is not known to have.
async fn may_be_submitted(workspace: &Workspace, liaison: &mut ExternalJobMonitor<'_>) -> bool {
    if !liaison.outpost.was_submitted().await {
        return false;
    }
    let receipt = timeout(LAST_ERRANDS, liaison.receipt()).await;
    if receipt.is_err() {
        // It must not get through once the job has been looked for.
        workspace.stop(&[], Signal::Kill, Duration::ZERO).await.ok();
    }
    !matches!(receipt, Ok(Ok(Receipt::Refused(_))))
}
