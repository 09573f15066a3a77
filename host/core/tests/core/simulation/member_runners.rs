//! Carries out the scheduler's actions. As in the runtime, a member has one task at a time, which
//! waits for as long as the member's machine is unreachable.

use std::time::Duration;

use schedhost_core::{
    ASSUMED_MODEL_BYTES, Action, Allocation, Exit, Frozen, Input, Job, Member, MemberId, Metrics,
    Plan, PlannedProcess, Signal, Timestamp, Traffic, Work, WorkerCommand, WorkspaceInfo,
};

use super::{
    external_runner::ExternalTask,
    host::HostEvent,
    machines::ProcessEnd,
    world::{Counter, World},
};

pub struct MemberRunner {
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
    External(ExternalTask),
}

impl World {
    pub fn carry_out(&mut self, action: Action) {
        self.check_action(&action);
        match action {
            Action::Prepare(id) => self.set_task(id, Task::Prepare, 10),
            Action::Plan(plan) => {
                self.set_task(plan.member_allocations[0].member, Task::Plan(plan), 1)
            }
            Action::Start(id) if self.has_external_job(id) => {
                self.set_task(id, Task::External(ExternalTask::BeginFollowing), 1);
            }
            Action::Stop(id, _) if self.has_external_job(id) => {
                self.set_task(id, Task::External(ExternalTask::BeginCancelling), 1);
            }
            Action::External(id, command) => {
                let task = self.host.runners.get(&id).map(|runner| &runner.task);
                if matches!(task, Some(Task::External(ExternalTask::AwaitCommand))) {
                    self.set_task(id, Task::External(ExternalTask::Run(command)), 0);
                }
            }
            Action::Start(id) => self.set_task(id, Task::Start, 1),
            Action::Stop(id, signal) => self.set_task(id, Task::Stop(signal), 1),
            Action::WorkerCommand(id, command) => {
                if let Some(MemberRunner { task: Task::Watch(_), .. }) = self.host.runners.get(&id)
                {
                    self.set_task(id, Task::Watch(Some(command)), 30);
                }
            }
            Action::Discard(id) => {
                self.host.runners.remove(&id);
                let own = self.processes.iter_mut().filter(|process| process.member == id);
                for process in own {
                    process.has_folder = false;
                }
            }
            Action::Average { job, round, results, .. } => {
                let left_out = self.draw_outcome().map(|()| Vec::new());
                let left_out = if self.draw_chance(self.fault_rates.program) {
                    Ok(Vec::from_iter(results.first().map(|result| (result.0, "NaN".into()))))
                } else {
                    left_out
                };
                self.send_input_soon(Input::Averaged { job, round, left_out });
            }
            Action::Gather(job) => {
                let outcome = self.draw_outcome();
                self.send_input_soon(Input::Gathered(job, outcome));
            }
            Action::Signal(..) | Action::DropModel { .. } => {}
        }
    }

    /// Replaces a member's task. Some tasks take effect at once, so that their effect can come
    /// before a crash in the same step.
    fn set_task(&mut self, id: MemberId, task: Task, seconds: u64) {
        let machine = self.record_of(id).1.placement.machine.clone();
        let is_instant = matches!(task, Task::Start | Task::Stop(_)) && self.rng.bool();
        let mut delay = if is_instant { Duration::ZERO } else { self.draw_latency(seconds) };
        if let Task::External(task) = &task {
            delay += task.pause();
        }
        self.host.runners.insert(id, MemberRunner { machine, task, due: self.now + delay });
        if is_instant {
            self.run_task(id)
        } else {
            self.schedule_on_host(delay, HostEvent::RunTask(id))
        }
    }

    /// Runs a member's task as far as it can go.
    pub fn run_task(&mut self, id: MemberId) {
        let Some(runner) = self.host.runners.get(&id).filter(|runner| runner.due <= self.now)
        else {
            return;
        };
        let Some(address) = self.connection(&runner.machine) else { return };
        let runner = self.host.runners.remove(&id).unwrap();
        let process = self.process_of(id, &address);
        let next = match runner.task {
            Task::Prepare => self.prepare(id, &address),
            Task::Plan(allocation) => self.plan(&allocation),
            Task::Start => self.start(id, &address, process),
            Task::Watch(command) => self.watch(id, process.unwrap(), command),
            Task::Stop(signal) => self.stop(id, process, signal),
            Task::Collect => self.collect(id, process),
            Task::External(task) => match self.run_external_task(id, task) {
                Some(task) => Some(Task::External(task)),
                None => self.collect(id, None),
            },
        };
        if let Some(task) = next {
            self.host.runners.insert(id, MemberRunner { task, ..runner });
        }
    }

    fn prepare(&mut self, member: MemberId, address: &str) -> Option<Task> {
        let spec = self.record_of(member).0.spec.clone();
        if self.machines.get_mut(address).unwrap().snapshots.insert(spec.snapshot.clone()) {
            self.transfer(address, spec.setup_traffic());
        }
        let input = match self.draw_outcome() {
            Ok(()) => Input::Prepared(member, WorkspaceInfo::default()),
            Err(reason) => Input::Faulted { member, reason, exit_code: Some(1) },
        };
        self.send_input(input);
        None
    }

    fn plan(&mut self, allocation: &Allocation) -> Option<Task> {
        if allocation.spec.delegation.is_some() {
            self.plan_external_job(allocation.member_allocations[0].member);
            return None;
        }
        let process = |slot| PlannedProcess {
            slot,
            rank: slot,
            argv: vec!["train".into()],
            ..PlannedProcess::default()
        };
        let Allocation { member_allocations, spec, .. } = allocation;
        let mut processes: Vec<_> =
            member_allocations.iter().map(|allocated| process(allocated.placement.slot)).collect();
        // This models MPI, where the first member starts the other members' processes.
        if spec.needs_peers {
            processes.truncate(1);
        }
        if self.draw_chance(self.fault_rates.plugin) {
            self.increment(Counter::PluginFaults);
            match self.rng.u8(..3) {
                0 => processes.clear(),
                1 => processes.push(process(99)),
                _ => processes.push(processes[0].clone()),
            }
        }
        let plan = Plan { processes, needs_peers: spec.needs_peers };
        let members = member_allocations.iter().map(|allocated| allocated.member).collect();
        let checked = plan.check(allocation).map_err(|error| error.to_string());
        self.send_input(Input::Planned(members, checked.map(|()| plan)));
        None
    }

    fn start(&mut self, id: MemberId, address: &str, process: Option<usize>) -> Option<Task> {
        if let Err(reason) = self.draw_outcome() {
            self.send_input(Input::Faulted { member: id, reason, exit_code: None });
            return None;
        }
        let (job, member) = self.record_of(id);
        let spec = job.spec.clone();
        let member = member.clone();
        let process = process.unwrap_or_else(|| self.spawn(&spec, &member, address));
        if spec.local_sgd.is_some() {
            self.send_input(Input::WorkerReady(id, Frozen::default()));
        }
        if spec.checkpoint.is_some() {
            self.download_model(address);
            self.send_input(Input::Checkpointed(id, self.now));
        }
        self.await_end(id, process);
        self.watch(id, process, None)
    }

    fn watch(
        &mut self,
        member: MemberId,
        process: usize,
        command: Option<WorkerCommand>,
    ) -> Option<Task> {
        if let Some(end) = self.processes[process].ended(self.now) {
            self.report_exit(member, end);
            return None;
        }
        match command {
            Some(WorkerCommand::Share { .. }) => {
                let outcome = self.draw_outcome();
                self.send_input(Input::Shared(member, outcome));
            }
            Some(WorkerCommand::Train { round, .. }) => {
                let address = self.processes[process].address.clone();
                let bytes = self.draw_round_size();
                self.transfer(&address, Traffic { inbound: bytes, outbound: bytes });
                self.report_round(member, round);
            }
            Some(WorkerCommand::Finish { .. }) => {
                let at = self.now + Duration::from_secs(1) + self.draw_duration(5);
                self.processes[process].end_by(ProcessEnd {
                    at,
                    code: Some(0),
                    is_voluntary: true,
                });
                self.await_end(member, process);
            }
            None => {}
        }
        Some(Task::Watch(None))
    }

    fn stop(&mut self, id: MemberId, process: Option<usize>, signal: Signal) -> Option<Task> {
        if let Some(process) = process {
            // A program may answer a signal with any code.
            let (grace, code) = if signal == Signal::Kill || self.record_of(id).1.lost {
                (Duration::ZERO, 137)
            } else {
                (self.draw_latency(3), self.pick(&[0, 1, 143, 143]))
            };
            let end = ProcessEnd { at: self.now + grace, code: Some(code), is_voluntary: false };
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
            self.report_exit(id, end);
        }
        let (job, member) = self.record_of(id);
        let fetches = job.spec.has_outputs() && !member.lost && member.workspace_info.is_some();
        let machine = member.placement.machine.clone();
        let outcome = if fetches { self.draw_outcome() } else { Ok(()) };
        if let Some(process) = process {
            self.processes[process].is_collected = true;
            if fetches {
                self.download_model(&self.processes[process].address.clone());
            }
        }
        self.renew(&machine);
        self.send_input(Input::Released(id, outcome));
        None
    }

    fn download_model(&mut self, address: &str) {
        let outbound = self.rng.u64(..=ASSUMED_MODEL_BYTES);
        self.transfer(address, Traffic { inbound: 0, outbound });
    }

    /// Draws the size of a round's transfer, which is often larger than the host assumes.
    fn draw_round_size(&mut self) -> u64 {
        self.rng.u64(..ASSUMED_MODEL_BYTES * 3 / 2)
    }

    fn await_end(&mut self, id: MemberId, process: usize) {
        if let Some(end) = self.processes[process].end.filter(|end| end.at > self.now) {
            self.schedule_on_host(end.at.since(self.now), HostEvent::RunTask(id));
        }
    }

    /// Reports a member's exit. Each result carries a unique token, so that the checks can
    /// recognize it in a record.
    pub fn report_exit(&mut self, member: MemberId, ProcessEnd { at, code, .. }: ProcessEnd) {
        let Some(planned) = self.record_of(member).1.processes.first() else { return };
        let rank = planned.plan.rank;
        let token = self.observer.next_token();
        let metrics = Metrics::from([("token".into(), token as f64)]);
        self.send_input(Input::Reported { member, rank, metrics });
        let at = if code.is_some() { at } else { self.now };
        let exit =
            Exit { code, at, error_line: Some(format!("#{token}#")), follows_memory_kill: false };
        self.send_input(Input::Exited { member, process: 0, exit });
    }

    pub fn report_round(&mut self, member: MemberId, round: u32) {
        let work = Work { samples: self.observer.next_token(), ..Work::default() };
        let result = self.draw_outcome().map(|()| work);
        self.send_input(Input::Trained { member, round, result });
    }

    fn send_input_soon(&mut self, input: Input) {
        let latency = self.draw_latency(1);
        self.schedule_on_host(latency, HostEvent::SendInput(input.into()));
    }

    /// Draws the outcome of a step that may fail for a reason other than the connection.
    fn draw_outcome(&mut self) -> Result<(), String> {
        if self.draw_chance(self.fault_rates.program / 8.0) {
            Err("bad luck".into())
        } else {
            Ok(())
        }
    }

    fn has_external_job(&self, id: MemberId) -> bool {
        let (job, member) = self.record_of(id);
        job.external_job(member).is_some()
    }

    pub fn record_of(&self, id: MemberId) -> (&Job, &Member) {
        let job = &self.disk.jobs[&id.job];
        (job, &job.members[id.index])
    }
}
