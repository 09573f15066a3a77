//! Holds the records of the jobs that are not finalized, and tracks which of them have changed.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Attempt, Job, JobId, Member, MemberId, dirty_set::DirtySet};

#[derive(Default)]
pub(super) struct JobTable {
    last_id: u64,
    jobs: BTreeMap<JobId, Job>,
    pub changes: JobChanges,
}

#[derive(Default)]
pub(super) struct JobChanges {
    /// The jobs whose latest record is not yet stored.
    unsaved: BTreeSet<JobId>,
    /// The jobs whose latest state has not been sent to the policies.
    pub unsent: DirtySet<JobId>,
}

impl JobChanges {
    /// Marks a job to be stored and sent to the policies.
    pub fn mark(&mut self, id: JobId) {
        self.unsaved.insert(id);
        self.unsent.insert(id);
    }
}

impl JobTable {
    /// Creates a table whose next job is numbered after `last_id`.
    pub fn new(last_id: u64) -> Self {
        Self { last_id, ..Self::default() }
    }

    /// Returns the id that the next job will get.
    pub fn next_id(&self) -> JobId {
        JobId(self.last_id + 1)
    }

    pub fn allocate_id(&mut self) -> JobId {
        self.last_id += 1;
        JobId(self.last_id)
    }

    /// Adds a job, or replaces its record. The job is not marked to be stored.
    pub fn insert(&mut self, job: Job) {
        self.changes.unsent.insert(job.id);
        self.jobs.insert(job.id, job);
    }

    pub fn get(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values()
    }

    pub fn member(&self, id: MemberId) -> Option<&Member> {
        self.get(id.job)?.members.get(id.index)
    }

    /// Returns the job for changing, and marks it to be stored and sent to the policies.
    pub fn edit(&mut self, id: JobId) -> Option<&mut Job> {
        let (job, changes) = self.get_with_changes(id)?;
        changes.mark(id);
        Some(job)
    }

    /// Is like [`edit`](Self::edit), but returns the job's open attempt.
    pub fn edit_attempt(&mut self, id: JobId) -> Option<&mut Attempt> {
        self.edit(id)?.open_attempt_mut()
    }

    /// Returns the job to a caller that marks it only if it changes.
    pub fn get_with_changes(&mut self, id: JobId) -> Option<(&mut Job, &mut JobChanges)> {
        Some((self.jobs.get_mut(&id)?, &mut self.changes))
    }

    pub fn unsaved(&self) -> impl Iterator<Item = &Job> {
        self.changes.unsaved.iter().filter_map(|&id| self.get(id))
    }

    /// Counts every record as stored. The finalized jobs are removed, and their ids are returned.
    pub fn mark_saved(&mut self) -> BTreeSet<JobId> {
        let mut finalized = std::mem::take(&mut self.changes.unsaved);
        finalized.retain(|&id| self.get(id).is_some_and(Job::is_finalized));
        for id in &finalized {
            self.jobs.remove(id);
        }
        finalized
    }
}
