//! A member's record as it was when an action began, and a way to follow its later changes.

use std::{fmt, sync::Arc};

use schedhost_core::{Job, JobSpec, Member, MemberId, PlannedProcess, Role, Timestamp};
use tokio::sync::watch;

use crate::{endings, now};

#[derive(Clone)]
pub(crate) struct MemberRecord {
    job: Arc<Job>,
    index: usize,
    /// The job's latest stored record.
    updates: watch::Receiver<Arc<Job>>,
}

impl MemberRecord {
    /// Takes the job's current record from `updates`. Returns `None` if it has no such member.
    pub fn new(id: MemberId, updates: watch::Receiver<Arc<Job>>) -> Option<Self> {
        let job = updates.borrow().clone();
        job.members.get(id.index)?;
        Some(Self { job, index: id.index, updates })
    }

    pub fn job(&self) -> &Job {
        &self.job
    }

    pub fn spec(&self) -> &JobSpec {
        &self.job.spec
    }

    pub fn member(&self) -> &Member {
        &self.job.members[self.index]
    }

    pub fn id(&self) -> MemberId {
        self.member().id
    }

    pub fn role(&self) -> Option<&Role> {
        self.spec().role_of(self.member().slot())
    }

    pub fn machine_name(&self) -> &str {
        &self.member().placement.machine
    }

    pub fn process_count(&self) -> usize {
        self.member().processes.len()
    }

    pub fn plans(&self) -> Vec<&PlannedProcess> {
        self.member().processes.iter().map(|process| &process.plan).collect()
    }

    pub fn launched(&self) -> Timestamp {
        self.member().launched.unwrap_or_else(now)
    }

    /// Waits until the job's latest record meets `condition`.
    pub async fn wait_until(&self, condition: impl Fn(&Job) -> bool) {
        let is_met = self.updates.clone().wait_for(|job| condition(job)).await.is_ok();
        if !is_met {
            // The record changes no more, and this task is about to be cancelled.
            std::future::pending().await
        }
    }

    /// Waits until the user has asked for KILL.
    pub async fn wait_until_killed(&self) {
        self.wait_until(|job| endings::is_attempt_killed(job, self.member())).await;
    }

    /// Returns whether the member's attempt has been cancelled or closed by now.
    pub fn is_cancelled_or_closed(&self) -> bool {
        endings::is_attempt_cancelled_or_closed(&self.updates.borrow(), self.member())
    }
}

impl fmt::Display for MemberRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.member().fmt(f)
    }
}
