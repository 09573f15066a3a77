//! Says where a member's files are: its workspace on its machine, and its downloads on the host.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use schedhost_api::views::LogKind;
use schedhost_core::{Exit, Member, MemberId};
use schedhost_fleet::{LogListener, Logs, Machine, Status, Variables, Workspace};
use schedhost_snapshot::DiskGuard;

use super::record::MemberRecord;
use crate::{JobFolder, LogGrowth, StateFolder, now};

/// Opens workspaces on a member's machine.
#[derive(Clone)]
pub(super) struct Workspaces {
    pub record: MemberRecord,
    pub machine: Arc<Machine>,
    /// The environment of the command that submitted the job, which local processes inherit.
    pub environment: Option<Arc<Variables>>,
}

impl Workspaces {
    pub async fn open(&self) -> Workspace {
        let workspace = self.open_of(self.record.member()).await;
        workspace.inheriting(self.environment.clone()).limited(self.record.spec().limits)
    }

    /// Opens the workspace of `member`, which must belong to the same job and be on this machine.
    pub async fn open_of(&self, member: &Member) -> Workspace {
        let job = self.record.job();
        let workspace = Workspace::open(self.machine.clone(), member.id, job.submitted).await;
        if let Some(workspace_info) = &member.workspace_info {
            return workspace.at(workspace_info);
        }
        let first = job.members.iter().find(|other| other.slot() == member.slot());
        workspace.in_slot_of(first.unwrap_or(member).id, job.submitted)
    }
}

/// A member's files in the state folder. Each path is worked out when it is needed, so that nothing
/// is written to a state folder that has been removed meanwhile.
#[derive(Clone)]
pub(super) struct HostFiles {
    state: StateFolder,
    member: MemberId,
    log_growth: LogGrowth,
}

impl HostFiles {
    pub fn new(state: StateFolder, member: MemberId, log_growth: LogGrowth) -> Self {
        Self { state, member, log_growth }
    }

    pub fn create_log_folder(&self) -> Result<PathBuf> {
        let folder = self.state.job(self.member.job).member_logs(self.member);
        fs::create_dir_all(&folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        Ok(folder)
    }

    pub fn logs(&self, process: usize) -> Logs {
        self.state.job(self.member.job).logs(self.member, process)
    }

    /// Returns the listener that tells clients when the member's logs of this kind grow.
    pub fn log_listener(&self, kind: LogKind) -> LogListener {
        let member = self.member;
        let log_growth = self.log_growth.clone();
        Arc::new(move |file: &Path, size: u64| {
            if let Some(log) = JobFolder::log_view(member, kind, file, size) {
                log_growth.announce(&log);
            }
        })
    }

    /// Describes the exit of a process, with the error line from its downloaded log if it failed.
    pub fn describe_exit(&self, process: usize, status: &Status) -> Exit {
        let at = now().before(status.ended.map(|ended| ended.elapsed()).unwrap_or_default());
        let has_failed = status.code != Some(0);
        let error_line = has_failed.then(|| self.logs(process).error_line()).flatten();
        Exit {
            code: status.code,
            at,
            error_line,
            follows_memory_kill: has_failed && status.follows_memory_kill,
        }
    }

    pub fn checkpoints(&self) -> PathBuf {
        self.state.job(self.member.job).checkpoints()
    }

    pub fn incoming_outputs(&self) -> PathBuf {
        self.state.job(self.member.job).incoming(self.member)
    }

    pub fn disk_guard(&self) -> DiskGuard {
        DiskGuard::at(self.state.path())
    }
}
