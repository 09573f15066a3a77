//! Machines and processes that exist only as times at which things will happen.

use std::{collections::BTreeMap, time::Duration};

use itertools::Itertools;
use schedhost_core::{
    Action, Allocation, Capacity, CloudRequest, Decision, Effects, Exit, Input, Job, JobId,
    JobSpec, MachineRules, MemberId, Plan, PlannedProcess, Scheduler, Submission, Timestamp,
    WorkspaceInfo,
};
use schedhost_sandbox::PlacementPlugin;

use crate::{Error, watchdog::Watchdog};

/// How many calls a policy gets at one instant, beyond two for each job.
const SPARE_CALLS: usize = 1000;

/// The times for which a member does no work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delays {
    /// From its placement to its start, in a job that has never run.
    pub start: Duration,
    /// The same in one that has.
    pub resume: Duration,
    /// From being stopped in mid-run to being gone.
    pub stop: Duration,
}

/// What has become of one job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub submitted: Timestamp,
    /// How long it must run in all. None of that is ever lost.
    pub work: Duration,
    pub stints: Vec<Stint>,
    pub finished: Option<Timestamp>,
}

/// A stretch of work that has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stint {
    pub start: Timestamp,
    pub end: Timestamp,
}

/// A job that has not finished.
struct Task {
    left: Duration,
    running: Option<(Timestamp, Ticket)>,
}

/// A place in the agenda: a time, and a number that keeps events of one time in order.
type Ticket = (Timestamp, u64);

#[expect(clippy::large_enum_variant, reason = "a box would cost an allocation an event")]
enum Event {
    Input(Input),
    Finish(JobId),
}

/// A scheduler and its placement policy, with every job's processes simulated.
///
/// To drive it, repeat: [`advance`](Self::advance) to [`next_event`](Self::next_event) or to an
/// earlier time of your own, submit jobs or give the scheduler inputs, and [`settle`](Self::settle).
pub struct World {
    pub scheduler: Scheduler,
    /// If it is set, the policy's answers are added to it.
    pub(crate) decisions: Option<Vec<Decision>>,
    policy: PlacementPlugin,
    delays: Delays,
    now: Timestamp,
    agenda: BTreeMap<Ticket, Event>,
    tickets: u64,
    tasks: BTreeMap<JobId, Task>,
    running: usize,
    records: BTreeMap<JobId, Record>,
    requests: Vec<CloudRequest>,
    watchdog: Watchdog,
}

impl World {
    pub fn new(now: Timestamp, policy: PlacementPlugin, delays: Delays) -> Self {
        Self {
            scheduler: Scheduler::new(now, 0),
            decisions: None,
            policy,
            delays,
            now,
            agenda: BTreeMap::new(),
            tickets: 0,
            tasks: BTreeMap::new(),
            running: 0,
            records: BTreeMap::new(),
            requests: Vec::new(),
            watchdog: Watchdog::default(),
        }
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    pub fn records(&self) -> &BTreeMap<JobId, Record> {
        &self.records
    }

    pub fn into_records(self) -> BTreeMap<JobId, Record> {
        self.records
    }

    /// Adds a machine that is up, and that any job may use.
    pub fn add_machine(&mut self, name: &str, capacity: Capacity) {
        let rules = MachineRules { lost_after: Duration::ZERO, reserved: false };
        self.scheduler.register_machine(name, rules);
        self.scheduler.handle(Input::MachineUp(name.to_owned(), capacity));
    }

    /// Puts in a fresh policy, as after a crash, and tells it everything.
    pub fn replace_policy(&mut self, policy: PlacementPlugin) {
        self.policy = policy;
        self.scheduler.resync_placement();
    }

    /// Queues a job that succeeds once it has run for `work`.
    pub fn submit(&mut self, spec: JobSpec, work: Duration) -> JobId {
        self.submit_batch(vec![spec], &[work])[0]
    }

    /// The same for several jobs that are submitted together, each with its own work.
    pub fn submit_batch(&mut self, specs: Vec<JobSpec>, work: &[Duration]) -> Vec<JobId> {
        let submission = Submission { specs, max_parallel: None, after: Vec::new() };
        let ids = self.scheduler.submit(vec![submission], |_| None);
        for (&id, &work) in ids.iter().zip(work) {
            self.tasks.insert(id, Task { left: work, running: None });
            self.records.insert(id, Record { submitted: self.now, work, ..Record::default() });
        }
        self.watchdog = Watchdog::default();
        ids
    }

    /// Gives the scheduler an input once `delay` has passed.
    pub fn after(&mut self, delay: Duration, input: Input) {
        if delay.is_zero() {
            self.scheduler.handle(input);
        } else {
            self.schedule(delay, Event::Input(input));
        }
    }

    /// When something will next happen of itself. That is now, if a job of no length has started.
    pub fn next_event(&self) -> Option<Timestamp> {
        let planned = self.agenda.first_key_value().map(|((time, _), _)| *time);
        planned.into_iter().chain(self.scheduler.next_wake()).min()
    }

    /// Moves the clock, no further than the next event, and lets all that is due happen.
    pub fn advance(&mut self, now: Timestamp) -> Result<(), Error> {
        if self.scheduler.next_wake().is_some_and(|due| due <= now) {
            self.watchdog.woken(now, self.running == 0 && !self.is_done())?;
        }
        self.pass_time(now);
        Ok(())
    }

    /// The same, for a driver that bounds the simulation itself.
    pub fn pass_time(&mut self, now: Timestamp) {
        self.now = now;
        self.scheduler.tick(now);
        while let Some(due) = self.agenda.first_entry().filter(|entry| entry.key().0 <= now) {
            match due.remove() {
                Event::Input(input) => self.scheduler.handle(input),
                Event::Finish(id) => self.finish(id),
            }
        }
    }

    /// Machines are taken back, and the work of the jobs on them stops there.
    pub fn lose(&mut self, machines: Vec<String>) {
        let is_hit =
            |job: &&Job| job.active_members().any(|it| machines.contains(&it.placement.machine));
        for id in self.scheduler.jobs().filter(is_hit).map(|job| job.id).collect_vec() {
            self.pause(id);
        }
        for name in machines {
            self.scheduler.handle(Input::MachineDown(name, "it was taken back".into()));
        }
    }

    /// What the scheduler has asked of clouds since the last call.
    pub fn take_requests(&mut self) -> Vec<CloudRequest> {
        std::mem::take(&mut self.requests)
    }

    /// Carries out the scheduler's actions and consults the policy until neither has more to say.
    pub fn settle(&mut self) -> Result<(), Error> {
        let most_calls = SPARE_CALLS + 2 * self.tasks.len();
        for _ in 0..most_calls {
            loop {
                let Effects { actions, requests, .. } = self.scheduler.take_effects_without_jobs();
                self.requests.extend(requests);
                if actions.is_empty() {
                    break;
                }
                actions.into_iter().for_each(|action| self.carry_out(action));
            }
            let Some(changes) = self.scheduler.take_changes() else { return Ok(()) };
            for decision in self.policy.decide(self.now, &changes).map_err(Error::Plugin)? {
                self.decisions.iter_mut().for_each(|all| all.push(decision.clone()));
                self.scheduler.decide(decision).map_err(Error::Refused)?;
            }
        }
        Err(Error::Restless(most_calls))
    }

    /// Whether every job has ended.
    pub fn is_done(&self) -> bool {
        self.scheduler.jobs().all(|job| job.ending.is_some())
    }

    /// Goes on until `time`, and stops before the policy has heard of what happens just then.
    pub fn run_until(&mut self, time: Timestamp) -> Result<(), Error> {
        while let Some(earlier) = self.next_event().filter(|&next| next < time) {
            self.advance(earlier)?;
            self.settle()?;
        }
        self.advance(time)
    }

    /// Goes on until every job has ended.
    pub fn run_out(&mut self) -> Result<(), Error> {
        self.settle()?;
        while !self.is_done() {
            self.advance(self.next_event().ok_or_else(|| self.stall())?)?;
            self.settle()?;
        }
        Ok(())
    }

    fn stall(&self) -> Error {
        let waiting = self.scheduler.jobs().filter(|job| job.ending.is_none()).collect_vec();
        let (job, name) = (waiting[0].id, waiting[0].spec.name.clone());
        let why = self.scheduler.why_waiting(job).unwrap_or_else(|| "waits".into());
        Error::Stalled { left: waiting.len(), job, name, why }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Prepare(member) => {
                let has_run = self.records.get(&member.job).is_some_and(|r| !r.stints.is_empty());
                let delay = if has_run { self.delays.resume } else { self.delays.start };
                self.after(delay, Input::Prepared(member, WorkspaceInfo::default()));
            }
            Action::Plan(allocation) => self.scheduler.handle(plan(&allocation)),
            Action::Start(member) => self.start(member.job),
            Action::Stop(member, _) => self.stop(member),
            Action::Gather(job) => self.scheduler.handle(Input::Gathered(job, Ok(()))),
            // A simulated job has no files, takes no signals and averages nothing.
            _ => {}
        }
    }

    fn schedule(&mut self, delay: Duration, event: Event) -> Ticket {
        self.tickets += 1;
        let ticket = (self.now + delay, self.tickets);
        self.agenda.insert(ticket, event);
        ticket
    }

    fn start(&mut self, id: JobId) {
        if let Some(&Task { left, running: None }) = self.tasks.get(&id) {
            let ticket = self.schedule(left, Event::Finish(id));
            self.tasks.insert(id, Task { left, running: Some((self.now, ticket)) });
            self.running += 1;
        }
    }

    fn stop(&mut self, member: MemberId) {
        if !self.scheduler.job(member.job).is_some_and(Job::is_in_progress)
            && self.pause(member.job)
        {
            self.scheduler.handle(Input::Checkpointed(member, self.now));
        }
        let has_finished = !self.tasks.contains_key(&member.job);
        let delay = if has_finished { Duration::ZERO } else { self.delays.stop };
        self.after(delay, Input::Released(member, Ok(())));
    }

    /// Ends the job's stint, and says whether it had one.
    fn pause(&mut self, id: JobId) -> bool {
        let Some(task) = self.tasks.get_mut(&id) else { return false };
        let Some((start, ticket)) = task.running.take() else { return false };
        task.left = task.left.saturating_sub(self.now.since(start));
        self.agenda.remove(&ticket);
        self.running -= 1;
        self.records.entry(id).or_default().stints.push(Stint { start, end: self.now });
        true
    }

    fn finish(&mut self, id: JobId) {
        self.pause(id);
        self.tasks.remove(&id);
        self.records.entry(id).or_default().finished = Some(self.now);
        self.watchdog = Watchdog::default();
        let members = self.scheduler.job(id).into_iter().flat_map(Job::active_members);
        for member in members.map(|member| member.id).collect_vec() {
            let exit = Exit { code: Some(0), at: self.now, error_line: None };
            self.scheduler.handle(Input::Exited { member, process: 0, exit });
        }
    }
}

/// One process for each member.
fn plan(Allocation { seats, .. }: &Allocation) -> Input {
    let slots = seats.iter().map(|seat| seat.placement.slot);
    let processes = slots.map(|slot| PlannedProcess { slot, rank: slot, ..Default::default() });
    let plan = Plan { processes: processes.collect(), ..Plan::default() };
    Input::Planned(seats.iter().map(|seat| seat.member).collect(), Ok(plan))
}
