//! Starts a member's processes, and monitors them.

use anyhow::Result;
use futures::future::{join_all, try_join, try_join_all};
use itertools::Itertools;
use schedhost_core::{Level, Signal};
use schedhost_fleet::{Forward, Process, Status, Workspace};
use tokio::sync::mpsc;

use super::{MemberRunner, RoundRequest, messages::Inbox, metrics_collector::MetricsCollector};

impl MemberRunner {
    /// Starts the member's processes, and monitors them until this task is cancelled.
    pub async fn run(self, round_requests: mpsc::UnboundedReceiver<RoundRequest>) {
        if let Some(job) = self.external_job() {
            return Box::pin(self.run_external(job)).await;
        }
        let workspace = self.workspace().await;
        let inboxes = self.member.processes.iter().map(|_| Inbox::default()).collect_vec();
        let processes = async {
            self.create_log_folder()?;
            for index in 0..inboxes.len() {
                self.start(&workspace, index).await?;
            }
            try_join_all(
                inboxes
                    .iter()
                    .enumerate()
                    .map(|(index, inbox)| self.monitor_process(&workspace, index, inbox)),
            )
            .await?;
            // The member's ports stay forwarded for as long as the rest of its gang runs.
            std::future::pending::<Result<()>>().await
        };
        let rounds = async {
            match inboxes.first() {
                Some(inbox) => {
                    self.serve_round_requests(
                        &workspace.process(0).exchange(),
                        inbox,
                        round_requests,
                    )
                    .await
                }
                None => Ok(()),
            }
        };
        let checkpoints = self.sync_checkpoints(&workspace);
        if let Err(error) = tokio::try_join!(processes, rounds, checkpoints, self.forward_ports()) {
            self.report_fault(&error);
        }
    }

    pub async fn notify(self, signal: Signal) {
        if let Some(job) = self.external_job() {
            return self.signal_external(job, signal).await;
        }
        if let Err(error) = self.workspace().await.notify(&self.plans(), signal).await {
            self.note(
                Level::Warning,
                format!("sending {signal} to {} failed: {error}", self.member),
            );
        }
    }

    async fn start(&self, workspace: &Workspace, index: usize) -> Result<()> {
        // A process that is already running has its secrets, even if this daemon does not.
        if !self.missing_secrets().is_empty() {
            if workspace.process(index).watch().until(|_| true).await.was_started() {
                return Ok(());
            }
            self.note(
                Level::Warning,
                format!("waits for the secret {}", self.missing_secrets().join(", ")),
            );
        }
        let secrets = self.await_all_secrets().await;
        Ok(workspace.start(index, &self.member.processes[index].plan, &secrets).await?)
    }

    /// Downloads one process's logs, messages and metrics until it ends, and then reports its exit.
    pub(super) async fn monitor_process(
        &self,
        workspace: &Workspace,
        index: usize,
        inbox: &Inbox,
    ) -> Result<()> {
        let (process, logs) = self.process(workspace, index);
        let follow = async {
            if let Some(status) = self.await_secrets_or_end(&process).await {
                return Ok(status);
            }
            let (process, logs) = self.process(workspace, index);
            // A failed download is no reason to kill the job, because the log is fetched again
            // later.
            match self.retry_when_disk_has_space(|| process.follow(&logs)).await {
                Ok(status) => Ok(status),
                Err(error) => {
                    self.note(
                        Level::Warning,
                        format!("copying the log of {} failed: {error}", self.member),
                    );
                    Ok(process.watch().until(Status::has_ended).await)
                }
            }
        };
        let mut collector = MetricsCollector::new(self, index, &process, &logs, inbox);
        let (status, ()) = tokio::select! {
            ended = try_join(follow, self.read_messages(&process, index, inbox)) => ended?,
            never = collector.collect_periodically() => match never {},
        };
        if (status.code != Some(0) || status.alive) && self.can_mask_logs() {
            let (process, logs) = self.process(workspace, index);
            process.copy_remaining_logs(&logs, Process::FINAL_OUTPUT_TIMEOUT).await.ok();
        }
        collector.finish(&status).await;
        self.report_exit(index, &status);
        Ok(())
    }

    /// Returns the process's last status if it ends before its log can be masked.
    async fn await_secrets_or_end(&self, process: &Process) -> Option<Status> {
        if self.can_mask_logs() {
            return None;
        }
        let missing = self.missing_secrets().join(", ");
        let text = format!(
            "the log of {} is not downloaded while the secret {missing} is unknown; \
             run `schedhost resume {}` in a terminal that has it",
            self.member, self.job.id
        );
        self.note(Level::Warning, text);
        let mut watch = process.watch();
        tokio::select! {
            _ = self.await_all_secrets() => None,
            status = watch.until(Status::has_ended) => Some(status),
        }
    }

    async fn forward_ports(&self) -> Result<()> {
        let forward = async |port| {
            let forward = match Forward::bind(&self.machine, port).await {
                Ok(forward) => forward,
                Err(error) => {
                    return self.note(Level::Warning, format!("cannot forward a port: {error}"));
                }
            };
            let remote = forward.port.remote;
            let local = forward.port.local;
            let machine = self.machine.name();
            self.note(
                Level::Info,
                format!("port {remote} of {machine} is at http://localhost:{local}"),
            );
            forward
                .serve(&self.machine, |why| {
                    tracing::warn!(machine, "forwarding port {remote}: {why}")
                })
                .await;
        };
        if self.member.slot() == 0 {
            let mut forwards = Vec::new();
            for &port in &self.job.spec.ports {
                forwards.push(forward(port));
            }
            join_all(forwards).await;
        }
        Ok(())
    }
}
