//! The work done for one member: preparing it, running it and stopping it. Each is a task that
//! may be cancelled at any point, and repeated by a later host.

mod checkpoint;
mod external;
mod inputs;
mod messages;
mod metering;
mod prepare;
mod room;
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

/// A member, and its job's record at the time of the action.
pub(crate) struct MemberRunner {
    pub services: Arc<Services>,
    pub machine: Arc<Machine>,
    pub job: Arc<Job>,
    pub member: Member,
    pub secrets: watch::Receiver<Secrets>,
    pub environment: Option<Arc<Variables>>,
}

impl MemberRunner {
    fn exited(&self, index: usize, status: &Status) {
        // How a delegated job has ended is for its engine to say.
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

    /// By the latest record, since a signal may come while a task is under way.
    fn attempt_now(&self) -> Option<Attempt> {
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

    async fn all_secrets(&self) -> Secrets {
        let mut secrets = self.secrets.clone();
        while !self.missing_secrets().is_empty() {
            if secrets.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
        secrets.borrow().clone()
    }

    /// A log may hold any of the job's secrets, so it is downloaded only if they are all known.
    fn can_mask_logs(&self) -> bool {
        self.missing_secrets().is_empty()
    }

    /// Text from the machine that is about to be stored: one line, without the job's secrets.
    fn masked(&self, text: &str) -> String {
        one_line(&Mask::of(&self.secrets.borrow()).text(text), MAX_TEXT_CHARS)
    }

    async fn workspace(&self) -> Workspace {
        self.workspace_of(&self.member)
            .await
            .inheriting(self.environment.clone())
            .limited(self.job.spec.limits)
    }

    /// For a member of this job on this machine.
    async fn workspace_of(&self, member: &Member) -> Workspace {
        let workspace = Workspace::open(self.machine.clone(), member.id, self.job.submitted).await;
        if let Some(workspace_info) = &member.workspace_info {
            return workspace.at(workspace_info);
        }
        let first = self.job.members.iter().find(|other| other.slot() == member.slot());
        workspace.in_slot_of(first.unwrap_or(member).id, self.job.submitted)
    }

    /// One of its processes, and the host's copy of its logs.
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

    fn fault(&self, error: &anyhow::Error) {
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
