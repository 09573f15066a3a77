//! Decides which queued jobs are offered to the policies, and ends jobs. A job that could not start
//! even on an idle fleet is withheld, so that it does not hold up other jobs.

mod admission;
mod dependencies;
mod placing;
mod shapes;
mod sweeps;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use admission::Admission;
pub(super) use admission::HoldReason;
use dependencies::Dependencies;
use itertools::Itertools;
use shapes::{Feasibility, Shape, Shapes};
use sweeps::Sweeps;

use super::{context::Context, execution::Execution, outbox::Timer};
use crate::{
    Ending, Job, JobId, JobView, Link, Member, Outcome, Placement, Reason, State, Timestamp,
};

/// None of this state is stored, because it is rebuilt as the jobs are restored.
#[derive(Default)]
pub(super) struct Queue {
    dependencies: Dependencies,
    sweeps: Sweeps,
    shapes: Shapes,
    /// The names of the secrets that each job lacks. No list is empty.
    missing_secrets: BTreeMap<JobId, Vec<String>>,
    /// The queued jobs that wait only for placement.
    offered: BTreeSet<JobId>,
    /// Why the placement policy has not started each job, in the policy's own words.
    explanations: BTreeMap<JobId, String>,
}

impl Queue {
    /// Adds a new, resumed or restored job to the job table. A dependency counts as met if the
    /// table does not hold it and `finalized_state` does not know it.
    pub fn add(
        &mut self,
        context: &mut Context,
        job: Job,
        finalized_state: impl Fn(JobId) -> Option<State>,
    ) {
        let id = job.id;
        self.forget(id);
        let state_of = |id| context.jobs.get(id).map(Job::state).or_else(|| finalized_state(id));
        let unmet = (job.after.iter())
            .filter(|_| job.state() == State::Queued)
            .filter_map(|&other| Some((other, state_of(other)?)))
            .filter(|(_, state)| *state != State::Succeeded)
            .collect_vec();
        for &(other, _) in &unmet {
            self.dependencies.add(id, other);
        }
        if job.state() == State::Running {
            self.reenter_sweep(context, &job);
        }
        context.jobs.insert(job);
        match unmet.into_iter().find(|(_, state)| state.has_ended()) {
            Some((other, state)) => {
                let ending = cancellation_for_dependency(other, state, context.now());
                self.end_job(context, id, ending);
            }
            None => self.begin_wait(context, id),
        }
    }

    /// Gives a restored, running job its place in its sweep back. A queued job that was restored
    /// earlier may have taken that place.
    fn reenter_sweep(&mut self, context: &mut Context, job: &Job) {
        for id in self.sweeps.reenter(job).into_iter().rev() {
            if let Some(other) = queued_job(context, id) {
                self.sweeps.leave(other);
                self.review(context, id);
            }
        }
    }

    pub fn forget(&mut self, id: JobId) {
        self.dependencies.forget(id);
        self.shapes.forget(id);
        self.missing_secrets.remove(&id);
        self.offered.remove(&id);
        self.explanations.remove(&id);
    }

    /// Sets the `max_wait` timer of a queued job, and checks whether the job can be offered.
    pub fn begin_wait(&mut self, context: &mut Context, id: JobId) {
        if let Some(job) = context.jobs.get(id)
            && let Some(limit) = job.spec.max_wait
        {
            context.outbox.set_timer(job.queued + limit, Timer::WaitLimit(id));
        }
        self.review(context, id);
    }

    /// Returns the job's `max_wait`, if the job has waited for that long.
    pub fn exceeded_wait_limit(&self, context: &Context, id: JobId) -> Option<Duration> {
        let job = queued_job(context, id).filter(|_| self.dependencies.unmet(id).is_none())?;
        job.spec.max_wait.filter(|limit| job.queued + *limit <= context.now())
    }

    pub fn set_missing_secrets(&mut self, context: &mut Context, id: JobId, names: Vec<String>) {
        if context.jobs.get(id).is_none() {
            return;
        }
        if names.is_empty() {
            self.missing_secrets.remove(&id);
        } else {
            self.missing_secrets.insert(id, names);
        }
        context.jobs.changes.unsent.insert(id);
        self.review(context, id);
    }

    /// Reviews the queued jobs that a change in the fleet may affect.
    pub fn review_all(&mut self, context: &mut Context) {
        let ledger = &context.cluster.ledger;
        for id in self.shapes.outdated(|spec| admission::fleet_hold(ledger, spec, context.now())) {
            self.review(context, id);
        }
    }

    /// Offers a queued job to the policy, or withdraws it. If that frees a place in the job's
    /// sweep, the next job in line is reviewed too.
    pub fn review(&mut self, context: &mut Context, id: JobId) {
        let mut next = Some(id);
        while let Some(id) = next {
            next = self.review_one(context, id);
        }
    }

    /// Reviews one job, and returns the job that may now take its place in its sweep.
    fn review_one(&mut self, context: &mut Context, id: JobId) -> Option<JobId> {
        self.try_admit(context, id);
        let Some(job) = queued_job(context, id) else {
            self.shapes.forget(id);
            return None;
        };
        let now = context.now();
        let ledger = &context.cluster.ledger;
        let spec = job.spec.clone();
        let feasibility = if job.is_admitted && !spec.may_rent() {
            Feasibility::Shared(Shape(spec.clone()), admission::fleet_hold(ledger, &spec, now))
        } else {
            Feasibility::Own
        };
        self.shapes.insert(id, feasibility);

        let hold = self.hold(context, job);
        let (is_ready, next) = match hold {
            Some(_) => (false, self.sweeps.leave(job)),
            None => (self.sweeps.try_enter(job), None),
        };
        if hold == Some(HoldReason::ConnectGrace)
            && let Some(until) = admission::connect_grace_end(ledger, &spec, now)
        {
            context.outbox.set_timer(until, Timer::ConnectGrace(id));
        }
        let has_changed = if is_ready { self.offered.insert(id) } else { self.offered.remove(&id) };
        if has_changed || spec.may_rent() {
            context.jobs.changes.unsent.insert(id);
        }
        if is_ready && let Some(placement) = Execution::own_placement(&spec, ledger) {
            self.place(context, id, vec![placement]);
        }
        next
    }

    fn try_admit(&mut self, context: &mut Context, id: JobId) {
        let Some(job) = queued_job(context, id).filter(|job| !job.is_admitted) else { return };
        let spec = match admission::decide(&context.cluster, &job.spec, context.now()) {
            Admission::Admitted => job.spec.clone(),
            Admission::Reduced(spec, event) => {
                context.outbox.add_event(id, *event);
                spec.into()
            }
            Admission::Undecided => return,
            Admission::Refused(ending) => return self.end_job(context, id, *ending),
        };
        if let Some(job) = context.jobs.edit(id) {
            job.spec = spec;
            job.is_admitted = true;
        }
    }

    /// Takes a job out of the queue, or fills more of its slots. The placements must be claimed.
    pub fn place(&mut self, context: &mut Context, id: JobId, placements: Vec<Placement>) {
        self.offered.remove(&id);
        self.explanations.remove(&id);
        placing::create_members(context, id, placements);
    }

    /// Ends a job that has no open attempt, and unblocks or cancels the jobs that depend on it.
    pub fn end_job(&mut self, context: &mut Context, id: JobId, ending: Ending) {
        // This uses a list instead of recursion, since a chain of dependents may be long.
        let mut endings = vec![(id, ending)];
        while let Some((id, ending)) = endings.pop() {
            let state = ending.state();
            let Some(job) = context.jobs.edit(id).filter(|job| job.ending.is_none()) else {
                continue;
            };
            job.ending = Some(ending);
            self.offered.remove(&id);
            if let Some(next) = self.sweeps.leave(job) {
                self.review(context, next);
            }
            for dependent in self.dependencies.take_dependents(id) {
                if state == State::Succeeded {
                    self.dependency_met(context, dependent, id);
                } else {
                    let ending = cancellation_for_dependency(id, state, context.now());
                    endings.push((dependent, ending));
                }
            }
        }
    }

    fn dependency_met(&mut self, context: &mut Context, id: JobId, dependency: JobId) {
        let was_last = self.dependencies.mark_met(id, dependency);
        // Only the last dependency changes the record, which saves thousands of writes when a job
        // comes after a large sweep.
        if was_last && let Some(job) = context.jobs.edit(id) {
            job.queued = context.outbox.now();
            self.begin_wait(context, id);
        }
    }

    pub fn hold(&self, context: &Context, job: &Job) -> Option<HoldReason> {
        let ledger = &context.cluster.ledger;
        if self.dependencies.unmet(job.id).is_some() {
            Some(HoldReason::Dependencies)
        } else if self.missing_secrets.contains_key(&job.id) {
            Some(HoldReason::Secrets)
        } else if job.spec.may_rent() {
            // Nothing is rented in place of a machine that is about to answer.
            let mut owned = ledger.candidates(&job.spec);
            owned
                .any(|machine| machine.link == Link::Untried)
                .then_some(HoldReason::AwaitingMachines)
        } else if !job.is_admitted {
            Some(HoldReason::AwaitingMachines)
        } else {
            admission::fleet_hold(ledger, &job.spec, context.now())
        }
    }

    /// Returns the job as policies see it, or `None` if it is hidden from them. A preempted job is
    /// back in the queue at once, but has no vacant slot until its members are gone.
    pub fn view(&self, context: &Context, job: &Job) -> Option<JobView> {
        let attempt = job.open_attempt().filter(|attempt| !attempt.is_preempted());
        let has_claims = |member: &&Member| !context.cluster.has_freed_claims(member.id);
        let present = job.latest_members().filter(|member| member.is_present()).filter(has_claims);
        let is_visible = self.is_offered(job.id) || job.state() == State::Running;
        let lacks_secrets = self.missing_secrets.contains_key(&job.id);
        (is_visible && Execution::is_placed_by_policy(&job.spec)).then(|| JobView {
            id: job.id,
            spec: job.spec.clone(),
            submitted: job.submitted,
            started: attempt.map(|attempt| attempt.placed),
            progress: job.progress(),
            placed: present.map(|member| member.placement.clone()).collect(),
            vacant: if lacks_secrets { Vec::new() } else { job.vacant_slots() },
        })
    }

    pub fn is_offered(&self, id: JobId) -> bool {
        self.offered.contains(&id)
    }

    pub fn is_held_by_sweep(&self, job: &Job) -> bool {
        self.sweeps.is_in_line(job)
    }

    pub fn unmet_dependencies(&self, id: JobId) -> Vec<JobId> {
        self.dependencies.unmet(id).into_iter().flatten().copied().collect()
    }

    pub fn missing_secrets(&self, id: JobId) -> Vec<String> {
        self.missing_secrets.get(&id).cloned().unwrap_or_default()
    }

    pub fn explanation(&self, id: JobId) -> Option<&String> {
        self.explanations.get(&id)
    }

    pub fn explain(&mut self, job: &Job, explanation: String) {
        self.explanations.insert(job.id, explanation);
    }
}

fn queued_job(context: &Context, id: JobId) -> Option<&Job> {
    context.jobs.get(id).filter(|job| job.state() == State::Queued)
}

fn cancellation_for_dependency(job: JobId, state: State, now: Timestamp) -> Ending {
    let reason = match state {
        State::Failed => Reason::DependencyFailed { job },
        _ => Reason::DependencyCancelled { job },
    };
    Ending::new(Outcome::Cancelled, now, reason)
}
