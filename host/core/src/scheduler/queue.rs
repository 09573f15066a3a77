//! Jobs coming and going: submission, dependencies, the limit on waiting, and their end.

use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Entry, Scheduler, Timer, renting::Renting};
use crate::{
    Ending, Job, JobId, JobSpec, Level, Metrics, State, Sweep, Training, brief, rounds::Coordinator,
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
    /// Queues a batch. `settled` gives the state of a job that the scheduler no longer holds.
    pub fn submit(
        &mut self,
        submissions: Vec<Submission>,
        settled: impl Fn(JobId) -> Option<State>,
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
                self.admit(job, &settled);
                id
            };
            ids.push(specs.into_iter().map(submit_one).collect());
        }
        let ids = ids.concat();
        self.expedite_searches(&ids);
        ids
    }

    /// Somebody is waiting to see these jobs start. Only the first that may rent is favoured, so
    /// that a sweep over many markets stays within the limits on searches.
    fn expedite_searches(&mut self, ids: &[JobId]) {
        let mut markets = ids.iter().filter_map(|id| Some(&self.jobs.get(id)?.renting.markets));
        if let Some(markets) = markets.find(|markets| !markets.is_empty()) {
            self.provisioner.markets.expedite(markets);
        }
    }

    /// Queues a failed or cancelled job again, under its own id. Any other is left alone.
    pub fn resume(&mut self, stored: Job, settled: impl Fn(JobId) -> Option<State>) {
        let id = stored.id;
        let job = self.job(id).cloned().unwrap_or(stored);
        if matches!(job.state(), State::Failed | State::Cancelled) {
            self.unsaved.insert(id);
            self.note(id, Level::Info, "resumed, with its files as they were submitted".into());
            let job =
                Job { ending: None, queued: self.now, is_admitted: false, retries_used: 0, ..job };
            self.admit(job, settled);
            self.expedite_searches(&[id]);
        }
    }

    /// Takes in a record. A dependency that is neither held nor `settled` counts as met.
    pub(super) fn admit(&mut self, job: Job, settled: impl Fn(JobId) -> Option<State>) {
        let id = job.id;
        let state_of = |other| self.job(other).map(Job::state).or_else(|| settled(other));
        let unmet = (job.after.iter())
            .filter(|_| job.state() == State::Queued)
            .filter_map(|&other| Some((other, state_of(other)?)))
            .filter(|(_, state)| *state != State::Succeeded)
            .collect_vec();
        for (other, _) in &unmet {
            self.dependents.entry(*other).or_default().insert(id);
        }
        if job.state() == State::Running {
            // A queued job that was restored before it may have been given its place.
            for other in self.sweeps.reenter(&job).into_iter().rev() {
                if let Some(Entry { job, .. }) = self.jobs.get(&other)
                    && job.state() == State::Queued
                {
                    self.sweeps.leave(job);
                    self.review(other);
                }
            }
        }
        let roles = job.spec.roles.iter().filter(|_| job.spec.may_rent());
        let markets =
            roles.map(|role| self.provisioner.markets.of(role, job.spec.traffic())).collect();
        let entry = Entry {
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
        self.untold.insert(id);
        match unmet.into_iter().find(|(_, state)| state.has_ended()) {
            Some((other, state)) => self.end_job(id, self.abandoned_by(other, state)),
            None => self.begin_wait(id),
        }
    }

    /// Starts the clock of a job that is queued, and sees whether it can be offered.
    pub(super) fn begin_wait(&mut self, id: JobId) {
        if let Some(job) = self.job(id)
            && let Some(limit) = job.spec.max_wait
        {
            self.timers.insert((job.queued + limit, Timer::WaitLimit(id)));
        }
        self.review(id);
    }

    pub(super) fn enforce_wait_limit(&mut self, id: JobId) {
        if let Some(Entry { job, awaiting, .. }) = self.jobs.get(&id)
            && let Some(limit) = job.spec.max_wait
            && (job.state() == State::Queued && awaiting.is_empty())
            && job.queued + limit <= self.now
        {
            let why = self.why_waiting(id).unwrap_or_default();
            let reason = format!("not started within its max_wait of {} (it {why})", brief(limit));
            self.end_job(id, Ending::failure(self.now, reason));
        }
    }

    /// Ends a job that has no open attempt, and passes the news to those that wait for it.
    pub(super) fn end_job(&mut self, id: JobId, ending: Ending) {
        // A list instead of recursion, since a chain of dependents may be long.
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
                    endings.push((dependent, self.abandoned_by(id, state)));
                }
            }
        }
    }

    fn dependency_met(&mut self, id: JobId, dependency: JobId) {
        let now = self.now;
        // Only the last one changes the record, which matters after a sweep of thousands.
        if let Some(Entry { awaiting, .. }) = self.jobs.get_mut(&id)
            && (awaiting.remove(&dependency) && awaiting.is_empty())
            && let Some(entry) = self.edit(id)
        {
            entry.job.queued = now;
            self.begin_wait(id);
        }
    }

    fn abandoned_by(&self, dependency: JobId, state: State) -> Ending {
        let how = if state == State::Failed { "failed" } else { "was cancelled" };
        Ending::cancellation(self.now, format!("job {dependency}, which it comes after, {how}"))
    }
}
