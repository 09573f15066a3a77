//! Stops a member, and downloads its logs and outputs.

use std::time::Duration;

use anyhow::Result;
use schedhost_core::{Exit, Input, Level, Phase, Signal};
use schedhost_fleet::{Status, Workspace, retired_path};

use super::{MemberRunner, messages::Inbox, metrics_collector::MetricsCollector};
use crate::now;

/// How long the logs of a stopped process may take to end. Only a pipe that was handed to some
/// other program stays open for longer.
const LOG_END_TIMEOUT: Duration = Duration::from_secs(5);

impl MemberRunner {
    pub async fn stop(self, signal: Signal) {
        let workspace = self.workspace().await;
        if let Some(job) = self.external_job() {
            Box::pin(self.stop_external(&workspace, job, signal)).await;
        }
        // The results of a lost member are rejected, so it has nothing to save.
        let (signal, grace) = if self.member.lost {
            (Signal::Kill, Duration::ZERO)
        } else {
            (signal, self.job.spec.grace)
        };
        let grace = self.save_before_stop(&workspace, signal, grace).await;
        // The member's devices must not be released while any of its processes may still run.
        let statuses = loop {
            let error = match workspace.stop(&self.plans(), signal, grace).await {
                Ok(statuses) => break statuses,
                Err(error) => error,
            };
            self.note(
                Level::Warning,
                format!("stopping {} failed, and will be tried again: {error}", self.member),
            );
            tokio::time::sleep(Duration::from_secs(30)).await;
        };
        self.save_after_stop(&workspace).await;
        if !self.member.placement.devices.is_empty() {
            self.machine.check_devices().await;
        }
        for index in 0..self.member.processes.len() {
            if let Err(error) = self.collect(&workspace, index, statuses.get(index)).await {
                self.note(
                    Level::Warning,
                    format!("the log of {} is incomplete: {error:#}", self.member),
                );
            }
        }
        if !self.member.processes.is_empty() && !self.can_mask_logs() {
            self.keep_logs_on_machine(&workspace).await;
        }
        let mut outcome = self.fetch_outputs(&workspace).await;
        if outcome.is_err() || self.was_lost_with_results() {
            workspace.keep().await.ok();
        } else if !self.member.lost && self.member.workspace_info.is_some() {
            let checked = workspace.check_data(&self.job.spec, &self.services.blob_store).await;
            outcome = checked.map_err(Into::into);
        }
        let outcome = outcome.map_err(|error| self.masked(&format!("{error:#}")));
        self.machine.count_traffic().await;
        self.services.input(Input::Released(self.member.id, outcome));
    }

    pub async fn discard(self) {
        if let Err(error) = self.workspace().await.discard().await {
            tracing::warn!(machine = self.machine.name(), "cleaning up failed: {error}");
        }
    }

    /// Returns whether a lost member may have finished outputs on its machine. Nothing is
    /// downloaded from a lost member, even if it had finished its work.
    fn was_lost_with_results(&self) -> bool {
        let mut exits = self.member.processes.iter().filter_map(|process| process.exit.as_ref());
        self.member.lost && self.job.spec.has_outputs() && exits.any(Exit::is_success)
    }

    async fn keep_logs_on_machine(&self, workspace: &Workspace) {
        workspace.keep().await.ok();
        let project = retired_path(&workspace.project_folder(), self.member.id, self.job.submitted);
        let text = format!(
            "the rest of the log of {} was not downloaded, as it cannot be masked without the \
             secret {}; it stays in {} there",
            self.member,
            self.missing_secrets().join(", "),
            project.trim_end_matches("/project")
        );
        self.note(Level::Warning, text);
    }

    /// Downloads the rest of a stopped process's logs, messages and metrics.
    async fn collect(
        &self,
        workspace: &Workspace,
        index: usize,
        seen: Option<&Status>,
    ) -> Result<()> {
        self.create_log_folder()?;
        let (process, logs) = self.process(workspace, index);
        let copy = || async {
            match seen {
                _ if !self.can_mask_logs() => Ok(process.watch().until(|_| true).await),
                Some(&last) if !last.alive => process.copy_logs(&logs, &last).await.map(|()| last),
                _ => process.copy_remaining_logs(&logs, LOG_END_TIMEOUT).await,
            }
        };
        let status = self.retry_when_disk_has_space(copy).await?;
        if status.has_gap {
            let member = &self.member;
            let workdir = self.machine.spec().workdir;
            self.note(
                Level::Warning,
                format!("the log of {member} has a gap, as the disk of {workdir} was full"),
            );
        }
        if status.was_started() && self.member.processes[index].exit.is_none() {
            let inbox = Inbox::default();
            self.read_messages(&process, index, &inbox).await.ok();
            MetricsCollector::new(self, index, &process, &logs, &inbox).finish(&status).await;
            self.report_exit(index, &status);
        }
        Ok(())
    }

    async fn fetch_outputs(&self, workspace: &Workspace) -> Result<()> {
        if !self.job.spec.has_outputs() || self.member.lost || self.member.workspace_info.is_none()
        {
            return Ok(());
        }
        let began = now();
        self.create_log_folder()?;
        let incoming = self.folder().incoming(self.member.id);
        let warnings = self
            .retry_when_disk_has_space(|| workspace.fetch_outputs(&self.job.spec, &incoming))
            .await?;
        for warning in warnings.into_iter().take(20) {
            self.note(Level::Warning, warning);
        }
        self.span(Phase::Receive, None, began, now());
        Ok(())
    }
}
