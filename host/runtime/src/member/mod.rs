//! The work done for one member: preparing it, running it and stopping it. Each of these is a task
//! that may be cancelled at any point, and repeated by a later daemon.

mod checkpoint;
mod external;
mod free_space;
mod inputs;
mod messages;
mod metrics_collector;
mod prepare;
mod run;
mod stop;
mod worker;

use std::{fs, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
pub(crate) use external::SharedStatusQueries;
use schedhost_core::{
    Attempt, Exit, Input, Job, Level, Member, Phase, PlannedProcess, Span, Timestamp, one_line,
};
use schedhost_fleet::{Logs, Machine, Mask, Process, Secrets, Status, Variables, Workspace};
use tokio::sync::watch;
pub(crate) use worker::RoundRequest;

use crate::{JobFolder, engine::Services, now};

const MAX_TEXT_CHARS: usize = 2000;

/// Carries out one action for a member, using the job's record from the time of that action.
pub(crate) struct MemberRunner {
    pub services: Arc<Services>,
    pub machine: Arc<Machine>,
    pub job: Arc<Job>,
    pub member: Member,
    pub secrets: watch::Receiver<Secrets>,
    pub environment: Option<Arc<Variables>>,
}

impl MemberRunner {
    fn report_exit(&self, index: usize, status: &Status) {
        // Only the external scheduler can say how a delegated job has ended.
        if self.external_job().is_some() {
            return;
        }
        let at = now().before(status.ended.map(|ended| ended.elapsed()).unwrap_or_default());
        if self.job.spec.local_sgd.is_none() && self.member.processes[index].exit.is_none() {
            self.span(Phase::Train, None, self.launched(), at);
        }
        let logs = self.folder().logs(self.member.id, index);
        let error_line = (status.code != Some(0)).then(|| logs.error_line()).flatten();
        let exit = Exit { code: status.code, at, error_line };
        self.services.input(Input::Exited { member: self.member.id, process: index, exit });
    }

    /// Reads the member's attempt from the store, because a signal may have changed the attempt
    /// since this task started.
    fn load_attempt(&self) -> Option<Attempt> {
        self.services
            .store
            .job(self.job.id)
            .ok()??
            .attempts
            .into_iter()
            .nth(self.member.attempt - 1)
    }

    fn missing_secrets(&self) -> Vec<String> {
        let known = self.secrets.borrow();
        self.job.spec.secrets.iter().filter(|name| !known.contains_key(*name)).cloned().collect()
    }

    async fn await_all_secrets(&self) -> Secrets {
        let mut secrets = self.secrets.clone();
        while !self.missing_secrets().is_empty() {
            if secrets.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
        secrets.borrow().clone()
    }

    /// Returns whether all of the job's secrets are known. A log may hold any of them, so it is
    /// downloaded only then.
    fn can_mask_logs(&self) -> bool {
        self.missing_secrets().is_empty()
    }

    /// Prepares text from the machine to be stored, as one line without the job's secrets.
    fn masked(&self, text: &str) -> String {
        one_line(&Mask::of(&self.secrets.borrow()).text(text), MAX_TEXT_CHARS)
    }

    async fn workspace(&self) -> Workspace {
        self.workspace_of(&self.member)
            .await
            .inheriting(self.environment.clone())
            .limited(self.job.spec.limits)
    }

    /// Opens the workspace of `member`, which must belong to this job and be on this machine.
    async fn workspace_of(&self, member: &Member) -> Workspace {
        let workspace = Workspace::open(self.machine.clone(), member.id, self.job.submitted).await;
        if let Some(workspace_info) = &member.workspace_info {
            return workspace.at(workspace_info);
        }
        let first = self.job.members.iter().find(|other| other.slot() == member.slot());
        workspace.in_slot_of(first.unwrap_or(member).id, self.job.submitted)
    }

    /// Returns one of the member's processes, and the host's copy of that process's logs.
    fn process(&self, workspace: &Workspace, index: usize) -> (Process, Logs) {
        let process = workspace.process(index).masking(&self.secrets.borrow());
        (process, self.folder().logs(self.member.id, index))
    }

    fn plans(&self) -> Vec<&PlannedProcess> {
        self.member.processes.iter().map(|process| &process.plan).collect()
    }

    fn folder(&self) -> JobFolder {
        self.services.state.job(self.job.id)
    }

    fn create_log_folder(&self) -> Result<PathBuf> {
        let folder = self.folder().member_logs(self.member.id);
        fs::create_dir_all(&folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        Ok(folder)
    }

    fn launched(&self) -> Timestamp {
        self.member.launched.unwrap_or_else(now)
    }

    fn report_fault(&self, error: &anyhow::Error) {
        let exit_code =
            error.downcast_ref::<schedhost_fleet::Error>().and_then(|error| error.exit_code);
        let reason = self.masked(&format!("{error:#}"));
        self.services.input(Input::Faulted { member: self.member.id, reason, exit_code });
    }

    fn note(&self, level: Level, text: String) {
        self.services.note(self.job.id, level, self.masked(&text));
    }

    fn span(&self, phase: Phase, round: Option<u32>, start: Timestamp, end: Timestamp) {
        self.services.span(Span {
            member: self.member.id,
            phase,
            round,
            start,
            end: end.max(start),
        });
    }
}
