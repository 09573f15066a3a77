//! A model of the runtime and the machines, with no I/O and no random faults. A plain job runs
//! until a test makes it exit.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use schedhost_core::{
    Action, Allocation, Capacity, Decision, Dependency, Device, EventKind, Exit, Frozen, Input,
    Job, JobId, JobSpec, MachineRules, MemberId, PlacementError, Plan, PlannedProcess, Round,
    Scheduler, Signal, Stage, State, Submission, Timestamp, WHOLE, Work, WorkerCommand,
    WorkspaceInfo,
};

use crate::{invariants::Auditor, policy::FirstFit};

pub const LOST_AFTER: u64 = 60;
pub const RULES: MachineRules =
    MachineRules { lost_after: Duration::from_secs(LOST_AFTER), reserved: false };

#[derive(Default)]
pub struct World {
    pub scheduler: Scheduler,
    pub policy: FirstFit,
    pub now: Timestamp,
    pub machines: BTreeMap<String, Capacity>,
    pub down: BTreeSet<String>,
    pub stored: BTreeMap<JobId, Job>,
    pub rounds: Vec<(JobId, Round)>,
    pub events: Vec<EventKind>,
    /// Every action that the scheduler has asked for so far.
    pub actions: Vec<Action>,
    /// The actions that have not been answered yet.
    pub pending: Vec<Action>,
    /// The processes that have ended, whether or not the host knows.
    pub exits: BTreeMap<MemberId, Exit>,
    /// Whether jobs may be placed ahead of time, so that claims differ from the stored records.
    pub looks_ahead: bool,
    auditor: Auditor,
}

impl World {
    /// Creates a world from the name, CPU count and GPU count of each machine.
    pub fn new(machines: &[(&str, u32, u32)]) -> Self {
        let mut world = Self::default();
        for &(name, cpus, gpus) in machines {
            let devices = (0..gpus).map(|index| Device { index, ..Device::default() }).collect();
            let capacity =
                Capacity { cpus: cpus * WHOLE, memory_mib: 1000, devices, gpu_fault: None };
            world.machines.insert(name.into(), capacity);
        }
        world.restart();
        world
    }

    /// Kills the host, and starts another from the stored records.
    pub fn restart(&mut self) {
        self.scheduler = Scheduler::new(self.now, self.stored.len() as u64);
        self.policy = FirstFit::default();
        self.pending.clear();
        for name in self.machines.keys() {
            self.scheduler.register_machine(name, RULES);
        }
        for job in self.stored.values().filter(|job| !job.is_finalized()) {
            let json = serde_json::to_string(job).unwrap();
            self.scheduler.restore(serde_json::from_str(&json).unwrap());
        }
        self.scheduler.tick(self.now);
        self.step();
        for name in self.machines.clone().keys() {
            self.set_link(name, !self.down.contains(name));
        }
    }

    /// Consults the policy, stores the records and queues the actions.
    pub fn step(&mut self) {
        while let Some(changes) = self.scheduler.take_changes() {
            if let Some(decision) = self.policy.decide(changes) {
                self.scheduler.decide(decision).unwrap();
            }
        }
        let effects = self.scheduler.take_effects();
        self.auditor.check_effects(&self.stored, &effects);
        self.stored.extend(effects.jobs.into_iter().map(|job| (job.id, job)));
        self.rounds.extend(effects.rounds);
        self.events.extend(effects.events.into_iter().map(|(_, event)| event.what));
        for action in effects.actions {
            if let Action::Start(id) | Action::Stop(id, _) = action {
                self.pending.retain(|earlier| member_of(earlier) != Some(id));
            }
            self.actions.push(action.clone());
            self.pending.push(action);
        }
        self.check_state();
    }

    pub fn send_input(&mut self, input: Input) {
        self.auditor.observe_input(&self.stored, &input);
        self.scheduler.handle(input);
        self.step();
    }

    pub fn submit(&mut self, spec: JobSpec, after: &[u64]) {
        self.submit_all(vec![spec], None, after);
    }

    pub fn sweep(&mut self, mut spec: JobSpec, count: usize, cap: u32) {
        spec.matrix.insert("lr".into(), 1.into());
        self.submit_all(vec![spec; count], Some(cap), &[]);
    }

    fn submit_all(&mut self, specs: Vec<JobSpec>, max_parallel: Option<u32>, after: &[u64]) {
        let after = after.iter().map(|&id| Dependency::Job(JobId(id))).collect();
        let stored_state = |id| self.stored.get(&id).map(Job::state);
        self.scheduler.submit(vec![Submission { specs, max_parallel, after }], stored_state);
        self.step();
    }

    pub fn signal(&mut self, id: u64, signal: Signal) {
        self.scheduler.signal(JobId(id), signal, "killed");
        self.step();
    }

    pub fn preempt(&mut self, id: u64) -> Result<(), PlacementError> {
        self.scheduler.decide(Decision::Preempt(JobId(id)))?;
        self.step();
        Ok(())
    }

    pub fn resume(&mut self, id: u64) {
        self.scheduler
            .resume(self.job(id).clone(), None, |id| self.stored.get(&id).map(Job::state));
        self.step();
    }

    pub fn advance_time(&mut self, seconds: u64) {
        self.now = self.now + Duration::from_secs(seconds);
        self.scheduler.tick(self.now);
        self.step();
    }

    pub fn set_link(&mut self, name: &str, up: bool) {
        if up {
            self.down.remove(name);
            self.send_input(Input::MachineUp(name.into(), self.machines[name].clone()));
        } else {
            self.down.insert(name.into());
            self.send_input(Input::MachineDown(name.into(), "no route".into()));
        }
    }

    /// Ends a member's process without telling the host. Returns the input that would report it.
    pub fn exit_unseen(&mut self, member: MemberId, code: i32) -> Input {
        let exit =
            Exit { code: Some(code), at: self.now, error_line: None, follows_memory_kill: false };
        Input::Exited { member, process: 0, exit: self.exits.entry(member).or_insert(exit).clone() }
    }

    pub fn exit(&mut self, member: MemberId, code: i32) {
        let input = self.exit_unseen(member, code);
        self.send_input(input);
    }

    /// Answers actions until none is left that can be answered.
    pub fn run(&mut self) {
        self.run_except(|_| false);
    }

    pub fn run_except(&mut self, is_slow: impl Fn(&Action) -> bool) {
        while let Some(index) =
            self.pending.iter().position(|action| self.can_do(action) && !is_slow(action))
        {
            self.answer(index);
        }
    }

    pub fn answer(&mut self, index: usize) {
        let action = self.pending.remove(index);
        for input in self.outcome(action) {
            self.send_input(input);
        }
    }

    pub fn can_do(&self, action: &Action) -> bool {
        member_of(action).is_none_or(|id| self.is_reachable(id))
    }

    pub fn is_reachable(&self, id: MemberId) -> bool {
        !self.down.contains(&self.job(id.job.0).members[id.index].placement.machine)
    }

    /// Returns the inputs that an action produces when nothing goes wrong.
    pub fn outcome(&mut self, action: Action) -> Vec<Input> {
        let job = self.job(action.job().0);
        let id = job.id;
        let has_rounds = job.spec.local_sgd.is_some();
        match action {
            Action::Prepare(member) => vec![Input::Prepared(member, WorkspaceInfo::default())],
            Action::Plan(Allocation { member_allocations, .. }) => {
                let slots = member_allocations.iter().map(|allocated| allocated.placement.slot);
                let process = |slot| PlannedProcess { slot, rank: slot, ..Default::default() };
                let plan = Plan { processes: slots.map(process).collect(), needs_peers: false };
                vec![Input::Planned(
                    member_allocations.iter().map(|allocated| allocated.member).collect(),
                    Ok(plan),
                )]
            }
            Action::Start(member) => {
                let ready = has_rounds.then(|| Input::WorkerReady(member, Frozen::default()));
                let exited = self.exits.contains_key(&member).then(|| self.exit_unseen(member, 0));
                ready.into_iter().chain(exited).collect()
            }
            Action::Stop(member, _) => {
                vec![self.exit_unseen(member, 143), Input::Released(member, Ok(()))]
            }
            Action::WorkerCommand(member, _) if self.exits.contains_key(&member) => vec![],
            Action::WorkerCommand(member, WorkerCommand::Share { .. }) => {
                vec![Input::Shared(member, Ok(()))]
            }
            Action::WorkerCommand(member, WorkerCommand::Train { round, .. }) => {
                let result = Ok(Work { samples: 1, ..Work::default() });
                vec![Input::Trained { member, round, result }]
            }
            Action::WorkerCommand(member, WorkerCommand::Finish { .. }) => {
                vec![self.exit_unseen(member, 0)]
            }
            Action::Average { round, .. } => {
                vec![Input::Averaged { job: id, round, left_out: Ok(vec![]) }]
            }
            Action::Gather(_) => vec![Input::Gathered(id, Ok(()))],
            Action::Signal(..)
            | Action::Discard(_)
            | Action::External(..)
            | Action::DropModel { .. } => vec![],
        }
    }

    /// Lets the processes of plain jobs succeed, and answers every action, until nothing changes.
    pub fn finish(&mut self) {
        loop {
            self.run();
            let plain = self.stored.values().filter(|job| job.spec.local_sgd.is_none());
            let running = plain.flat_map(|job| &job.members).find(|member| {
                member.stage == Stage::Running && member.processes[0].exit.is_none()
            });
            let Some(id) = running.map(|member| member.id) else { return };
            self.exit(id, 0);
        }
    }

    pub fn job(&self, id: u64) -> &Job {
        &self.stored[&JobId(id)]
    }

    pub fn states(&self) -> Vec<State> {
        self.stored.values().map(Job::state).collect()
    }

    #[track_caller]
    pub fn assert_ended(&self, id: u64, state: State, why: &str) {
        let ending = self.job(id).ending.as_ref().expect("the job has ended");
        let reason = ending.reason_text().unwrap_or_default();
        assert!(ending.state() == state && reason.contains(why), "{ending:?}");
    }
}

/// Returns the member that carries out an action. As in the runtime, a member's next task cancels
/// its previous one.
pub fn member_of(action: &Action) -> Option<MemberId> {
    match action {
        Action::Prepare(id)
        | Action::Start(id)
        | Action::Stop(id, _)
        | Action::WorkerCommand(id, _) => Some(*id),
        Action::Plan(allocation) => Some(allocation.member_allocations[0].member),
        _ => None,
    }
}
