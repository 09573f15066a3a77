//! Prepares a member on its machine.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use schedhost_core::{Input, Member, OnLoss, Phase, Stage, WorkspaceInfo};
use schedhost_fleet::{Inputs, Preparation, Workspace};
use tokio::{task::spawn_blocking, time::sleep};

use super::{MemberRunner, inputs};
use crate::now;

const PREDECESSOR_POLL: Duration = Duration::from_millis(100);

impl MemberRunner {
    pub async fn prepare(self) {
        let began = now();
        let prepare = async {
            let logs = self.create_log_folder()?;
            let preparation = Preparation {
                spec: &self.job.spec,
                blob_store: &self.services.blob_store,
                variables: self.variables(),
                devices: &self.member.placement.devices,
                secrets: &self.await_all_secrets().await,
                inputs: &self.inputs().await?,
                waits_for_host: self.waits_for_host(),
                logs: &logs,
                note: &|level, text| self.note(level, format!("{}: {text}", self.machine.name())),
            };
            let workspace = self.workspace().await;
            workspace.take_over(&self.await_predecessors().await?).await?;
            let workspace_info = workspace.prepare(&preparation).await?;
            anyhow::Ok(WorkspaceInfo {
                restored: self.restore_checkpoint(&workspace).await?,
                ..workspace_info
            })
        };
        let outcome = prepare.await;
        self.span(Phase::Setup, None, began, now());
        match outcome {
            Ok(workspace_info) => {
                self.services.input(Input::Prepared(self.member.id, workspace_info))
            }
            Err(error) => self.report_fault(&error),
        }
    }

    async fn inputs(&self) -> Result<Inputs> {
        if self.job.after.is_empty() || !self.job.spec.has_files() {
            return Ok(Inputs::default());
        }
        let services = self.services.clone();
        let job = self.job.clone();
        spawn_blocking(move || inputs::of(&job, &services)).await?
    }

    /// Waits until the slot's earlier members on this machine are released, and returns their
    /// workspaces. They used the folder that this member is about to use. One that was lost may
    /// still be running there, and is killed now that the machine answers.
    async fn await_predecessors(&self) -> Result<Vec<Workspace>> {
        let is_predecessor = |other: &&Member| {
            other.slot() == self.member.slot()
                && other.placement.machine == self.member.placement.machine
        };
        let mut workspaces = Vec::new();
        for member in self.job.members[..self.member.id.index].iter().filter(is_predecessor) {
            let mut stage = member.stage;
            while stage != Stage::Released {
                sleep(PREDECESSOR_POLL).await;
                let job = self.services.store.job(self.job.id)?;
                stage = job.map_or(stage, |job| job.members[member.id.index].stage);
            }
            workspaces.push(self.workspace_of(member).await);
        }
        Ok(workspaces)
    }

    /// Returns whether the member depends on the host for weights or checkpoints. A member that
    /// follows checkpoints counts only if stopping its machine would cost the job nothing.
    fn waits_for_host(&self) -> bool {
        let role = self.job.spec.role_of(self.member.slot());
        self.job.spec.local_sgd.is_some()
            || role.is_some_and(|role| role.follows_checkpoint && role.on_loss == OnLoss::Replace)
    }

    fn variables(&self) -> BTreeMap<String, String> {
        let spec = &self.job.spec;
        let placement = &self.member.placement;
        let mut variables = vec![
            ("SCHEDHOST_JOB_ID", self.job.id.to_string()),
            ("SCHEDHOST_JOB_NAME", spec.name.clone()),
            ("SCHEDHOST_ATTEMPT", self.member.attempt.to_string()),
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
        variables.extend(spec.local_sgd.map(|sgd| ("SCHEDHOST_ROUNDS", sgd.rounds.to_string())));
        variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
