//! Bundles the three parts that all the others work on: the jobs, the machines and the outbox.

use itertools::Itertools;

use super::{cluster::Cluster, job_handle::JobHandle, job_table::JobTable, outbox::Outbox};
use crate::{JobId, Member, Timestamp};

#[derive(Default)]
pub(super) struct Context {
    pub jobs: JobTable,
    pub cluster: Cluster,
    pub outbox: Outbox,
}

impl Context {
    pub fn now(&self) -> Timestamp {
        self.outbox.now()
    }

    pub fn handle(&mut self, id: JobId) -> Option<JobHandle<'_>> {
        let (job, changes) = self.jobs.get_with_changes(id)?;
        Some(JobHandle::new(job, changes, &self.cluster, &mut self.outbox))
    }

    /// Returns the members on a machine that their jobs still wait for.
    pub fn members_on<'a>(&'a self, machine: &'a str) -> impl Iterator<Item = &'a Member> {
        let members = self.cluster.members_on(machine).filter_map(|id| self.jobs.member(id));
        members.filter(|member| member.is_present())
    }

    pub fn has_members_on(&self, machine: &str) -> bool {
        self.members_on(machine).next().is_some()
    }

    pub fn jobs_on(&self, machine: &str) -> Vec<JobId> {
        self.members_on(machine).map(|member| member.id.job).dedup().collect()
    }
}
