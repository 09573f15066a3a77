//! From submission until a job is offered to the policy, and from its ending onwards.

use std::{collections::BTreeSet, sync::Arc};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Entry, Scheduler, Timer};
use crate::{
    Ending, Job, JobId, JobSpec, Level, Link, Metrics, Stage, State, Sweep, Training, WHOLE, brief,
    ledger::Devices, rounds::Coordinator,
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

/// Keeps a sweep within its cap.
#[derive(Default)]
pub(super) struct SweepGate {
    /// Offered or running.
    inside: BTreeSet<JobId>,
    outside: BTreeSet<JobId>,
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
                    vetted: false,
                    retries_used: 0,
                    attempts: Vec::new(),
                    members: Vec::new(),
                    training: Training::default(),
                    metrics: Metrics::new(),
                    ending: None,
                };
                self.unsaved.insert(id);
                self.admit(job, &settled);
                id
            };
            ids.push(specs.into_iter().map(submit_one).collect());
        }
        ids.concat()
    }

    /// Queues a failed or cancelled job again, under its own id. Any other is left alone.
    pub fn resume(&mut self, stored: Job, settled: impl Fn(JobId) -> Option<State>) {
        let id = stored.id;
        let job = self.job(id).cloned().unwrap_or(stored);
        if matches!(job.state(), State::Failed | State::Cancelled) {
            self.unsaved.insert(id);
            self.note(id, Level::Info, "resumed".into());
            let job = Job { ending: None, queued: self.now, vetted: false, retries_used: 0, ..job };
            self.admit(job, settled);
        }
    }

    /// Why a job, or one of its slots, is not running.
    pub fn why_waiting(&self, id: JobId) -> Option<String> {
        let entry @ Entry { job, .. } = self.jobs.get(&id)?;
        let vacant = job.vacant_slots();
        let is_preparing = job.active_members().any(|member| member.stage == Stage::Preparing);
        let why = if vacant.is_empty() && (entry.missing_secrets.is_empty() || !is_preparing) {
            return None;
        } else if !entry.awaiting.is_empty() {
            format!("waits for job {} to succeed", entry.awaiting.iter().join(", "))
        } else if !entry.missing_secrets.is_empty() {
            let names = entry.missing_secrets.join(", ");
            format!("waits for the secret {names}; set it, and run `schedhost resume {id}`")
        } else if job.state() == State::Running {
            format!("waits for room to replace worker {}", vacant.iter().join(", "))
        } else if !job.vetted || !self.ledger.could_hold(&job.spec, Devices::All) {
            format!("waits for a machine: {}", self.describe_candidates(&job.spec))
        } else if entry.offered {
            entry.explanation.clone().unwrap_or_else(|| "waits for its turn".into())
        } else if !self.ledger.could_hold(&job.spec, Devices::NotForeign) {
            "waits for a GPU".into()
        } else {
            let cap = job.sweep.as_ref().and_then(|sweep| sweep.max_parallel).unwrap_or_default();
            format!("waits its turn in a sweep that runs {cap} at a time")
        };
        Some([why].into_iter().chain(self.foreign_devices(&job.spec)).join("; "))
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
        if let (State::Running, Some(sweep)) = (job.state(), &job.sweep) {
            self.sweeps.entry(sweep.first).or_default().inside.insert(id);
        }
        let entry = Entry {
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

    pub(super) fn secrets_missing(&mut self, id: JobId, names: Vec<String>) {
        if let Some(entry) = self.jobs.get_mut(&id) {
            entry.missing_secrets = names;
            self.untold.insert(id);
            self.review(id);
        }
    }

    pub(super) fn review_queue(&mut self) {
        for id in self.jobs.keys().copied().collect_vec() {
            self.review(id);
        }
    }

    /// Offers a queued job to the policy, or withdraws it. A job that could not start even on an
    /// idle fleet is withheld, so that it holds up no other.
    fn review(&mut self, id: JobId) {
        if self.job(id).is_some_and(|job| job.state() == State::Queued && !job.vetted) {
            self.vet(id);
        }
        let Some(entry) = self.jobs.get_mut(&id) else { return };
        if entry.job.state() != State::Queued {
            return;
        }
        let mut ready = entry.job.vetted
            && entry.awaiting.is_empty()
            && entry.missing_secrets.is_empty()
            && self.ledger.could_hold(&entry.job.spec, Devices::NotForeign);
        let mut made_room = false;
        if let Some(Sweep { first, max_parallel: Some(cap) }) = entry.job.sweep {
            let gate = self.sweeps.entry(first).or_default();
            gate.outside.remove(&id);
            made_room = gate.inside.remove(&id) && !ready;
            if ready {
                ready = gate.inside.len() < cap as usize;
                if ready { &mut gate.inside } else { &mut gate.outside }.insert(id);
            }
        }
        if std::mem::replace(&mut entry.offered, ready) != ready {
            self.untold.insert(id);
        }
        if made_room {
            self.let_sibling_in(id);
        }
    }

    fn let_sibling_in(&mut self, id: JobId) {
        let gate = self.job(id).and_then(|job| self.sweeps.get(&job.sweep.as_ref()?.first));
        if let Some(&next) = gate.and_then(|gate| gate.outside.first()) {
            self.review(next);
        }
    }

    /// Accepts a new job as soon as the fleet is seen to hold it, and fails it once every machine
    /// has answered and it does not.
    fn vet(&mut self, id: JobId) {
        let Some(spec) = self.job(id).map(|job| job.spec.clone()) else { return };
        let links = || self.ledger.candidates(&spec).map(|machine| &machine.link);
        let fits = |spec: &JobSpec| self.ledger.could_hold(spec, Devices::All);
        let accepted = if fits(&spec) {
            spec.clone()
        } else if links().any(|link| *link == Link::Untried) {
            return;
        } else if let Some((lesser, note)) = lesser_specs(&spec).find(|(lesser, _)| fits(lesser)) {
            self.note(id, Level::Info, note.into());
            Arc::new(lesser)
        } else {
            let some_down = links().any(|link| *link != Link::Up);
            if some_down && spec.max_wait.is_some() {
                return;
            }
            let needs = spec.roles.iter().map(|role| format!("{} x ({})", role.slots, role.needs));
            let (needs, fleet) = ({ needs }.join(" and "), self.describe_candidates(&spec));
            let ending = if some_down {
                Ending::failure(self.now, format!("no machine in reach can hold {needs}: {fleet}"))
            } else {
                let remedy = "ask for less, or add a machine to schedhost.toml";
                let reason = format!("no machine could ever hold {needs}: {fleet}; {remedy}");
                Ending::refusal(self.now, reason)
            };
            return self.end_job(id, ending);
        };
        if let Some(Entry { job, .. }) = self.edit(id) {
            job.spec = accepted;
            job.vetted = true;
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
            if let Some(first) = entry.job.sweep.as_ref().map(|sweep| sweep.first)
                && let Some(gate) = self.sweeps.get_mut(&first)
            {
                gate.inside.remove(&id);
                gate.outside.remove(&id);
                if gate.inside.is_empty() && gate.outside.is_empty() {
                    self.sweeps.remove(&first);
                }
                self.let_sibling_in(id);
            }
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

/// What a job with optional GPUs will settle for, best first.
fn lesser_specs(spec: &JobSpec) -> impl Iterator<Item = (JobSpec, &'static str)> {
    let options = [
        (1, "too few GPUs for one each, so its workers share"),
        (0, "no suitable GPU, so it runs on CPUs"),
    ];
    let optional = spec.roles.iter().any(|role| role.needs.gpus_optional);
    options.into_iter().filter(move |_| optional).map(|(gpus, note)| {
        let mut lesser = spec.clone();
        for role in lesser.roles.iter_mut().filter(|role| role.needs.gpus_optional) {
            role.needs.gpus = gpus;
            role.needs.gpu_share = (WHOLE / role.slots.max(1)).max(1);
        }
        (lesser, note)
    })
}
