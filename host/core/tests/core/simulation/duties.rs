//! Carrying out the scheduler's actions. As in the runtime, a member has one task at a time, which
//! waits for as long as its machine is out of reach.

use std::time::Duration;

use schedhost_core::{
    ASSUMED_MODEL_BYTES, Action, Allocation, Exit, Frozen, Input, Job, Member, MemberId, Metrics,
    Plan, PlannedProcess, Signal, Timestamp, Traffic, Work, WorkerCommand, WorkspaceInfo,
};

use super::{
    host::Chore,
    machines::End,
    world::{Sight, World},
};

pub struct Duty {
    pub machine: String,
    task: Task,
    due: Timestamp,
}

enum Task {
    Prepare,
    Plan(Allocation),
    Start,
    Watch(Option<WorkerCommand>),
    Stop(Signal),
    Collect,
}

impl World {
    pub fn act(&mut self, action: Action) {
        self.check_action(&action);
        match action {
            Action::Prepare(id) => self.assign(id, Task::Prepare, 10),
            Action::Plan(plan) => self.assign(plan.seats[0].member, Task::Plan(plan), 1),
            Action::Start(id) => self.assign(id, Task::Start, 1),
            Action::Stop(id, signal) => self.assign(id, Task::Stop(signal), 1),
            Action::WorkerCommand(id, order) => {
                if let Some(Duty { task: Task::Watch(_), .. }) = self.host.duties.get(&id) {
                    self.assign(id, Task::Watch(Some(order)), 30);
                }
            }
            Action::Discard(id) => {
                self.host.duties.remove(&id);
                let own = self.processes.iter_mut().filter(|process| process.member == id);
                own.for_each(|process| process.has_folder = false);
            }
            Action::Average { job, round, results, .. } => {
                let left_out = self.outcome().map(|()| Vec::new());
                let left_out = match self.happens(self.odds.program) {
                    true => Ok(Vec::from_iter(results.first().map(|r| (r.0, "NaN".into())))),
                    false => left_out,
                };
                self.tell_soon(Input::Averaged { job, round, left_out });
            }
            Action::Gather(job) => {
                let outcome = self.outcome();
                self.tell_soon(Input::Gathered(job, outcome));
            }
            Action::Signal(..) | Action::DropModel { .. } => {}
        }
    }

    /// Some tasks have their effect at once, so that it comes before a crash in the same step.
    fn assign(&mut self, id: MemberId, task: Task, seconds: u64) {
        let machine = self.record_of(id).1.placement.machine.clone();
        let is_instant = matches!(task, Task::Start | Task::Stop(_)) && self.rng.bool();
        let delay = if is_instant { Duration::ZERO } else { self.latency(seconds) };
        self.host.duties.insert(id, Duty { machine, task, due: self.now + delay });
        if is_instant { self.attend(id) } else { self.later(delay, Chore::Attend(id)) }
    }

    /// Takes a member's task as far as it can go.
    pub fn attend(&mut self, id: MemberId) {
        let Some(duty) = self.host.duties.get(&id).filter(|duty| duty.due <= self.now) else {
            return;
        };
        let Some(address) = self.connection(&duty.machine) else { return };
        let duty = self.host.duties.remove(&id).unwrap();
        let process = self.process_of(id, &address);
        let next = match duty.task {
            Task::Prepare => self.prepare(id, &address),
            Task::Plan(allocation) => self.plan(&allocation),
            Task::Start => self.start(id, &address, process),
            Task::Watch(order) => self.watch(id, process.unwrap(), order),
            Task::Stop(signal) => self.stop(id, process, signal),
            Task::Collect => self.collect(id, process),
        };
        self.host.duties.extend(next.map(|task| (id, Duty { task, ..duty })));
    }

    fn prepare(&mut self, member: MemberId, address: &str) -> Option<Task> {
        let spec = self.record_of(member).0.spec.clone();
        if self.machines.get_mut(address).unwrap().snapshots.insert(spec.snapshot.clone()) {
            self.transfer(address, spec.setup_traffic());
        }
        let input = match self.outcome() {
            Ok(()) => Input::Prepared(member, WorkspaceInfo::default()),
            Err(reason) => Input::Faulted { member, reason, exit_code: Some(1) },
        };
        self.tell(input);
        None
    }

    fn plan(&mut self, allocation: &Allocation) -> Option<Task> {
        let process = |slot| PlannedProcess {
            slot,
            rank: slot,
            argv: vec!["train".into()],
            ..PlannedProcess::default()
        };
        let Allocation { seats, spec, .. } = allocation;
        let mut processes: Vec<_> = seats.iter().map(|seat| process(seat.placement.slot)).collect();
        // As with MPI, whose first member starts the others' processes.
        if spec.needs_peers {
            processes.truncate(1);
        }
        if self.happens(self.odds.plugin) {
            self.saw(Sight::PluginFaults);
            match self.rng.u8(..3) {
                0 => processes.clear(),
                1 => processes.push(process(99)),
                _ => processes.push(processes[0].clone()),
            }
        }
        let plan = Plan { processes, needs_peers: spec.needs_peers };
        let members = seats.iter().map(|seat| seat.member).collect();
        self.tell(Input::Planned(members, plan.check(allocation).map(|()| plan)));
        None
    }

    fn start(&mut self, id: MemberId, address: &str, process: Option<usize>) -> Option<Task> {
        if let Err(reason) = self.outcome() {
            self.tell(Input::Faulted { member: id, reason, exit_code: None });
            return None;
        }
        let (job, member) = self.record_of(id);
        let (spec, member) = (job.spec.clone(), member.clone());
        let process = process.unwrap_or_else(|| self.spawn(&spec, &member, address));
        if spec.local_sgd.is_some() {
            self.tell(Input::WorkerReady(id, Frozen::default()));
        }
        if spec.checkpoint.is_some() {
            self.download_model(address);
            self.tell(Input::Checkpointed(id, self.now));
        }
        self.await_end(id, process);
        self.watch(id, process, None)
    }

    fn watch(
        &mut self,
        member: MemberId,
        process: usize,
        order: Option<WorkerCommand>,
    ) -> Option<Task> {
        if let Some(end) = self.processes[process].ended(self.now) {
            self.tell_of_end(member, end);
            return None;
        }
        match order {
            Some(WorkerCommand::Share { .. }) => {
                let outcome = self.outcome();
                self.tell(Input::Shared(member, outcome));
            }
            Some(WorkerCommand::Train { round, .. }) => {
                let (address, bytes) = (self.processes[process].address.clone(), self.round_size());
                self.transfer(&address, Traffic { inbound: bytes, outbound: bytes });
                self.tell_of_round(member, round);
            }
            Some(WorkerCommand::Finish { .. }) => {
                let at = self.now + Duration::from_secs(1) + self.within(5);
                self.processes[process].end_by(End { at, code: Some(0), is_own: true });
                self.await_end(member, process);
            }
            None => {}
        }
        Some(Task::Watch(None))
    }

    fn stop(&mut self, id: MemberId, process: Option<usize>, signal: Signal) -> Option<Task> {
        if let Some(process) = process {
            // A program may answer a signal with any code.
            let (grace, code) = match signal == Signal::Kill || self.record_of(id).1.lost {
                true => (Duration::ZERO, 137),
                false => (self.latency(3), self.pick(&[0, 1, 143, 143])),
            };
            let end = End { at: self.now + grace, code: Some(code), is_own: false };
            self.processes[process].end_by(end);
            self.await_end(id, process);
        }
        self.collect(id, process)
    }

    fn collect(&mut self, id: MemberId, process: Option<usize>) -> Option<Task> {
        if let Some(process) = process {
            let Some(end) = self.processes[process].ended(self.now) else {
                return Some(Task::Collect);
            };
            self.tell_of_end(id, end);
        }
        let (job, member) = self.record_of(id);
        let fetches = job.spec.has_outputs() && !member.lost && member.workspace_info.is_some();
        let machine = member.placement.machine.clone();
        let outcome = if fetches { self.outcome() } else { Ok(()) };
        if let Some(process) = process {
            self.processes[process].is_collected = true;
            if fetches {
                self.download_model(&self.processes[process].address.clone());
            }
        }
        self.renew(&machine);
        self.tell(Input::Released(id, outcome));
        None
    }

    fn download_model(&mut self, address: &str) {
        let outbound = self.rng.u64(..=ASSUMED_MODEL_BYTES);
        self.transfer(address, Traffic { inbound: 0, outbound });
    }

    /// It is often larger than the host assumes.
    fn round_size(&mut self) -> u64 {
        self.rng.u64(..ASSUMED_MODEL_BYTES * 3 / 2)
    }

    fn await_end(&mut self, id: MemberId, process: usize) {
        if let Some(end) = self.processes[process].end.filter(|end| end.at > self.now) {
            self.later(end.at.since(self.now), Chore::Attend(id));
        }
    }

    /// Each result bears a number of its own, by which it is known if it turns up in a record.
    pub fn tell_of_end(&mut self, member: MemberId, End { at, code, .. }: End) {
        let Some(planned) = self.record_of(member).1.processes.first() else { return };
        let (rank, token) = (planned.plan.rank, self.witness.token());
        let metrics = Metrics::from([("token".into(), token as f64)]);
        self.tell(Input::Reported { member, rank, metrics });
        let at = if code.is_some() { at } else { self.now };
        let exit = Exit { code, at, error_line: Some(format!("#{token}#")) };
        self.tell(Input::Exited { member, process: 0, exit });
    }

    pub fn tell_of_round(&mut self, member: MemberId, round: u32) {
        let work = Work { samples: self.witness.token(), ..Work::default() };
        let result = self.outcome().map(|()| work);
        self.tell(Input::Trained { member, round, result });
    }

    fn tell_soon(&mut self, input: Input) {
        let latency = self.latency(1);
        self.later(latency, Chore::Tell(input.into()));
    }

    /// Of a step that may fail for a reason other than the connection.
    fn outcome(&mut self) -> Result<(), String> {
        if self.happens(self.odds.program / 8.0) { Err("bad luck".into()) } else { Ok(()) }
    }

    pub fn record_of(&self, id: MemberId) -> (&Job, &Member) {
        let job = &self.disk.jobs[&id.job];
        (job, &job.members[id.index])
    }
}
