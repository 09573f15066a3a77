//! The job state machine. [`Scheduler`] owns its parts, and routes calls to them.
//!
//! Each of these layers uses only those that are listed before it:
//! 1. `job_table`, `cluster` and `outbox` hold the records, the machines and the effects.
//! 2. `rentals` assigns slots to rented machines.
//! 3. `execution` has the rules of each kind of job: a gang, local SGD or an external job.
//! 4. `queue` decides which jobs may start, and ends jobs.
//! 5. `attempts` takes each attempt from its placement to its close.
//! 6. `machines`, `policies`, `evictions` and `reconcile` react to machines, policies and clouds.

mod attempts;
mod cluster;
mod context;
mod evictions;
mod execution;
mod inputs;
mod job_handle;
mod job_table;
mod machines;
mod outbox;
mod policies;
mod queue;
mod reconcile;
mod rentals;
mod submission;
mod waiting;

use std::time::Duration;

use attempts::{Attempts, Driver};
use context::Context;
use execution::external::ExternalJobs;
use itertools::Itertools;
use job_table::JobTable;
use outbox::Timer;
use policies::{
    acquisition::Acquirer, acquisition_feed::AcquisitionFeed, placement::PlacementFeed,
};
use queue::Queue;
pub use rentals::Accounts;
use rentals::{
    Rentals,
    inspections::{self, Inspections},
};
pub use submission::{Dependency, Submission};

use crate::{
    AcquisitionChange, AcquisitionDecision, AcquisitionError, Budget, Cause, Change, CloudRules,
    Decision, Effects, Ending, EventKind, Input, Job, JobId, JobSpec, MachineRules, MachineView,
    Member, MemberId, PlacementError, Reason, RemainingBudget, Rental, Signal, Stage, State,
    Timestamp, Waiting,
};

/// How long after a job's end the scheduler stays up to kill a member on an unreachable machine.
const KILL_RETRY_PERIOD: Duration = Duration::from_secs(86400);

/// Holds the jobs that are not finalized, the machines and the rentals.
#[derive(Default)]
pub struct Scheduler {
    parts: JobParts,
    inspections: Inspections,
    external_jobs: ExternalJobs,
    placement: PlacementFeed,
    acquisition: AcquisitionFeed,
}

/// The parts that keep state for each job.
#[derive(Default)]
struct JobParts {
    context: Context,
    queue: Queue,
    attempts: Attempts,
    rentals: Rentals,
}

impl JobParts {
    fn driver(&mut self) -> Driver<'_> {
        let Self { context, queue, attempts, rentals } = self;
        Driver { context, queue, attempts, rentals }
    }

    /// Takes all the effects but the job records, and forgets the finalized jobs.
    fn take_effects(&mut self) -> Effects {
        for finalized in self.context.jobs.mark_saved() {
            self.queue.forget(finalized);
            self.attempts.forget(finalized);
            self.rentals.forget(finalized);
        }
        Effects {
            rentals: self.rentals.provisioner.take_records(),
            requests: self.rentals.provisioner.take_requests(),
            ..self.context.outbox.take_effects()
        }
    }
}

/// These methods move time, take inputs and return effects.
impl Scheduler {
    /// Creates a scheduler whose next job is numbered after `last_id`.
    pub fn new(now: Timestamp, last_id: u64) -> Self {
        let mut scheduler = Self::default();
        scheduler.parts.context.jobs = JobTable::new(last_id);
        scheduler.tick(now);
        scheduler
    }

    /// Moves the clock, and acts on every limit that has passed.
    pub fn tick(&mut self, now: Timestamp) {
        self.parts.context.outbox.set_time(now);
        self.parts.rentals.provisioner.set_time(self.parts.context.now());
        while let Some(timer) = self.parts.context.outbox.take_due_timer() {
            let mut driver = self.parts.driver();
            match timer {
                Timer::WaitLimit(id) => self.enforce_wait_limit(id),
                Timer::RunLimit(id) => {
                    driver.update(id, attempts::run_limit::enforce_if_unreachable)
                }
                Timer::Quorum(id) => driver.advance(id),
                Timer::ConnectGrace(id) => driver.queue.review(driver.context, id),
                Timer::LostAfter(machine) => driver.enforce_lost_after(&machine),
                Timer::LookAhead(machine) => driver.check_look_ahead(&machine),
            }
        }
    }

    fn enforce_wait_limit(&mut self, id: JobId) {
        if let Some(limit) = self.parts.queue.exceeded_wait_limit(&self.parts.context, id) {
            let why = self.why_waiting(id).unwrap_or_default();
            let JobParts { context, queue, .. } = &mut self.parts;
            let ending = Ending::failure(context.now(), Reason::WaitLimit { limit, why });
            queue.end_job(context, id, ending);
        }
    }

    /// Returns when [`tick`](Self::tick) is next due.
    pub fn next_wake(&self) -> Option<Timestamp> {
        let timer = self.parts.context.outbox.next_timer();
        let provisioner = self.parts.rentals.provisioner.next_wake();
        let wakes = [timer, provisioner, self.placement.next_wake(), self.acquisition.next_wake()];
        wakes.into_iter().flatten().min()
    }

    pub fn handle(&mut self, input: Input) {
        // A later input of the same step must find the jobs that a cloud's answer evicts gone.
        let is_cloud_answer = matches!(input, Input::CloudAnswered { .. });
        inputs::route(
            &mut self.parts.driver(),
            &mut self.inspections,
            &mut self.external_jobs,
            input,
        );
        if is_cloud_answer {
            self.reconcile();
        }
    }

    /// Updates rentals from their jobs and jobs from their rentals, until neither changes. This is
    /// what orders, drains and destroys machines, so every `take_` method begins with it.
    fn reconcile(&mut self) {
        let changed = reconcile::reconcile(&mut self.parts.driver());
        self.acquisition.mark_rentals_changed(changed);
    }

    /// Returns the records and actions produced since the last call, and forgets finalized jobs.
    pub fn take_effects(&mut self) -> Effects {
        self.reconcile();
        let jobs = self.parts.context.jobs.unsaved().cloned().collect();
        Effects { jobs, ..self.parts.take_effects() }
    }

    /// Is like [`take_effects`](Self::take_effects), but does not copy the job records. It is for a
    /// caller that stores nothing.
    pub fn take_effects_without_jobs(&mut self) -> Effects {
        self.reconcile();
        self.parts.take_effects()
    }

    /// Returns whether a job has yet to end, something may still be billed, or a member has yet to
    /// be killed on a machine that may still be reached.
    pub fn has_work(&self) -> bool {
        let is_in_reach = |member: &Member| {
            member.stage != Stage::Released && !self.is_down(&member.placement.machine)
        };
        let needs_host = |job: &Job| {
            let Some(ending) = &job.ending else { return true };
            let is_recent = self.parts.context.now() < ending.at + KILL_RETRY_PERIOD;
            !job.is_finalized() && (is_recent || job.members.iter().any(is_in_reach))
        };
        self.parts.rentals.provisioner.has_work() || self.jobs().any(needs_host)
    }
}

/// These methods are about jobs.
impl Scheduler {
    /// Queues a batch. `finalized_state` looks up a job that the scheduler no longer holds.
    pub fn submit(
        &mut self,
        submissions: Vec<Submission>,
        finalized_state: impl Fn(JobId) -> Option<State>,
    ) -> Vec<JobId> {
        let mut driver = self.parts.driver();
        let now = driver.context.now();
        let jobs = submission::create_jobs(&mut driver.context.jobs, submissions, now);
        let ids = jobs.iter().map(|job| job.id).collect_vec();
        for job in jobs {
            driver.context.jobs.changes.mark(job.id);
            driver.add_job(job, &finalized_state);
        }
        driver.rentals.expedite_searches(&ids);
        ids
    }

    /// Queues a failed or cancelled job again, under its own id. With `rounds`, a local-SGD job
    /// that has ended in any way goes on until it has that many. Any other job is left alone.
    pub fn resume(
        &mut self,
        stored: Job,
        rounds: Option<u32>,
        finalized_state: impl Fn(JobId) -> Option<State>,
    ) {
        let id = stored.id;
        let mut job = self.job(id).cloned().unwrap_or(stored);
        let can_extend = job.spec.local_sgd.is_some() && job.state().has_ended();
        match rounds.filter(|&rounds| can_extend && rounds > job.training.committed) {
            Some(rounds) => job.extend_rounds(rounds),
            None if matches!(job.state(), State::Failed | State::Cancelled) => {}
            None => return,
        }
        let mut driver = self.parts.driver();
        let queued = driver.context.now();
        driver.context.jobs.changes.mark(id);
        driver.context.outbox.add_event(id, EventKind::Resumed);
        let job = Job { ending: None, queued, is_admitted: false, retries_used: 0, ..job };
        driver.add_job(job, finalized_state);
        driver.rentals.expedite_searches(&[id]);
    }

    /// Restores a stored job that is not finalized, and repeats the actions that were under way.
    /// The job's machines must be registered and not yet up, and jobs must come in order of id.
    /// All must be restored before changes or effects are taken, or they would lose their rentals.
    pub fn restore(&mut self, job: Job) {
        let id = job.id;
        let mut driver = self.parts.driver();
        driver.context.cluster.restore_members(&job);
        driver.add_job(job, |_| None);
        driver.reissue_actions(id);
    }

    /// Cancels a job, or only forwards the signal to its members if that is not one that cancels.
    pub fn signal(&mut self, id: JobId, signal: Signal, reason: &str) {
        self.parts.driver().signal(id, signal, Reason::Text(reason.to_owned()));
    }

    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.parts.context.jobs.get(id)
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.parts.context.jobs.iter()
    }

    pub fn member(&self, id: MemberId) -> Option<&Member> {
        self.parts.context.jobs.member(id)
    }

    /// Returns why a job, or one of its slots, is not running.
    pub fn waiting(&self, id: JobId) -> Option<Waiting> {
        let JobParts { context, queue, rentals, .. } = &self.parts;
        waiting::explain(context, queue, rentals, self.job(id)?)
    }

    /// Returns [`waiting`](Self::waiting) as a phrase that follows the job's name.
    pub fn why_waiting(&self, id: JobId) -> Option<String> {
        self.waiting(id).map(|waiting| waiting.to_string())
    }

    /// Returns an explanation if no offer at all meets the requirements of one of the job's roles.
    pub fn why_no_offer(&self, id: JobId) -> Option<String> {
        self.parts.rentals.why_no_offer(id)
    }
}

/// These methods are about machines and rentals.
impl Scheduler {
    /// Adds a machine, or changes its rules.
    pub fn register_machine(&mut self, name: &str, rules: MachineRules) {
        machines::register(&mut self.parts.driver(), name, rules);
    }

    /// Places nothing more on a machine. Its present members carry on.
    pub fn retire(&mut self, name: &str) {
        self.parts.context.cluster.ledger.retire(name);
        self.parts.queue.review_all(&mut self.parts.context);
    }

    pub fn machines(&self) -> impl Iterator<Item = &MachineView> {
        self.parts.context.cluster.ledger.machines()
    }

    /// Returns the machines that a job is allowed on, reachable or not.
    pub fn candidates<'a>(&'a self, spec: &'a JobSpec) -> impl Iterator<Item = &'a MachineView> {
        self.parts.context.cluster.ledger.candidates(spec)
    }

    pub fn is_down(&self, name: &str) -> bool {
        self.parts.context.cluster.outage(name).is_some()
    }

    /// Returns the interval between hardware reports, if the machine is still to be inspected.
    pub fn inspection_period(&self, name: &str) -> Option<Duration> {
        inspections::period(&self.parts.rentals.provisioner, name)
    }

    /// Sets the prefix of each rental's label. No label of another scheduler may begin with it.
    pub fn label_rentals(&mut self, prefix: String) {
        self.parts.rentals.provisioner.set_label_prefix(prefix);
    }

    /// Adds a cloud, or changes its rules.
    pub fn open_cloud(&mut self, name: &str, rules: CloudRules) {
        if self.parts.rentals.provisioner.is_idle() {
            self.resync_acquisition();
        }
        self.parts.rentals.provisioner.open(name, rules);
    }

    /// Lets every search go out that a policy asks for, in a simulation whose clouds have no quota.
    pub fn allow_unlimited_searches(&mut self) {
        self.parts.rentals.provisioner.allow_unlimited_searches();
    }

    pub fn set_budget(&mut self, budget: Budget) {
        if self.parts.rentals.provisioner.budget() != budget {
            self.parts.rentals.provisioner.set_budget(budget);
            self.acquisition.mark_budget_changed();
        }
    }

    /// Restores a stored rental, ended or not. Its cloud must be open, and no job restored yet.
    pub fn restore_rental(&mut self, rental: Rental) {
        self.parts.rentals.restore(&mut self.parts.context.cluster.ledger, rental);
    }

    /// Returns the rentals that have not ended.
    pub fn rentals(&self) -> impl Iterator<Item = &Rental> {
        self.parts.rentals.provisioner.live()
    }

    pub fn accounts(&self) -> Accounts {
        self.parts.rentals.accounts()
    }

    /// Releases the rentals that `which` picks. Their members are stopped first.
    pub fn release_rentals(&mut self, reason: &str, which: impl Fn(&Rental) -> bool) {
        for id in self.rentals().filter(|rental| which(rental)).map(|it| it.id).collect_vec() {
            self.parts.rentals.provisioner.release(id, Cause::Released, reason.to_owned());
        }
    }
}

/// These methods are about the two policies.
impl Scheduler {
    /// Takes the changes that the placement policy has not seen, if it needs to be called.
    pub fn take_changes(&mut self) -> Option<Vec<Change>> {
        self.reconcile();
        self.placement.take_changes(&mut self.parts.driver())
    }

    /// Makes the next changes describe the whole state, for a policy that has just started.
    pub fn resync_placement(&mut self) {
        self.placement.resync(&mut self.parts.context);
    }

    /// Applies one of the placement policy's decisions, if it is valid.
    pub fn decide(&mut self, decision: Decision) -> Result<(), PlacementError> {
        self.placement.apply(&mut self.parts.driver(), decision)
    }

    /// Takes the changes that the acquisition policy has not seen, if it needs to be called.
    pub fn take_acquisition_changes(
        &mut self,
    ) -> Option<(RemainingBudget, Vec<AcquisitionChange>)> {
        self.reconcile();
        self.acquisition.take_changes(&mut self.parts.driver())
    }

    /// Makes the next changes describe the whole state, for a policy that has just started.
    pub fn resync_acquisition(&mut self) {
        self.acquisition.resync(&mut self.parts.context, &mut self.parts.rentals);
    }

    /// Returns whether an acquisition policy has anything to decide about.
    pub fn needs_acquisition_policy(&self) -> bool {
        !self.parts.rentals.provisioner.is_idle()
            && (self.rentals().next().is_some()
                || self.jobs().any(|job| job.ending.is_none() && job.spec.may_rent()))
    }

    /// Goes on while no acquisition policy is running. The rentals that no job uses are released,
    /// because they cost money, and the changes that the policy would have seen are discarded.
    pub fn proceed_without_acquisition_policy(&mut self) {
        self.release_rentals("was released because no acquisition policy needed it", |rental| {
            rental.current_assignments().next().is_none()
        });
        self.take_acquisition_changes();
    }

    /// Applies the acquisition policy's decisions in order, and stops at the first invalid one.
    pub fn acquire(&mut self, decisions: Vec<AcquisitionDecision>) -> Result<(), AcquisitionError> {
        Acquirer { driver: self.parts.driver(), feed: &mut self.acquisition }.apply(decisions)
    }
}
