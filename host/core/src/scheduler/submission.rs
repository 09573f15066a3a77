//! Turns a batch of submissions into job records.

use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::job_table::JobTable;
use crate::{Job, JobId, JobSpec, Metrics, Sweep, Timestamp, Training};

/// One entry of a project: a job, or the jobs of a sweep.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Submission {
    pub specs: Vec<JobSpec>,
    pub max_parallel: Option<u32>,
    pub after: Vec<Dependency>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Dependency {
    Job(JobId),
    /// All the jobs of an earlier submission in the same batch.
    Earlier(usize),
}

/// Returns the batch's jobs in order, with ids from `table`. They are not yet in the table.
pub(super) fn create_jobs(
    table: &mut JobTable,
    submissions: Vec<Submission>,
    now: Timestamp,
) -> Vec<Job> {
    let batch = table.next_id();
    let mut jobs = Vec::new();
    let mut ids_by_submission: Vec<Vec<JobId>> = Vec::new();
    for Submission { specs, max_parallel, after } in submissions {
        let after = after.into_iter().flat_map(|dependency| match dependency {
            Dependency::Job(id) => vec![id],
            Dependency::Earlier(index) => ids_by_submission.get(index).cloned().unwrap_or_default(),
        });
        let after = after.collect_vec();
        let first = table.next_id();
        let mut ids = Vec::new();
        for spec in specs {
            let id = table.allocate_id();
            ids.push(id);
            jobs.push(Job {
                id,
                batch,
                sweep: (!spec.matrix.is_empty()).then_some(Sweep { first, max_parallel }),
                spec: Arc::new(spec),
                after: after.clone(),
                submitted: now,
                queued: now,
                is_admitted: false,
                retries_used: 0,
                attempts: Vec::new(),
                members: Vec::new(),
                rentals: Vec::new(),
                training: Training::default(),
                metrics: Metrics::new(),
                reporters: Default::default(),
                ending: None,
            });
        }
        ids_by_submission.push(ids);
    }
    jobs
}
