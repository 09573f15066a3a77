//! The job state machine.
//!
//! A job passes through `queue`, `offering`, `placing`, `launching` and `attempts`, and then
//! `roles`, or `training` for local SGD. `machines` and `losses` handle changes in the fleet.
//! `acquiring`, `renting`, `inspections` and `evictions` connect jobs to rentals. `delegating`
//! follows the jobs that an external scheduler runs.

mod acquiring;
mod attempts;
mod delegating;
mod evictions;
mod fallback;
mod inspections;
mod launching;
mod losses;
mod machines;
mod offering;
mod orders;
mod placing;
mod preemption;
mod queue;
mod renting;
mod roles;
mod shapes;
mod sweeps;
mod training;

use std::collections::{BTreeMap, BTreeSet};

pub use queue::{Dependency, Submission};
pub use renting::Accounts;

use crate::{
    Action, Effects, Event, EventKind, Input, Job, JobId, Level, Member, MemberId, Stage,
    Timestamp, dirty_set::DirtySet, ledger::Ledger, provisioner::Provisioner, rounds::Coordinator,
};

/// Holds the jobs that are not finalized, and the machines.
#[derive(Default)]
pub struct Scheduler {
    now: Timestamp,
    last_id: u64,
    jobs: BTreeMap<JobId, JobEntry>,
    ledger: Ledger,
    /// For each job, the jobs that wait for it to succeed.
    dependents: BTreeMap<JobId, BTreeSet<JobId>>,
    sweeps: sweeps::Sweeps,
    shapes: shapes::Shapes,
    /// The members that are not released, by machine.
    members_by_machine: BTreeMap<String, BTreeSet<MemberId>>,
    timers: BTreeSet<(Timestamp, Timer)>,
    /// The jobs whose latest record is not yet stored.
    unsaved: BTreeSet<JobId>,
    /// The jobs whose latest state has not been sent to the policies.
    dirty_jobs: DirtySet<JobId>,
    /// The jobs that the placement policy knows of.
    known_to_placement: BTreeSet<JobId>,
    policy_wake: Option<Timestamp>,
    /// The preempted members that are not yet released.
    preempted_members: BTreeSet<MemberId>,
    /// The jobs whose launch waits for a preempted member to go, or for a machine to answer.
    blocked: BTreeSet<JobId>,
    provisioner: Provisioner,
    inspections: inspections::Inspections,
    pending_changes: acquiring::PendingChanges,
    effects: Effects,
}

/// A job's stored record, together with the state that can be rebuilt after a restart.
struct JobEntry {
    job: Job,
    /// The dependencies that have yet to succeed.
    awaiting: BTreeSet<JobId>,
    missing_secrets: Vec<String>,
    /// Whether the job is queued and waits only for placement.
    offered: bool,
    explanation: Option<String>,
    coordinator: Coordinator,
    gathering: bool,
    renting: renting::Renting,
}

/// A check to make at a later time. Timers are never cancelled, so each handler checks that its
/// condition still holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    WaitLimit(JobId),
    RunLimit(JobId),
    ConnectGrace(JobId),
    Quorum(JobId),
    LostAfter(String),
}

impl Scheduler {
    /// Creates a scheduler whose next job is numbered after `last_id`.
    pub fn new(now: Timestamp, last_id: u64) -> Self {
        let mut scheduler = Self { last_id, ..Self::default() };
        scheduler.tick(now);
        scheduler
    }

    /// Moves the clock, and acts on every limit that has passed.
    pub fn tick(&mut self, now: Timestamp) {
        self.now = self.now.max(now);
        self.provisioner.set_time(self.now);
        while self.timers.first().is_some_and(|(due, _)| *due <= self.now) {
            match self.timers.pop_first() {
                Some((_, Timer::WaitLimit(id))) => self.enforce_wait_limit(id),
                Some((_, Timer::RunLimit(id))) => self.enforce_run_limit(id),
                Some((_, Timer::Quorum(id))) => self.advance(id),
                Some((_, Timer::ConnectGrace(id))) => self.review(id),
                Some((_, Timer::LostAfter(machine))) => self.enforce_lost_after(&machine),
                None => {}
            }
        }
    }

    /// Returns when [`tick`](Self::tick) is next due.
    pub fn next_wake(&self) -> Option<Timestamp> {
        let timer = self.timers.first().map(|(due, _)| *due);
        [timer, self.policy_wake, self.pending_changes.wake, self.provisioner.next_wake()]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn handle(&mut self, input: Input) {
        match input {
            Input::MachineUp(name, capacity) => self.machine_up(&name, capacity),
            Input::MachineInspected(name, hardware) => self.machine_inspected(&name, &hardware),
            Input::MachineDown(name, why) => self.machine_down(&name, why),
            Input::MachineRetried(name) => self.machine_retried(&name),
            Input::MachineChanged(name) => self.machine_changed(&name),
            Input::DevicesInUse(name, users) => self.devices_in_use(&name, Some(users)),
            Input::Contact(name, contact) => {
                if let Some(rental) = self.provisioner.named(&name) {
                    self.provisioner.record_contact(rental.id, contact);
                }
            }
            Input::CloudAnswered { cloud, subject, answer } => {
                self.provisioner.answered(&cloud, subject, answer);
                self.sync_rentals();
            }
            Input::SecretsMissing(id, names) => self.secrets_missing(id, names),
            Input::Prepared(member, workspace_info) => self.prepared(member, workspace_info),
            Input::Faulted { member, reason, exit_code } => self.faulted(member, reason, exit_code),
            Input::Planned(members, plan) => self.planned(&members, plan),
            Input::External(member, event) => self.handle_external_event(member, event),
            Input::Exited { member, process, exit } => self.exited(member, process, exit),
            Input::Reported { member, rank, metrics } => self.reported(member, rank, metrics),
            Input::Released(member, outcome) => self.released(member, outcome),
            Input::Checkpointed(member, at) => self.checkpointed(member, at),
            Input::RestoredOnTrial(member, trial) => self.restored_on_trial(member, trial),
            Input::Gathered(id, outcome) => self.gathered(id, outcome),
            Input::WorkerReady(member, frozen) => self.worker_ready(member, frozen),
            Input::Shared(member, outcome) => self.shared(member, outcome),
            Input::Trained { member, round, result } => self.trained(member, round, result),
            Input::WorkerLeft { member, last_round, lacks_samples } => {
                self.worker_left(member, last_round, lacks_samples)
            }
            Input::Averaged { job, round, left_out } => self.averaged(job, round, left_out),
        }
    }

    /// Returns the records and actions produced since the last call, and forgets finalized jobs.
    pub fn take_effects(&mut self) -> Effects {
        self.sync_rentals();
        let unsaved = self.unsaved.iter().filter_map(|&id| self.job(id));
        Effects { jobs: unsaved.cloned().collect(), ..self.take_effects_without_jobs() }
    }

    /// Is like [`take_effects`](Self::take_effects), but does not copy the job records. It is for a
    /// caller that stores nothing.
    pub fn take_effects_without_jobs(&mut self) -> Effects {
        self.sync_rentals();
        self.effects.rentals.extend(std::mem::take(&mut self.provisioner.records).into_values());
        self.effects.requests.append(&mut self.provisioner.requests);
        for id in std::mem::take(&mut self.unsaved) {
            if self.job(id).is_some_and(Job::is_finalized) {
                self.jobs.remove(&id);
                self.shapes.forget(id);
            }
        }
        std::mem::take(&mut self.effects)
    }

    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id).map(|entry| &entry.job)
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values().map(|entry| &entry.job)
    }

    pub fn member(&self, id: MemberId) -> Option<&Member> {
        self.job(id.job)?.members.get(id.index)
    }

    /// Restores a stored job that is not finalized, and repeats the actions that were under way.
    /// The job's machines must be registered and not yet up, and jobs must come in order of id.
    pub fn restore(&mut self, job: Job) {
        let id = job.id;
        for member in job.members.iter().filter(|member| member.stage != Stage::Released) {
            self.members_by_machine
                .entry(member.placement.machine.clone())
                .or_default()
                .insert(member.id);
            if !job.has_claim(member) {
                self.preempted_members.insert(member.id);
            } else if let Some(role) = job.spec.role_of(member.slot()) {
                self.ledger.claim(&role.needs, &member.placement);
            }
        }
        self.add_job(job, |_| None);
        self.reissue_actions(id);
    }

    /// Returns the job's entry for changing, and marks it to be stored and sent to the policies.
    fn edit(&mut self, id: JobId) -> Option<&mut JobEntry> {
        let entry = self.jobs.get_mut(&id)?;
        self.unsaved.insert(id);
        self.dirty_jobs.insert(id);
        Some(entry)
    }

    /// Returns the member for changing, if it is at `stage`.
    fn edit_member(&mut self, id: MemberId, stage: Stage) -> Option<&mut Member> {
        self.member(id).filter(|member| member.stage == stage)?;
        self.edit(id.job)?.job.members.get_mut(id.index)
    }

    fn act(&mut self, action: Action) {
        self.effects.actions.push(action);
    }

    fn note(&mut self, id: JobId, level: Level, text: String) {
        let event = Event { at: self.now, what: EventKind::Note(level, text) };
        self.effects.events.push((id, event));
    }
}
