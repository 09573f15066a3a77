//! Following jobs to their end, through any change of holder.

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

use crate::{output::terminal::say, reading::Entry, session::Session, signals::Signals};

const TICK: Duration = Duration::from_millis(100);
/// How often to ask why nothing runs.
const CURIOSITY: Duration = Duration::from_secs(2);

/// What the first and the second Ctrl-C do. A third only leaves.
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
    /// Whether nobody is looking any more.
    fn is_deserted(&self) -> bool {
        false
    }
}

pub struct Follower {
    pub signals: Signals,
    /// Whether Ctrl-C cancels the jobs, or only ends the following.
    pub owns_jobs: bool,
    /// What happened before this moment is not shown.
    pub since: Timestamp,
}

pub struct Followed {
    pub entries: Vec<Entry>,
    /// The signal that cut it short, or that cancelled the jobs.
    pub signal: Option<Signal>,
}

/// The jobs as far as they have been followed.
struct Seen {
    entries: BTreeMap<JobId, Entry>,
    last_events: BTreeMap<JobId, u64>,
    /// Those whose end has not been seen.
    open: BTreeSet<JobId>,
}

enum Wake {
    Update(Result<Update>),
    Tick,
    Curiosity,
    Suspend,
    Signal(Signal),
}

impl Follower {
    /// For jobs that are somebody else's business, from now on.
    pub fn onlooker() -> Result<Self> {
        Ok(Self { signals: Signals::catch()?, owns_jobs: false, since: now() })
    }

    pub async fn follow(
        &mut self,
        session: &mut Session,
        jobs: Vec<JobStatus>,
        observer: &mut impl Observer,
    ) -> Result<Followed> {
        let mut seen = Seen::of(jobs);
        let mut updates = seen.watch(session).await?;
        let mut suspend = unix::signal(SignalKind::from_raw(process::Signal::TSTP.as_raw()))?;
        let (mut ticks, mut curiosity) = (every(TICK), every(CURIOSITY));
        let (mut escalation, mut signal) = (ESCALATION.into_iter(), None);

        while !seen.open.is_empty() && !observer.is_deserted() {
            let wake = tokio::select! {
                update = updates.next() => Wake::Update(update),
                _ = ticks.tick() => Wake::Tick,
                _ = curiosity.tick() => Wake::Curiosity,
                _ = suspend.recv() => Wake::Suspend,
                caught = self.signals.next() => Wake::Signal(caught),
            };
            match wake {
                Wake::Update(Ok(update)) => seen.take(update, self.since, observer)?,
                Wake::Update(Err(_)) => {
                    session.reattach().await?;
                    updates = seen.watch(session).await?;
                }
                Wake::Tick => observer.tick(),
                Wake::Curiosity => {
                    let open = seen.open.iter().map(|id| &seen.entries[id].job);
                    explain(session, open, observer).await?;
                }
                // A suspended holder would freeze every terminal's jobs.
                Wake::Suspend => {
                    session.step_aside().await?;
                    kill_process(getpid(), process::Signal::STOP)?;
                }
                Wake::Signal(caught) => {
                    signal = Some(caught);
                    let step =
                        escalation.next().filter(|_| caught == Signal::Int && self.owns_jobs);
                    let Some((stop, notice)) = step else { break };
                    say(notice);
                    let (ids, why) = (seen.open_ids(), "interrupted by Ctrl-C");
                    session.ask(async |client| client.signal(ids.clone(), stop, why).await).await?;
                }
            }
        }
        Ok(Followed { entries: seen.entries.into_values().collect(), signal })
    }
}

impl Seen {
    fn of(jobs: Vec<JobStatus>) -> Self {
        let entry =
            |status: JobStatus| (status.job.id, JobStatus { waiting: None, ..status }.into());
        let entries: BTreeMap<_, _> = jobs.into_iter().map(entry).collect();
        Self { open: entries.keys().copied().collect(), entries, last_events: BTreeMap::new() }
    }

    fn open_ids(&self) -> Vec<JobId> {
        self.open.iter().copied().collect()
    }

    async fn watch(&self, session: &mut Session) -> Result<Updates> {
        session.ask(async |client| client.watch(self.open_ids()).await).await
    }

    /// What a new holder repeats is passed over, and what happened before `since` is not shown.
    fn take(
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
                    self.open.remove(&job.id);
                }
                self.entries.entry(job.id).and_modify(|entry| entry.job = *job);
            }
            Update::Event(id, number, event) => {
                if let Some(Entry { job, history, .. }) = self.entries.get_mut(&id)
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
                    let Some(Entry { rentals, .. }) = self.entries.get_mut(&id) else { continue };
                    rentals.retain(|known| known.id != rental.id);
                    rentals.push((*rental).clone());
                    observer.rentals(id, rentals);
                }
            }
            Update::Round(id, round) => {
                if let Some(Entry { job, history, .. }) = self.entries.get_mut(&id)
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

fn every(period: Duration) -> Interval {
    let mut interval = interval_at(Instant::now() + period, period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}

/// When none of the jobs has a process, says why the first does not.
async fn explain<'a>(
    session: &mut Session,
    mut jobs: impl Iterator<Item = &'a Job> + Clone,
    observer: &mut impl Observer,
) -> Result<()> {
    let is_busy = |job: &Job| {
        job.state() == State::Running
            && job.active_members().any(|member| member.workspace_info.is_some())
    };
    let (false, Some(first)) = (jobs.clone().any(is_busy), jobs.next()) else { return Ok(()) };
    for JobStatus { job, waiting, .. } in session.statuses([first.id]).await? {
        waiting.inspect(|why| observer.waiting(&job, why));
    }
    Ok(())
}
