//! Handles the submission of jobs, their dependencies, the limit on waiting, and their end.

use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{JobEntry, Scheduler, Timer, renting::Renting};
use crate::{
    Ending, Job, JobId, JobSpec, Level, Metrics, State, Sweep, Training, format_duration,
    rounds::Coordinator,
};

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

impl Scheduler {
    /// Queues a batch. `finalized_state` looks up a job that the scheduler no longer holds.
    pub fn submit(
        &mut self,
        submissions: Vec<Submission>,
        finalized_state: impl Fn(JobId) -> Option<State>,
    ) -> Vec<JobId> {
        let mut ids: Vec<Vec<JobId>> = Vec::new();
        let batch = JobId(self.last_id + 1);
        for Submission { specs, max_parallel, after } in submissions {
            let after = after.into_iter().flat_map(|dependency| match dependency {
                Dependency::Job(id) => vec![id],
                Dependency::Earlier(index) => ids.get(index).cloned().unwrap_or_default(),
            });
            let after = after.collect_vec();
            let first = JobId(self.last_id + 1);
            let submit_one = |spec: JobSpec| {
                self.last_id += 1;
                let id = JobId(self.last_id);
                let job = Job {
                    id,
                    batch,
                    sweep: (!spec.matrix.is_empty()).then_some(Sweep { first, max_parallel }),
                    spec: Arc::new(spec),
                    after: after.clone(),
                    submitted: self.now,
                    queued: self.now,
                    is_admitted: false,
                    retries_used: 0,
                    attempts: Vec::new(),
                    members: Vec::new(),
                    rentals: Vec::new(),
                    training: Training::default(),
                    metrics: Metrics::new(),
                    reporters: Default::default(),
                    ending: None,
                };
                self.unsaved.insert(id);
                self.add_job(job, &finalized_state);
                id
            };
            ids.push(specs.into_iter().map(submit_one).collect());
        }
        let ids = ids.concat();
        self.expedite_searches(&ids);
        ids
    }

    /// Searches for offers without delay, because a user is waiting to see these jobs start. Only
    /// the first job that may rent is favoured, so that a sweep over many markets stays within the
    /// limits on searches.
    fn expedite_searches(&mut self, ids: &[JobId]) {
        let mut markets = ids.iter().filter_map(|id| Some(&self.jobs.get(id)?.renting.markets));
        if let Some(markets) = markets.find(|markets| !markets.is_empty()) {
            self.provisioner.markets.expedite(markets);
        }
    }

    /// Queues a failed or cancelled job again, under its own id. Any other job is left alone.
    pub fn resume(&mut self, stored: Job, finalized_state: impl Fn(JobId) -> Option<State>) {
        let id = stored.id;
        let job = self.job(id).cloned().unwrap_or(stored);
        if matches!(job.state(), State::Failed | State::Cancelled) {
            self.unsaved.insert(id);
            self.note(id, Level::Info, "resumed, with its files as they were submitted".into());
            let job =
                Job { ending: None, queued: self.now, is_admitted: false, retries_used: 0, ..job };
            self.add_job(job, finalized_state);
            self.expedite_searches(&[id]);
        }
    }

    /// Adds a job's record to the scheduler. A dependency counts as met if the scheduler does not
    /// hold it and `finalized_state` does not know it.
    pub(super) fn add_job(&mut self, job: Job, finalized_state: impl Fn(JobId) -> Option<State>) {
        let id = job.id;
        let state_of = |other| self.job(other).map(Job::state).or_else(|| finalized_state(other));
        let unmet = (job.after.iter())
            .filter(|_| job.state() == State::Queued)
            .filter_map(|&other| Some((other, state_of(other)?)))
            .filter(|(_, state)| *state != State::Succeeded)
            .collect_vec();
        for (other, _) in &unmet {
            self.dependents.entry(*other).or_default().insert(id);
        }
        if job.state() == State::Running {
            // A queued job that was restored earlier may have taken this job's place in the sweep.
            for other in self.sweeps.reenter(&job).into_iter().rev() {
                if let Some(JobEntry { job, .. }) = self.jobs.get(&other)
                    && job.state() == State::Queued
                {
                    self.sweeps.leave(job);
                    self.review(other);
                }
            }
        }
        let roles = job.spec.roles.iter().filter(|_| job.spec.may_rent());
        let markets = roles
            .map(|role| self.provisioner.markets.register_role(role, job.spec.traffic()))
            .collect();
        let entry = JobEntry {
            renting: Renting { markets, ..Renting::default() },
            coordinator: Coordinator::new(&job),
            job,
            awaiting: unmet.iter().map(|(other, _)| *other).collect(),
            missing_secrets: Vec::new(),
            offered: false,
            explanation: None,
            gathering: false,
        };
        self.jobs.insert(id, entry);
        self.dirty_jobs.insert(id);
        match unmet.into_iter().find(|(_, state)| state.has_ended()) {
            Some((other, state)) => {
                self.end_job(id, self.cancellation_for_dependency(other, state))
            }
            None => self.begin_wait(id),
        }
    }

    /// Sets the `max_wait` timer of a queued job, and checks whether the job can be offered.
    pub(super) fn begin_wait(&mut self, id: JobId) {
        if let Some(job) = self.job(id)
            && let Some(limit) = job.spec.max_wait
        {
            self.timers.insert((job.queued + limit, Timer::WaitLimit(id)));
        }
        self.review(id);
    }

    pub(super) fn enforce_wait_limit(&mut self, id: JobId) {
        if let Some(JobEntry { job, awaiting, .. }) = self.jobs.get(&id)
            && let Some(limit) = job.spec.max_wait
            && (job.state() == State::Queued && awaiting.is_empty())
            && job.queued + limit <= self.now
        {
            let why = self.why_waiting(id).unwrap_or_default();
            let reason =
                format!("not started within its max_wait of {} (it {why})", format_duration(limit));
            self.end_job(id, Ending::failure(self.now, reason));
        }
    }

    /// Ends a job that has no open attempt, and unblocks or cancels the jobs that depend on it.
    pub(super) fn end_job(&mut self, id: JobId, ending: Ending) {
        // This uses a list instead of recursion, since a chain of dependents may be long.
        let mut endings = vec![(id, ending)];
        while let Some((id, ending)) = endings.pop() {
            let state = ending.state;
            let Some(entry) = self.edit(id).filter(|entry| entry.job.ending.is_none()) else {
                continue;
            };
            entry.offered = false;
            entry.job.ending = Some(ending);
            self.leave_sweep(id);
            for dependent in self.dependents.remove(&id).unwrap_or_default() {
                if state == State::Succeeded {
                    self.dependency_met(dependent, id);
                } else {
                    endings.push((dependent, self.cancellation_for_dependency(id, state)));
                }
            }
        }
    }

    fn dependency_met(&mut self, id: JobId, dependency: JobId) {
        let now = self.now;
        let Some(JobEntry { awaiting, .. }) = self.jobs.get_mut(&id) else { return };
        let was_awaited = awaiting.remove(&dependency);
        // Only the last dependency changes the record, which saves thousands of writes when a job
        // comes after a large sweep.
        if was_awaited
            && awaiting.is_empty()
            && let Some(entry) = self.edit(id)
        {
            entry.job.queued = now;
            self.begin_wait(id);
        }
    }

    fn cancellation_for_dependency(&self, dependency: JobId, state: State) -> Ending {
        let how = if state == State::Failed { "failed" } else { "was cancelled" };
        Ending::cancellation(self.now, format!("job {dependency}, which it comes after, {how}"))
    }
}
