//! The job state machine. Its parts follow a job's life: `queue`, `offering`, `placing`,
//! `launching`, `attempts`, and `roles` or for local SGD `training`; `machines` and `losses` take
//! in what happens to the fleet; `acquiring`, `renting`, `inspections` and `evictions` join it to
//! the rentals; `delegating` follows the jobs that an outside engine runs.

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
    Timestamp, ledger::Ledger, provisioner::Provisioner, rounds::Coordinator, untold::DirtySet,
};

/// Holds the jobs that are not settled, and the machines.
#[derive(Default)]
pub struct Scheduler {
    now: Timestamp,
    last_id: u64,
    jobs: BTreeMap<JobId, Entry>,
    ledger: Ledger,
    /// For each job, those that wait for it to succeed.
    dependents: BTreeMap<JobId, BTreeSet<JobId>>,
    sweeps: sweeps::Sweeps,
    shapes: shapes::Shapes,
    /// The members that are not released, by machine.
    residents: BTreeMap<String, BTreeSet<MemberId>>,
    timers: BTreeSet<(Timestamp, Timer)>,
    /// Jobs whose record is not yet stored, and jobs whose state the policy has not been told.
    unsaved: BTreeSet<JobId>,
    untold: DirtySet<JobId>,
    /// The jobs that the policy knows of.
    told: BTreeSet<JobId>,
    policy_wake: Option<Timestamp>,
    /// Preempted members that are not yet gone, and the jobs that wait for some of them.
    yielding: BTreeSet<MemberId>,
    blocked: BTreeSet<JobId>,
    provisioner: Provisioner,
    inspections: inspections::Inspections,
    unheard: acquiring::PendingChanges,
    effects: Effects,
}

/// A job's record, and what can be worked out again after a restart.
struct Entry {
    job: Job,
    /// The jobs that it still waits for.
    awaiting: BTreeSet<JobId>,
    missing_secrets: Vec<String>,
    /// Whether it is queued with nothing but placement in its way.
    offered: bool,
    explanation: Option<String>,
    coordinator: Coordinator,
    gathering: bool,
    renting: renting::Renting,
}

/// A reason to look again. Whoever handles it checks that it still holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    WaitLimit(JobId),
    RunLimit(JobId),
    Muster(JobId),
    Quorum(JobId),
    Silence(String),
}

impl Scheduler {
    /// A scheduler whose next job is numbered after `last_id`.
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
                Some((_, Timer::Muster(id))) => self.review(id),
                Some((_, Timer::Silence(machine))) => self.enforce_silence_limit(&machine),
                None => {}
            }
        }
    }

    /// When [`tick`](Self::tick) is next due.
    pub fn next_wake(&self) -> Option<Timestamp> {
        let timer = self.timers.first().map(|(due, _)| *due);
        [timer, self.policy_wake, self.unheard.wake, self.provisioner.next_wake()]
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
                    self.provisioner.contact(rental.id, contact);
                }
            }
            Input::CloudAnswered { cloud, subject, answer } => {
                self.provisioner.answered(&cloud, subject, answer);
                self.tend_rentals();
            }
            Input::SecretsMissing(id, names) => self.secrets_missing(id, names),
            Input::Prepared(member, workspace_info) => self.prepared(member, workspace_info),
            Input::Faulted { member, reason, exit_code } => self.faulted(member, reason, exit_code),
            Input::Planned(members, plan) => self.planned(&members, plan),
            Input::External(member, bulletin) => self.bulletin(member, bulletin),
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

    /// Takes what has come of the calls so far, and forgets the jobs that are settled.
    pub fn take_effects(&mut self) -> Effects {
        self.tend_rentals();
        let unsaved = self.unsaved.iter().filter_map(|&id| self.job(id));
        Effects { jobs: unsaved.cloned().collect(), ..self.take_effects_without_jobs() }
    }

    /// The same for a caller that stores nothing, and need not pay for copies of job records.
    pub fn take_effects_without_jobs(&mut self) -> Effects {
        self.tend_rentals();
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

    /// Takes back a stored job that is not settled, and asks again for whatever was under way.
    /// Its machines must be enrolled and not yet up, and jobs must come in the order of their ids.
    pub fn restore(&mut self, job: Job) {
        let id = job.id;
        for member in job.members.iter().filter(|member| member.stage != Stage::Released) {
            self.residents.entry(member.placement.machine.clone()).or_default().insert(member.id);
            if !job.has_claim(member) {
                self.yielding.insert(member.id);
            } else if let Some(role) = job.spec.role_of(member.slot()) {
                self.ledger.claim(&role.needs, &member.placement);
            }
        }
        self.admit(job, |_| None);
        self.reissue(id);
    }

    /// The job's entry, to change: it will be stored, and the policy told.
    fn edit(&mut self, id: JobId) -> Option<&mut Entry> {
        let entry = self.jobs.get_mut(&id)?;
        self.unsaved.insert(id);
        self.untold.insert(id);
        Some(entry)
    }

    /// The member, to change, if it is at `stage`.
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
