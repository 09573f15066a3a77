//! Stops a member, and downloads its last checkpoint, its logs and its outputs.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use schedhost_core::{Exit, Phase, Reason, Signal};
use schedhost_fleet::{Machine, Status, Workspace, retired_path};
use schedhost_snapshot::BlobStore;
use tokio::time::sleep;

use super::{
    checkpoint::Checkpoints, files::HostFiles, free_space::FreeSpace, processes::Processes,
    record::MemberRecord, reporter::Reporter, secrets::JobSecrets,
};
use crate::now;

const STOP_RETRY_PERIOD: Duration = Duration::from_secs(30);
/// The most warnings about a member's outputs that are reported.
const MAX_OUTPUT_WARNINGS: usize = 20;

/// Ends a member's processes, and collects what they have left apart from their outputs.
pub(super) struct Stopper {
    pub record: MemberRecord,
    pub machine: Arc<Machine>,
    pub workspace: Workspace,
    pub processes: Processes,
    pub checkpoints: Checkpoints,
    pub secrets: JobSecrets,
    pub reporter: Reporter,
}

impl Stopper {
    /// Stops the member, and calls `on_exit` for each process whose exit is not on record yet.
    pub async fn stop(&self, signal: Signal, on_exit: impl Fn(usize, &Status)) {
        let member = self.record.member();
        // The results of a lost member are rejected, so it has nothing to save.
        let signal = if member.lost { Signal::Kill } else { signal };
        let grace = if member.lost { Duration::ZERO } else { self.record.spec().grace };
        self.checkpoints.save_before_stop(signal, grace).await;
        let statuses = self.end_processes(signal, grace).await;
        self.workspace.release_gpus().await;
        self.checkpoints.save_after_stop().await;
        if !member.placement.devices.is_empty() {
            self.machine.check_devices().await;
        }
        for (index, process) in member.processes.iter().enumerate() {
            let Some(status) = self.collect_logs(index, statuses.get(index)).await else {
                continue;
            };
            if status.was_started() && process.exit.is_none() {
                self.processes.collect_metrics(index, &status).await;
                on_exit(index, &status);
            }
        }
        if !member.processes.is_empty() && !self.secrets.are_all_known() {
            self.keep_logs_on_machine().await;
        }
    }

    /// Tries until it succeeds, because the member's devices must not be released while any of its
    /// processes may still run.
    async fn end_processes(&self, signal: Signal, grace: Duration) -> Vec<Status> {
        loop {
            match self.workspace.stop(&self.record.plans(), signal, grace).await {
                Ok(statuses) => return statuses,
                Err(error) => self.reporter.warn(format!(
                    "stopping {} failed, and will be tried again: {error}",
                    self.record
                )),
            }
            sleep(STOP_RETRY_PERIOD).await;
        }
    }

    /// Returns the process's last status, unless its logs could not be downloaded.
    async fn collect_logs(&self, index: usize, seen: Option<&Status>) -> Option<Status> {
        let member = &self.record;
        let status = match self.processes.collect_logs(index, seen).await {
            Ok(status) => status,
            Err(error) => {
                self.reporter.warn(format!("the log of {member} is incomplete: {error:#}"));
                return None;
            }
        };
        if status.has_gap {
            let workdir = self.machine.spec().workdir;
            self.reporter
                .warn(format!("the log of {member} has a gap, as the disk of {workdir} was full"));
        }
        Some(status)
    }

    async fn keep_logs_on_machine(&self) {
        let project = keep_on_machine(&self.record, &self.workspace).await;
        self.reporter.warn(format!(
            "the rest of the log of {} was not downloaded, as it cannot be masked without the \
             secret {}; it stays in {} there",
            self.record,
            self.secrets.missing().join(", "),
            project.trim_end_matches("/project")
        ));
    }
}

/// Downloads the outputs of a member that has been stopped.
pub(super) struct OutputCollector {
    pub record: MemberRecord,
    pub workspace: Workspace,
    pub files: HostFiles,
    pub blob_store: BlobStore,
    pub free_space: FreeSpace,
    pub reporter: Reporter,
}

impl OutputCollector {
    /// Downloads the outputs, and checks that the member has not changed its data sets. Outputs
    /// that are not downloaded are kept on the machine.
    pub async fn collect(&self) -> Result<()> {
        if self.may_have_stranded_results() {
            let folder = keep_on_machine(&self.record, &self.workspace).await;
            self.reporter.warn(format!("what {} wrote stays in {folder} there", self.record));
        }
        let member = self.record.member();
        // A member that never ran has no outputs, though its restored checkpoint would look like one.
        if member.lost || member.launched.is_none() {
            return Ok(());
        }
        if let Err(error) = self.download().await {
            self.workspace.keep().await.ok();
            return Err(error);
        }
        Ok(self.workspace.check_data(self.record.spec(), &self.blob_store).await?)
    }

    /// Returns whether a lost member may have finished outputs on its machine. Nothing is
    /// downloaded from a lost member, even if it had finished its work.
    fn may_have_stranded_results(&self) -> bool {
        let member = self.record.member();
        let mut exits = member.processes.iter().filter_map(|process| process.exit.as_ref());
        // A job on an unreachable machine times out by the host's clock, though it may have ended.
        let ending = self.record.job().attempts[member.attempt - 1].ending();
        let has_timed_out =
            ending.is_some_and(|it| matches!(it.reason, Some(Reason::RunLimit { .. })));
        let has_results = self.record.spec().has_outputs() && exits.any(Exit::is_success);
        member.lost && (has_results || has_timed_out)
    }

    async fn download(&self) -> Result<()> {
        let spec = self.record.spec();
        if !spec.has_outputs() {
            return Ok(());
        }
        let began = now();
        self.files.create_log_folder()?;
        let incoming = self.files.incoming_outputs();
        let download = || self.workspace.fetch_outputs(spec, &incoming);
        let warnings = self.free_space.retry(download).await?;
        for warning in warnings.into_iter().take(MAX_OUTPUT_WARNINGS) {
            self.reporter.warn(warning);
        }
        self.reporter.span(Phase::Receive, None, began, now());
        Ok(())
    }
}

/// Exempts a member's folder from clean-up, and returns where its copy of the project will stay.
async fn keep_on_machine(record: &MemberRecord, workspace: &Workspace) -> String {
    workspace.keep().await.ok();
    retired_path(&workspace.project_folder(), record.id(), record.job().submitted)
}
