//! Tracks which jobs wait for which other jobs to succeed.

use std::collections::{BTreeMap, BTreeSet};

use crate::JobId;

#[derive(Default)]
pub(super) struct Dependencies {
    /// For each job, the jobs that wait for it.
    dependents: BTreeMap<JobId, BTreeSet<JobId>>,
    /// For each job, the jobs that it still waits for. No set is empty.
    unmet: BTreeMap<JobId, BTreeSet<JobId>>,
}

impl Dependencies {
    pub fn add(&mut self, job: JobId, dependency: JobId) {
        self.dependents.entry(dependency).or_default().insert(job);
        self.unmet.entry(job).or_default().insert(dependency);
    }

    pub fn unmet(&self, job: JobId) -> Option<&BTreeSet<JobId>> {
        self.unmet.get(&job)
    }

    /// Removes and returns the jobs that wait for a job that has ended.
    pub fn take_dependents(&mut self, job: JobId) -> BTreeSet<JobId> {
        self.dependents.remove(&job).unwrap_or_default()
    }

    /// Records that a job's dependency has succeeded, and returns whether it was the job's last.
    pub fn mark_met(&mut self, job: JobId, dependency: JobId) -> bool {
        let Some(unmet) = self.unmet.get_mut(&job) else { return false };
        unmet.remove(&dependency);
        let was_last = unmet.is_empty();
        if was_last {
            self.unmet.remove(&job);
        }
        was_last
    }

    pub fn forget(&mut self, job: JobId) {
        self.unmet.remove(&job);
    }
}
