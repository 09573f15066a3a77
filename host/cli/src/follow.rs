//! Follows jobs until they end, and reconnects whenever another daemon takes over.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use itertools::Itertools;
use rustix::process::{self, getpid, kill_process};
use schedhost_core::{Event, Job, JobId, Rental, Round, Signal, State, Timestamp};
use schedhost_runtime::{
    Updates, now,
    protocol::{JobStatus, Update},
};
use tokio::{
    signal::unix::{self, SignalKind},
    time::{Instant, Interval, MissedTickBehavior, interval_at},
};

use crate::{output::terminal::say, reading::JobView, session::Session, signals::Signals};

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
    fn job(&mut self, _: &Job) {}
    fn event(&mut self, _: &Job, _: &Event) {}
    fn round(&mut self, _: &Job, _: &Round) {}
    fn rentals(&mut self, _: JobId, _: &[Rental]) {}
    fn waiting(&mut self, _: &Job, _why: &str) {}
    /// Called ten times a second.
    fn tick(&mut self) {}
    /// Returns whether following should stop early, as when the output pipe has closed.
    fn should_stop(&self) -> bool {
        false
    }
}

pub struct Follower {
    pub signals: Signals,
    /// Whether Ctrl-C cancels the jobs, or only ends the following.
    pub owns_jobs: bool,
    /// Events and rounds from before this time are not shown.
    pub since: Timestamp,
}

pub struct Followed {
    pub entries: Vec<JobView>,
    /// The signal that interrupted the following, or that cancelled the jobs.
    pub signal: Option<Signal>,
}

/// What is known so far about the jobs that are being followed.
struct FollowState {
    entries: BTreeMap<JobId, JobView>,
    last_events: BTreeMap<JobId, u64>,
    /// The jobs that have not been seen to end.
    unended: BTreeSet<JobId>,
}

enum Wake {
    Update(Result<Update>),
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
        jobs: Vec<JobStatus>,
        observer: &mut impl Observer,
    ) -> Result<Followed> {
        let mut state = FollowState::new(jobs);
        let mut updates = state.watch(session).await?;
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
                Wake::Update(Ok(update)) => state.apply(update, self.since, observer)?,
                Wake::Update(Err(_)) => {
                    session.reattach().await?;
                    updates = state.watch(session).await?;
                }
                Wake::Tick => observer.tick(),
                Wake::ExplainWait => {
                    let unended = state.unended.iter().map(|id| &state.entries[id].job);
                    explain_wait(session, unended, observer).await?;
                }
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
                    let ids = state.unended_ids();
                    let why = "interrupted by Ctrl-C";
                    session
                        .request(async |client| client.signal(ids.clone(), stop, why).await)
                        .await?;
                }
            }
        }
        Ok(Followed { entries: state.entries.into_values().collect(), signal })
    }
}

impl FollowState {
    fn new(jobs: Vec<JobStatus>) -> Self {
        let entry =
            |status: JobStatus| (status.job.id, JobStatus { waiting: None, ..status }.into());
        let entries: BTreeMap<_, _> = jobs.into_iter().map(entry).collect();
        Self { unended: entries.keys().copied().collect(), entries, last_events: BTreeMap::new() }
    }

    fn unended_ids(&self) -> Vec<JobId> {
        self.unended.iter().copied().collect()
    }

    async fn watch(&self, session: &mut Session) -> Result<Updates> {
        session.request(async |client| client.watch(self.unended_ids()).await).await
    }

    /// Records an update and passes it to the observer. Events and rounds that a new daemon repeats
    /// are skipped, and those from before `since` are recorded but not shown.
    fn apply(
        &mut self,
        update: Update,
        since: Timestamp,
        observer: &mut impl Observer,
    ) -> Result<()> {
        match update {
            Update::Halted(reason) => return Err(Halted(reason).into()),
            Update::Job(job) => {
                observer.job(&job);
                if job.ending.is_some() {
                    self.unended.remove(&job.id);
                }
                self.entries.entry(job.id).and_modify(|entry| entry.job = *job);
            }
            Update::Event(id, number, event) => {
                if let Some(JobView { job, history, .. }) = self.entries.get_mut(&id)
                    && self.last_events.get(&id) < Some(&number)
                {
                    if event.at >= since {
                        observer.event(job, &event);
                    }
                    self.last_events.insert(id, number);
                    history.events.push(event);
                }
            }
            Update::Rental(rental) => {
                for id in rental.assignments.iter().map(|assignment| assignment.job).unique() {
                    let Some(JobView { rentals, .. }) = self.entries.get_mut(&id) else { continue };
                    rentals.retain(|known| known.id != rental.id);
                    rentals.push((*rental).clone());
                    observer.rentals(id, rentals);
                }
            }
            Update::Round(id, round) => {
                if let Some(JobView { job, history, .. }) = self.entries.get_mut(&id)
                    && history.rounds.len() < round.number as usize
                {
                    if round.ended >= since {
                        observer.round(job, &round);
                    }
                    history.rounds.push(round);
                }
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

/// Tells the observer why the first job is waiting, if none of the jobs has a process.
async fn explain_wait<'a>(
    session: &mut Session,
    mut jobs: impl Iterator<Item = &'a Job> + Clone,
    observer: &mut impl Observer,
) -> Result<()> {
    let is_busy = |job: &Job| {
        job.state() == State::Running
            && job.active_members().any(|member| member.workspace_info.is_some())
    };
    if jobs.clone().any(is_busy) {
        return Ok(());
    }
    let Some(first) = jobs.next() else { return Ok(()) };
    for JobStatus { job, waiting, .. } in session.statuses([first.id]).await? {
        if let Some(why) = &waiting {
            observer.waiting(&job, why);
        }
    }
    Ok(())
}
