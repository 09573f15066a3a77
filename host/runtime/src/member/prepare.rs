//! Prepares a member on its machine.

use std::collections::BTreeMap;

use anyhow::Result;
use schedhost_api::views::LogKind;
use schedhost_core::{Input, Job, Member, OnLoss, Phase, Stage, WorkspaceInfo};
use schedhost_fleet::{Preparation, Workspace};
use schedhost_snapshot::BlobStore;

use super::{
    checkpoint::Checkpoints,
    files::{HostFiles, Workspaces},
    gpu_claim,
    inputs::InputFinder,
    record::MemberRecord,
    reporter::Reporter,
    secrets::JobSecrets,
};
use crate::now;

pub(super) struct Preparer<'a> {
    pub record: &'a MemberRecord,
    pub workspaces: &'a Workspaces,
    pub files: &'a HostFiles,
    pub secrets: &'a JobSecrets,
    pub blob_store: &'a BlobStore,
    pub input_finder: &'a InputFinder,
    pub reporter: &'a Reporter,
}

impl Preparer<'_> {
    /// Sets up the member's workspace, restores its checkpoint there, and reports the outcome.
    pub async fn prepare(&self, checkpoints_in: impl FnOnce(&Workspace) -> Checkpoints) {
        let began = now();
        let outcome = async {
            let (workspace, workspace_info) = self.set_up_workspace().await?;
            let restored = checkpoints_in(&workspace).restore().await?;
            anyhow::Ok(WorkspaceInfo { restored, ..workspace_info })
        };
        let outcome = outcome.await;
        self.reporter.span(Phase::Setup, None, began, now());
        match outcome {
            Ok(info) => self.reporter.input(Input::Prepared(self.record.id(), info)),
            Err(error) => self.reporter.fault(&error),
        }
    }

    async fn set_up_workspace(&self) -> Result<(Workspace, WorkspaceInfo)> {
        let logs = self.files.create_log_folder()?;
        let machine = self.record.machine_name();
        let log_listener = self.files.log_listener(LogKind::Setup);
        let preparation = Preparation {
            spec: self.record.spec(),
            blob_store: self.blob_store,
            variables: self.variables(),
            devices: &self.record.member().placement.devices,
            secrets: &self.secrets.wait_for_all().await,
            inputs: &self.input_finder.find(self.record).await?,
            waits_for_host: self.waits_for_host(),
            logs: &logs,
            log_listener: Some(&log_listener),
            note: &|level, text| self.reporter.note(level, format!("{machine}: {text}")),
        };
        let workspace = self.workspaces.open().await;
        gpu_claim::claim_for_setup(self.record, &workspace, self.reporter).await?;
        workspace.take_over(&self.wait_for_predecessors().await).await?;
        let workspace_info = workspace.prepare(&preparation).await?;
        Ok((workspace, workspace_info))
    }

    /// Waits until the slot's earlier members on this machine are released, and returns their
    /// workspaces. They used the folder that this member is about to use. One that was lost may
    /// still be running there, and is killed now that the machine answers.
    async fn wait_for_predecessors(&self) -> Vec<Workspace> {
        let is_predecessor = |other: &&Member| {
            other.slot() == self.record.member().slot()
                && other.placement.machine == self.record.member().placement.machine
        };
        let mut workspaces = Vec::new();
        for member in
            self.record.job().members[..self.record.id().index].iter().filter(is_predecessor)
        {
            let is_released = |job: &Job| job.members[member.id.index].stage == Stage::Released;
            self.record.wait_until(is_released).await;
            workspaces.push(self.workspaces.open_of(member).await);
        }
        workspaces
    }

    /// Returns whether the member depends on the host for weights or checkpoints. A member that
    /// follows checkpoints counts only if stopping its machine would cost the job nothing.
    fn waits_for_host(&self) -> bool {
        let role = self.record.role();
        self.record.spec().local_sgd.is_some()
            || role.is_some_and(|role| role.follows_checkpoint && role.on_loss == OnLoss::Replace)
    }

    fn variables(&self) -> BTreeMap<String, String> {
        let spec = self.record.spec();
        let placement = &self.record.member().placement;
        let mut variables = vec![
            ("SCHEDHOST_JOB_ID", self.record.job().id.to_string()),
            ("SCHEDHOST_JOB_NAME", spec.name.clone()),
            (
                "SCHEDHOST_ATTEMPT",
                self.record.job().run_number(self.record.member().attempt).to_string(),
            ),
            ("SCHEDHOST_MACHINE", placement.machine.clone()),
            ("SCHEDHOST_RANK", placement.slot.to_string()),
            ("SCHEDHOST_WORLD_SIZE", spec.slot_count().to_string()),
            ("SCHEDHOST_GPUS", placement.devices.len().to_string()),
        ];
        if let Some((role, index)) = spec.role_and_index_of(placement.slot) {
            variables.push(("SCHEDHOST_ROLE", role.name.clone()));
            variables.push(("SCHEDHOST_ROLE_INDEX", index.to_string()));
            variables.push(("SCHEDHOST_ROLE_SIZE", role.slots.to_string()));
        }
        if let Some(revision) = &spec.revision {
            variables.push(("SCHEDHOST_GIT_COMMIT", revision.commit.clone()));
            variables.push(("SCHEDHOST_GIT_DIRTY", u8::from(revision.dirty).to_string()));
        }
        if let Some(sgd) = spec.local_sgd {
            variables.push(("SCHEDHOST_ROUNDS", sgd.rounds.to_string()));
            variables.extend(sgd.local_steps.map(|it| ("SCHEDHOST_LOCAL_STEPS", it.to_string())));
        }
        variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
