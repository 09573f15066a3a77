//! Starts and signals a member's processes, and downloads their logs, messages and metrics.

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join;
use schedhost_api::views::LogKind;
use schedhost_core::{Input, Signal};
use schedhost_fleet::{Logs, Process, RunLimit, Status, Workspace, snapshot_plan};

use super::{
    checkpoint::COPY_BEFORE_SIGNAL_TIMEOUT,
    files::HostFiles,
    free_space::FreeSpace,
    gpu_claim,
    messages::{Exiting, Inbox},
    metrics_collector::MetricsCollector,
    record::MemberRecord,
    reporter::Reporter,
    secrets::JobSecrets,
};

/// A time limit is dated this much before the exit that it caused, since both times are estimates.
const TIME_LIMIT_LEAD: Duration = Duration::from_millis(100);
/// How long the logs of a stopped process may take to end. Only a pipe that was handed to some
/// other program stays open for longer.
const LOG_END_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Processes {
    pub record: MemberRecord,
    pub workspace: Workspace,
    pub files: HostFiles,
    pub secrets: JobSecrets,
    pub free_space: FreeSpace,
    pub reporter: Reporter,
}

impl Processes {
    /// Starts those of the processes that have never been started.
    pub async fn start_all(&self) -> Result<()> {
        self.files.create_log_folder()?;
        // The member may have been prepared by an earlier daemon, whose claims are gone.
        gpu_claim::claim(&self.record, &self.workspace).await?;
        for index in 0..self.record.process_count() {
            self.start(index).await?;
        }
        Ok(())
    }

    pub async fn signal(&self, signal: Signal) {
        if let Err(error) = self.workspace.notify(&self.record.plans(), signal).await {
            self.reporter.warn(format!("sending {signal} to {} failed: {error}", self.record));
        }
    }

    pub fn new_inbox(&self, index: usize) -> Inbox {
        Inbox::new(self.record.clone(), index, self.reporter.clone())
    }

    /// Downloads one process's logs, messages and metrics until it ends, and returns its status.
    pub async fn monitor(&self, index: usize) -> Result<Status> {
        self.monitor_worker(index, &self.new_inbox(index), |_| async {}).await
    }

    /// Is like [`monitor`](Self::monitor), but leaves the messages in `inbox`. If the process exits
    /// successfully in mid-round, `on_early_exit` is awaited before the last metrics are reported.
    pub async fn monitor_worker<F: Future<Output = ()>>(
        &self,
        index: usize,
        inbox: &Inbox,
        on_early_exit: impl FnOnce(Exiting) -> F,
    ) -> Result<Status> {
        let (process, logs) = self.process_and_logs(index);
        let follow_logs = async { anyhow::Ok(self.follow_logs(index, &process).await) };
        let read_messages = async {
            if let Some(exiting) = inbox.read_until_exit(&process).await? {
                on_early_exit(exiting).await;
            }
            Ok(())
        };
        let mut collector =
            MetricsCollector::new(&self.record, &self.reporter, index, &process, &logs, inbox);
        let (status, ()) = tokio::select! {
            ended = try_join(follow_logs, read_messages) => ended?,
            never = collector.collect_periodically() => match never {},
            never = self.await_time_limit(&process) => never,
        };
        // This must come before the exit, which may be a clean one after the signal.
        self.report_time_limit(&status);
        if (status.code != Some(0) || status.alive) && self.secrets.are_all_known() {
            let (process, logs) = self.process_and_logs(index);
            process.copy_remaining_logs(&logs, Process::FINAL_OUTPUT_TIMEOUT).await.ok();
        }
        collector.finish(&status).await;
        Ok(status)
    }

    /// Downloads the rest of a stopped process's logs, and returns its last status. `seen` is the
    /// status with which it was stopped.
    pub async fn collect_logs(&self, index: usize, seen: Option<&Status>) -> Result<Status> {
        self.files.create_log_folder()?;
        let (process, logs) = self.process_and_logs(index);
        let copy = || async {
            match seen {
                _ if !self.secrets.are_all_known() => Ok(process.watch().until(|_| true).await),
                Some(&last) if !last.alive => process.copy_logs(&logs, &last).await.map(|()| last),
                _ => process.copy_remaining_logs(&logs, LOG_END_TIMEOUT).await,
            }
        };
        Ok(self.free_space.retry(copy).await?)
    }

    /// Reports the last metrics of a stopped process, whose logs have been collected.
    pub async fn collect_metrics(&self, index: usize, status: &Status) {
        let (process, logs) = self.process_and_logs(index);
        let inbox = self.new_inbox(index);
        inbox.read_until_exit(&process).await.ok();
        MetricsCollector::new(&self.record, &self.reporter, index, &process, &logs, &inbox)
            .finish(status)
            .await;
    }

    async fn start(&self, index: usize) -> Result<()> {
        let mut secrets = self.secrets.known();
        // A process that is already running has its secrets, even if this daemon does not.
        if !self.secrets.are_all_known() && !self.workspace.process(index).was_started().await? {
            let missing = self.secrets.missing().join(", ");
            self.reporter.warn(format!("waits for the secret {missing}"));
            secrets = self.secrets.wait_for_all().await;
        }
        let is_follower = self.record.role().is_some_and(|role| role.follows_checkpoint);
        let checkpoint = self.record.spec().checkpoint.as_ref().filter(|_| !is_follower);
        let snapshots = checkpoint.map(|checkpoint| snapshot_plan(&self.workspace, checkpoint));
        let plans = self.record.plans();
        Ok(self.workspace.start(index, &plans, &secrets, self.run_limit(), snapshots).await?)
    }

    /// Returns what was left of the attempt's `max_run` when this member was launched.
    fn run_limit(&self) -> Option<RunLimit> {
        let spec = self.record.spec();
        let launched = self.record.launched();
        let first_launch = self.record.job().open_attempt().and_then(|attempt| attempt.launched);
        let used = launched.since(first_launch.unwrap_or(launched));
        let copy_timeout = spec.grace.max(COPY_BEFORE_SIGNAL_TIMEOUT);
        Some(RunLimit {
            after: spec.max_run?.saturating_sub(used),
            grace: spec.grace,
            host_timeout: spec.checkpoint.as_ref().map_or(Duration::ZERO, |_| copy_timeout),
        })
    }

    /// Reports the time limit as soon as the machine does, and then waits for ever.
    async fn await_time_limit<T>(&self, process: &Process) -> T {
        self.report_time_limit(&process.watch().until(|status| status.has_timed_out).await);
        std::future::pending().await
    }

    fn report_time_limit(&self, status: &Status) {
        if status.has_timed_out {
            let age = status.ended.map(|ended| ended.elapsed()).unwrap_or_default();
            let at = crate::now().before(age + TIME_LIMIT_LEAD);
            self.reporter.input(Input::TimedOut(self.record.id(), at));
        }
    }

    /// Downloads a process's logs until it ends, and returns its last status.
    async fn follow_logs(&self, index: usize, process: &Process) -> Status {
        if let Some(status) = self.wait_for_secrets_or_end(process).await {
            return status;
        }
        // The process is opened again, so that it masks the secrets that have arrived meanwhile.
        let (process, logs) = self.process_and_logs(index);
        // A failed download is no reason to kill the job, because the log is fetched again later.
        match self.free_space.retry(|| process.follow(&logs)).await {
            Ok(status) => status,
            Err(error) => {
                self.reporter.warn(format!("copying the log of {} failed: {error}", self.record));
                process.watch().until(Status::has_ended).await
            }
        }
    }

    /// Returns the process's last status if it ends before its log can be masked.
    async fn wait_for_secrets_or_end(&self, process: &Process) -> Option<Status> {
        if self.secrets.are_all_known() {
            return None;
        }
        self.reporter.warn(format!(
            "the log of {} is not downloaded while the secret {} is unknown; \
             run `schedhost resume {}` in a terminal that has it",
            self.record,
            self.secrets.missing().join(", "),
            self.record.id().job
        ));
        let mut watch = process.watch();
        tokio::select! {
            _ = self.secrets.wait_for_all() => None,
            status = watch.until(Status::has_ended) => Some(status),
        }
    }

    /// Returns one of the processes, and the host's copy of its logs.
    fn process_and_logs(&self, index: usize) -> (Process, Logs) {
        let process = self.workspace.process(index).masking(&self.secrets.known());
        let listener = self.files.log_listener(LogKind::Process(index));
        (process.notifying(Some(listener)), self.files.logs(index))
    }
}
