//! The discrete-event simulator, which replaces machines and processes with timed events.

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
const EXTRA_CALLS: usize = 1000;

/// The periods in which a member holds its place but does no work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delays {
    /// The time from a member's placement to its start, in a job that has never run.
    pub start: Duration,
    /// The time from a member's placement to its start, in a job that has run before.
    pub resume: Duration,
    /// The time from stopping a member of an unfinished job until the member is released.
    pub stop: Duration,
}

/// The history of one simulated job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobRecord {
    pub submitted: Timestamp,
    /// How long the job must run in total. Work that was done is never lost.
    pub work: Duration,
    pub intervals: Vec<WorkInterval>,
    pub finished: Option<Timestamp>,
}

/// A period of uninterrupted work that has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WorkInterval {
    pub start: Timestamp,
    pub end: Timestamp,
}

/// The progress of a job that has not finished.
struct JobProgress {
    remaining_work: Duration,
    /// While the job runs, its start time and the key of the event that will finish it.
    running: Option<(Timestamp, EventKey)>,
}

/// An event's position in the queue: its time, and a sequence number that breaks ties.
type EventKey = (Timestamp, u64);

#[expect(clippy::large_enum_variant, reason = "a box would cost an allocation an event")]
enum Event {
    Input(Input),
    Finish(JobId),
}

/// A scheduler and its placement policy, with every job's processes simulated.
///
/// To drive it, repeat: [`advance`](Self::advance) to [`next_event`](Self::next_event) or to an
/// earlier time of your own, submit jobs or give the scheduler inputs, and
/// [`settle`](Self::settle).
pub struct World {
    pub scheduler: Scheduler,
    /// A log of the policy's decisions, which is kept only if this field is set.
    pub(crate) decisions: Option<Vec<Decision>>,
    policy: PlacementPlugin,
    delays: Delays,
    now: Timestamp,
    event_queue: BTreeMap<EventKey, Event>,
    last_sequence_number: u64,
    unfinished: BTreeMap<JobId, JobProgress>,
    running: usize,
    records: BTreeMap<JobId, JobRecord>,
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
            event_queue: BTreeMap::new(),
            last_sequence_number: 0,
            unfinished: BTreeMap::new(),
            running: 0,
            records: BTreeMap::new(),
            requests: Vec::new(),
            watchdog: Watchdog::default(),
        }
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    pub fn records(&self) -> &BTreeMap<JobId, JobRecord> {
        &self.records
    }

    pub fn into_records(self) -> BTreeMap<JobId, JobRecord> {
        self.records
    }

    /// Adds a machine that is up, and that any job may use.
    pub fn add_machine(&mut self, name: &str, capacity: Capacity) {
        let rules = MachineRules { lost_after: Duration::ZERO, reserved: false };
        self.scheduler.register_machine(name, rules);
        self.scheduler.handle(Input::MachineUp(name.to_owned(), capacity));
    }

    /// Replaces the policy with a fresh instance, as after a crash, and resends the whole state.
    pub fn replace_policy(&mut self, policy: PlacementPlugin) {
        self.policy = policy;
        self.scheduler.resync_placement();
    }

    /// Queues a job that succeeds once it has run for `work`.
    pub fn submit(&mut self, spec: JobSpec, work: Duration) -> JobId {
        self.submit_batch(vec![spec], &[work])[0]
    }

    /// Queues several jobs in one submission. Each succeeds once it has run for its own `work`.
    pub fn submit_batch(&mut self, specs: Vec<JobSpec>, work: &[Duration]) -> Vec<JobId> {
        let submission = Submission { specs, max_parallel: None, after: Vec::new() };
        let ids = self.scheduler.submit(vec![submission], |_| None);
        for (&id, &work) in ids.iter().zip(work) {
            self.unfinished.insert(id, JobProgress { remaining_work: work, running: None });
            self.records
                .insert(id, JobRecord { submitted: self.now, work, ..JobRecord::default() });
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

    /// Returns the time of the next queued event or wake-up. That time is the present if a job of
    /// zero length has started.
    pub fn next_event(&self) -> Option<Timestamp> {
        let planned = self.event_queue.first_key_value().map(|((time, _), _)| *time);
        planned.into_iter().chain(self.scheduler.next_wake()).min()
    }

    /// Moves the clock to `now`, which must not be past the next event, and handles all events
    /// that are due. Fails if the watchdog finds that the policy's wake-ups would never end.
    pub fn advance(&mut self, now: Timestamp) -> Result<(), Error> {
        if self.scheduler.next_wake().is_some_and(|due| due <= now) {
            self.watchdog.record_wake_up(now, self.running == 0 && !self.is_done())?;
        }
        self.pass_time(now);
        Ok(())
    }

    /// Works like [`advance`](Self::advance) without the watchdog, for a driver that bounds the
    /// simulation itself.
    pub fn pass_time(&mut self, now: Timestamp) {
        self.now = now;
        self.scheduler.tick(now);
        while let Some(due) = self.event_queue.first_entry().filter(|entry| entry.key().0 <= now) {
            match due.remove() {
                Event::Input(input) => self.scheduler.handle(input),
                Event::Finish(id) => self.finish(id),
            }
        }
    }

    /// Marks the machines as revoked, and stops the work of the jobs that run on them.
    pub fn lose(&mut self, machines: Vec<String>) {
        let is_affected =
            |job: &&Job| job.active_members().any(|it| machines.contains(&it.placement.machine));
        for id in self.scheduler.jobs().filter(is_affected).map(|job| job.id).collect_vec() {
            self.pause(id);
        }
        for name in machines {
            self.scheduler.handle(Input::MachineDown(name, "it was taken back".into()));
        }
    }

    /// Takes the cloud requests that the scheduler has made since the last call.
    pub fn take_requests(&mut self) -> Vec<CloudRequest> {
        std::mem::take(&mut self.requests)
    }

    /// Carries out the scheduler's actions and consults the policy until neither has work left.
    pub fn settle(&mut self) -> Result<(), Error> {
        let max_calls = EXTRA_CALLS + 2 * self.unfinished.len();
        for _ in 0..max_calls {
            loop {
                let Effects { actions, requests, .. } = self.scheduler.take_effects_without_jobs();
                self.requests.extend(requests);
                if actions.is_empty() {
                    break;
                }
                for action in actions {
                    self.carry_out(action);
                }
            }
            let Some(changes) = self.scheduler.take_changes() else { return Ok(()) };
            for decision in self.policy.decide(self.now, &changes).map_err(Error::Plugin)? {
                if let Some(log) = &mut self.decisions {
                    log.push(decision.clone());
                }
                self.scheduler.decide(decision).map_err(Error::Refused)?;
            }
        }
        Err(Error::TooManyCalls(max_calls))
    }

    /// Returns whether every job has ended.
    pub fn is_done(&self) -> bool {
        self.scheduler.jobs().all(|job| job.ending.is_some())
    }

    /// Runs until `time`, and stops before the policy is told of the events at that instant.
    pub fn run_until(&mut self, time: Timestamp) -> Result<(), Error> {
        while let Some(earlier) = self.next_event().filter(|&next| next < time) {
            self.advance(earlier)?;
            self.settle()?;
        }
        self.advance(time)
    }

    /// Runs until every job has ended.
    pub fn run_to_completion(&mut self) -> Result<(), Error> {
        self.settle()?;
        while !self.is_done() {
            self.advance(self.next_event().ok_or_else(|| self.stall_error())?)?;
            self.settle()?;
        }
        Ok(())
    }

    fn stall_error(&self) -> Error {
        let waiting = self.scheduler.jobs().filter(|job| job.ending.is_none()).collect_vec();
        let job = waiting[0].id;
        let name = waiting[0].spec.name.clone();
        let why = self.scheduler.why_waiting(job).unwrap_or_else(|| "waits".into());
        Error::Stalled { left: waiting.len(), job, name, why }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Prepare(member) => {
                let has_run =
                    self.records.get(&member.job).is_some_and(|r| !r.intervals.is_empty());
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

    fn schedule(&mut self, delay: Duration, event: Event) -> EventKey {
        self.last_sequence_number += 1;
        let key = (self.now + delay, self.last_sequence_number);
        self.event_queue.insert(key, event);
        key
    }

    fn start(&mut self, id: JobId) {
        if let Some(&JobProgress { remaining_work, running: None }) = self.unfinished.get(&id) {
            let key = self.schedule(remaining_work, Event::Finish(id));
            self.unfinished
                .insert(id, JobProgress { remaining_work, running: Some((self.now, key)) });
            self.running += 1;
        }
    }

    fn stop(&mut self, member: MemberId) {
        if !self.scheduler.job(member.job).is_some_and(Job::is_in_progress) {
            let was_running = self.pause(member.job);
            if was_running {
                self.scheduler.handle(Input::Checkpointed(member, self.now));
            }
        }
        let has_finished = !self.unfinished.contains_key(&member.job);
        let delay = if has_finished { Duration::ZERO } else { self.delays.stop };
        self.after(delay, Input::Released(member, Ok(())));
    }

    /// Ends the job's current work interval, and returns whether the job was running.
    fn pause(&mut self, id: JobId) -> bool {
        let Some(progress) = self.unfinished.get_mut(&id) else { return false };
        let Some((start, key)) = progress.running.take() else { return false };
        progress.remaining_work = progress.remaining_work.saturating_sub(self.now.since(start));
        self.event_queue.remove(&key);
        self.running -= 1;
        self.records.entry(id).or_default().intervals.push(WorkInterval { start, end: self.now });
        true
    }

    fn finish(&mut self, id: JobId) {
        self.pause(id);
        self.unfinished.remove(&id);
        self.records.entry(id).or_default().finished = Some(self.now);
        self.watchdog = Watchdog::default();
        let members = self.scheduler.job(id).into_iter().flat_map(Job::active_members);
        for member in members.map(|member| member.id).collect_vec() {
            let exit =
                Exit { code: Some(0), at: self.now, error_line: None, follows_memory_kill: false };
            self.scheduler.handle(Input::Exited { member, process: 0, exit });
        }
    }
}

/// Returns a launch plan with one process for each member.
fn plan(Allocation { member_allocations, .. }: &Allocation) -> Input {
    let slots = member_allocations.iter().map(|allocated| allocated.placement.slot);
    let processes = slots.map(|slot| PlannedProcess { slot, rank: slot, ..Default::default() });
    let plan = Plan { processes: processes.collect(), ..Plan::default() };
    Input::Planned(member_allocations.iter().map(|allocated| allocated.member).collect(), Ok(plan))
}
