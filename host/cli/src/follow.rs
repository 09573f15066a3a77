//! Follows jobs until they end, and reconnects whenever another daemon takes over.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Duration,
};

use anyhow::Result;
use rustix::process::{self, getpid, kill_process};
use schedhost_api::{
    ClientError, Update,
    requests::{SignalJobs, Watch},
    views::{EventView, JobView, LogView, RoundView},
};
use schedhost_core::{JobId, Signal, Stage, Timestamp};
use schedhost_runtime::now;
use tokio::{
    signal::unix::{self, SignalKind},
    time::{Instant, Interval, MissedTickBehavior, interval_at},
};

use crate::{output::terminal::say, session::Session, signals::Signals};

const TICK: Duration = Duration::from_millis(100);
/// How often the daemon is asked why no job is running.
const EXPLAIN_INTERVAL: Duration = Duration::from_secs(2);

/// The signal and message for the first and the second Ctrl-C. A third only stops following.
const ESCALATION: [(Signal, &str); 2] =
    [(Signal::Term, "Cancelling; Ctrl-C again kills at once."), (Signal::Kill, "Killing.")];

/// The scheduler stopped before the jobs had ended.
#[derive(Debug, thiserror::Error)]
#[error("{0}; the jobs' processes go on, and `schedhost wait` reattaches")]
pub struct Halted(String);

/// Shows what happens to the jobs.
pub trait Observer {
    /// Receives a job whenever it changes. The last time is when it has ended.
    async fn job(&mut self, job: &JobView) -> Result<()>;
    /// Returns whether following should stop early, as when the output pipe has closed.
    fn should_stop(&self) -> bool;

    /// Returns whether [`log`](Self::log) is to be called.
    fn wants_logs(&self) -> bool {
        false
    }
    /// Receives a log whenever it grows, and all logs again after a reconnection.
    async fn log(&mut self, _: &JobView, _: LogView) -> Result<()> {
        Ok(())
    }
    /// This is called ten times a second, for animation.
    fn tick(&mut self) {}
    fn event(&mut self, _: &JobView, _: &EventView) {}
    fn round(&mut self, _: &JobView, _: &RoundView) {}
    fn waiting(&mut self, _: &JobView, _why: &str) {}
}

pub struct Follower {
    pub signals: Signals,
    /// Whether Ctrl-C cancels the jobs, or only ends the following.
    pub owns_jobs: bool,
    /// Events and rounds from before this time are not shown.
    pub since: Timestamp,
}

pub struct Followed {
    /// The jobs as they were last seen, with their rounds.
    pub jobs: Vec<JobView>,
    /// The signal that interrupted the following, or that cancelled the jobs.
    pub signal: Option<Signal>,
}

/// What is known so far about the jobs that are being followed.
struct FollowState {
    jobs: BTreeMap<JobId, JobView>,
    /// The jobs that have not been seen to end.
    unended: BTreeSet<JobId>,
    cursor: Option<u64>,
    /// Each job's last event. A new stream repeats the events that came after the last cursor.
    last_events: BTreeMap<JobId, u64>,
}

enum Wake {
    Update(Result<Update, ClientError>),
    Tick,
    ExplainWait,
    Suspend,
    Signal(Signal),
}

impl Follower {
    /// Creates a follower that shows events from now on, and that never cancels the jobs.
    pub fn read_only() -> Result<Self> {
        Ok(Self { signals: Signals::catch()?, owns_jobs: false, since: now() })
    }

    pub async fn follow(
        &mut self,
        session: &mut Session,
        jobs: Vec<JobView>,
        observer: &mut impl Observer,
    ) -> Result<Followed> {
        let mut state = FollowState::new(jobs);
        let mut updates = session.watch(&state.watch_request(observer)).await?;
        let mut suspend = unix::signal(SignalKind::from_raw(process::Signal::TSTP.as_raw()))?;
        let mut ticks = interval_of(TICK);
        let mut explain_ticks = interval_of(EXPLAIN_INTERVAL);
        let mut escalation = ESCALATION.into_iter();
        let mut signal = None;

        while !state.unended.is_empty() && !observer.should_stop() {
            let wake = tokio::select! {
                update = updates.next() => Wake::Update(update),
                _ = ticks.tick() => Wake::Tick,
                _ = explain_ticks.tick() => Wake::ExplainWait,
                _ = suspend.recv() => Wake::Suspend,
                caught = self.signals.next() => Wake::Signal(caught),
            };
            match wake {
                Wake::Update(Ok(update)) => state.apply(update, self.since, observer).await?,
                Wake::Update(Err(ClientError::Closed)) => {
                    session.reattach().await?;
                    updates = session.watch(&state.watch_request(observer)).await?;
                }
                Wake::Update(Err(error)) => return Err(error.into()),
                Wake::Tick => observer.tick(),
                Wake::ExplainWait => state.explain_wait(session, observer).await?,
                // A suspended daemon would freeze every terminal's jobs, so this one hands over.
                Wake::Suspend => {
                    session.hand_over().await?;
                    kill_process(getpid(), process::Signal::STOP)?;
                }
                Wake::Signal(caught) => {
                    signal = Some(caught);
                    let step =
                        escalation.next().filter(|_| caught == Signal::Int && self.owns_jobs);
                    let Some((stop, message)) = step else { break };
                    say(message);
                    let jobs = state.unended_ids();
                    let reason = "interrupted by Ctrl-C".into();
                    session.call(&SignalJobs { jobs, signal: stop, reason }).await?;
                }
            }
        }
        Ok(Followed { jobs: state.jobs.into_values().collect(), signal })
    }
}

impl FollowState {
    fn new(jobs: Vec<JobView>) -> Self {
        let jobs: BTreeMap<_, _> = jobs.into_iter().map(|job| (job.id, job)).collect();
        let unended = jobs.keys().copied().collect();
        Self { jobs, unended, cursor: None, last_events: BTreeMap::new() }
    }

    fn unended_ids(&self) -> Vec<JobId> {
        self.unended.iter().copied().collect()
    }

    fn watch_request(&self, observer: &impl Observer) -> Watch {
        Watch { jobs: self.unended_ids(), after: self.cursor, logs: observer.wants_logs() }
    }

    /// Records an update and passes it to the observer. Events and rounds that a new daemon repeats
    /// are skipped, and those from before `since` are not shown.
    async fn apply(
        &mut self,
        update: Update,
        since: Timestamp,
        observer: &mut impl Observer,
    ) -> Result<()> {
        match update {
            Update::Halted(reason) => return Err(Halted(reason).into()),
            Update::Cursor(cursor) => self.cursor = Some(cursor),
            Update::Job(view) => {
                if let Some(job) = self.jobs.get_mut(&view.id)
                    && self.unended.contains(&view.id)
                {
                    *job = JobView { rounds: mem::take(&mut job.rounds), ..*view };
                    if job.has_ended() {
                        self.unended.remove(&job.id);
                    }
                    observer.job(job).await?;
                }
            }
            Update::Log(log) => {
                if let Some(job) = self.jobs.get(&log.job)
                    && self.unended.contains(&job.id)
                {
                    observer.log(job, log).await?;
                }
            }
            Update::Event { job: id, event } => {
                if let Some(job) = self.jobs.get(&id)
                    && self.last_events.get(&id) < Some(&event.number)
                {
                    self.last_events.insert(id, event.number);
                    if event.at >= since {
                        observer.event(job, &event);
                    }
                }
            }
            Update::Round { job: id, round } => {
                if let Some(job) = self.jobs.get_mut(&id)
                    && job.rounds.last().is_none_or(|last| last.number < round.number)
                {
                    if round.ended >= since {
                        observer.round(job, &round);
                    }
                    job.rounds.push(round);
                }
            }
        }
        Ok(())
    }

    /// Tells the observer why the first job is waiting, if no job has a member that is set up.
    async fn explain_wait(
        &self,
        session: &mut Session,
        observer: &mut impl Observer,
    ) -> Result<()> {
        let mut members = self.unended.iter().flat_map(|id| self.jobs[id].latest_members());
        if members.any(|member| member.stage < Stage::Stopping && member.folder.is_some()) {
            return Ok(());
        }
        let Some(&first) = self.unended.first() else { return Ok(()) };
        for job in session.jobs([first]).await? {
            if let Some(why) = job.reason.as_ref().filter(|_| !job.has_ended()) {
                observer.waiting(&job, why);
            }
        }
        Ok(())
    }
}

fn interval_of(period: Duration) -> Interval {
    let mut interval = interval_at(Instant::now() + period, period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}
