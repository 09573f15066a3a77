//! `events POLICY.wasm QUEUED MACHINES` prints the mean seconds that each kind of event takes on a
//! full fleet.
//!
//! An event is all the work that the core and the placement policy do for one input, up to the
//! records and actions that result from it.

use std::{
    collections::{BTreeMap, VecDeque},
    env, fs,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use schedhost_core::{
    Action, Capacity, Device, Exit, Input, JobId, JobSpec, MachineRules, MemberId, Needs, Plan,
    PlannedProcess, Role, Scheduler, Signal, State, Submission, Timestamp, WHOLE, WorkspaceInfo,
};
use schedhost_sandbox::{Limits, PlacementPlugin, Sandbox};

const GPUS: u32 = 8;
/// This many turns are enough for every machine to be lost and come back at least once.
const TURNS: usize = 10_000;

struct Host {
    scheduler: Scheduler,
    policy: PlacementPlugin,
    now: Timestamp,
    actions: VecDeque<Action>,
    running: VecDeque<MemberId>,
    costs: BTreeMap<&'static str, (Duration, u32)>,
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [policy, queued, machines] = &arguments[..] else {
        bail!("usage: events POLICY.wasm QUEUED MACHINES")
    };
    let queued: usize = queued.parse()?;
    let machines: usize = machines.parse()?;
    let names: Vec<_> = (0..machines).map(|number| format!("node-{number:04}")).collect();
    let mut host = Host::new(policy)?;
    for name in &names {
        let rules = MachineRules { lost_after: Duration::from_secs(600), reserved: false };
        host.scheduler.register_machine(name, rules);
        host.send_input("set-up", Input::MachineUp(name.clone(), capacity()))?;
    }
    for _ in 0..queued + machines * GPUS as usize {
        host.submit()?;
    }
    host.costs.clear();

    for name in names.iter().cycle().take(TURNS) {
        host.submit()?;
        host.end_oldest()?;
        host.send_input("a machine is lost", Input::MachineDown(name.clone(), "unplugged".into()))?;
        host.send_input("a machine is back", Input::MachineUp(name.clone(), capacity()))?;
        host.submit()?.into_iter().try_for_each(|id| host.cancel(id))?;
    }
    let waiting = host.scheduler.jobs().filter(|job| job.state() == State::Queued).count();
    ensure!(waiting == queued, "{waiting} jobs are queued, and {queued} should be");
    let means = host.costs.iter().map(|(kind, (sum, count))| (kind, (*sum / *count).as_secs_f64()));
    println!("{}", serde_json::to_string(&means.collect::<BTreeMap<_, _>>())?);
    Ok(())
}

fn capacity() -> Capacity {
    let device = |index| Device { index, model: "NVIDIA H100".into(), memory_mib: 81_559 };
    let devices = (0..GPUS).map(device).collect();
    Capacity { cpus: 64 * WHOLE, memory_mib: 1 << 20, devices, gpu_fault: None }
}

impl Host {
    fn new(policy: &str) -> Result<Self> {
        let sandbox = Sandbox::new(None, Limits::default()).map_err(|why| anyhow!(why))?;
        let plugin = sandbox.load(policy, &fs::read(policy)?)?;
        Ok(Self {
            scheduler: Scheduler::default(),
            policy: PlacementPlugin::start(&plugin, &serde_json::Map::new())?,
            now: Timestamp::default(),
            actions: VecDeque::new(),
            running: VecDeque::new(),
            costs: BTreeMap::new(),
        })
    }

    fn submit(&mut self) -> Result<Vec<JobId>> {
        let needs = Needs { cpus: WHOLE, gpus: 1, gpu_share: WHOLE, ..Needs::default() };
        let command = vec!["python".into(), "train.py".into()];
        let roles = vec![Role { slots: 1, needs, command, ..Role::default() }];
        let specs = vec![JobSpec { name: "train".into(), roles, ..JobSpec::default() }];
        let submissions = vec![Submission { specs, max_parallel: None, after: Vec::new() }];
        let mut ids = Vec::new();
        self.event("a job is submitted", |scheduler| {
            ids = scheduler.submit(submissions, |_| None)
        })?;
        self.carry_out().map(|()| ids)
    }

    fn end_oldest(&mut self) -> Result<()> {
        let member = self.running.pop_front().context("nothing runs")?;
        let exit =
            Exit { code: Some(0), at: self.now, error_line: None, follows_memory_kill: false };
        self.send_input("a process exits", Input::Exited { member, process: 0, exit })?;
        self.carry_out()
    }

    fn cancel(&mut self, id: JobId) -> Result<()> {
        self.event("a queued job is cancelled", |scheduler| scheduler.signal(id, Signal::Term, ""))
    }

    /// Answers each action as a machine would if nothing failed.
    fn carry_out(&mut self) -> Result<()> {
        while let Some(action) = self.actions.pop_front() {
            match action {
                Action::Prepare(member) => {
                    self.send_input(
                        "a member is prepared",
                        Input::Prepared(member, WorkspaceInfo::default()),
                    )?;
                }
                Action::Plan(allocation) => {
                    let members = allocation
                        .member_allocations
                        .iter()
                        .map(|allocated| allocated.member)
                        .collect();
                    let processes = vec![PlannedProcess::default()];
                    let plan = Plan { processes, ..Plan::default() };
                    self.send_input("a job is planned", Input::Planned(members, Ok(plan)))?;
                }
                Action::Start(member) => self.running.push_back(member),
                Action::Stop(member, _) => {
                    self.send_input(
                        "a job ends, and the next starts",
                        Input::Released(member, Ok(())),
                    )?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn send_input(&mut self, kind: &'static str, input: Input) -> Result<()> {
        self.event(kind, |scheduler| scheduler.handle(input))
    }

    fn event(&mut self, kind: &'static str, apply: impl FnOnce(&mut Scheduler)) -> Result<()> {
        let Self { scheduler, policy, now, actions, costs, .. } = self;
        *now = *now + Duration::from_millis(1);
        let cost = schedhost_bench::time(|| {
            scheduler.tick(*now);
            apply(scheduler);
            while let Some(changes) = scheduler.take_changes() {
                let decisions = policy.decide(*now, &changes)?;
                decisions.into_iter().try_for_each(|decision| scheduler.decide(decision))?;
            }
            actions.extend(scheduler.take_effects().actions);
            Ok(scheduler.has_work())
        })?;
        let (sum, count) = costs.entry(kind).or_default();
        *sum += cost;
        *count += 1;
        Ok(())
    }
}
