//! Following jobs to their end, through any change of holder.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use anyhow::Result;
use itertools::Itertools;
use rustix::process::{self, getpid, kill_process};
use schedhost_core::{Event, Job, JobId, Round, Signal, State, Timestamp};
use schedhost_runtime::protocol::{History, JobStatus, Scope, Selection, Update};
use tokio::{
    signal::unix::{self, SignalKind},
    time::{MissedTickBehavior, interval},
};

use crate::{output::terminal::say, reading::Entry, session::Session};

const TICK: Duration = Duration::from_millis(100);
/// How often to ask why nothing runs.
const CURIOSITY: Duration = Duration::from_secs(2);

/// The scheduler stopped before the jobs had ended.
#[derive(Debug)]
pub struct Halted(String);

impl fmt::Display for Halted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; the jobs' processes go on, and `schedhost wait` reattaches", self.0)
    }
}

impl std::error::Error for Halted {}

/// Shows what happens to the jobs.
pub trait Observer {
    fn job(&mut self, _: &Job) {}
    fn event(&mut self, _: &Job, _: &Event) {}
    fn round(&mut self, _: &Job, _: &Round) {}
    fn waiting(&mut self, _: &Job, _why: &str) {}
    /// Called ten times a second.
    fn tick(&mut self) {}
    /// Whether nobody is looking any more.
    fn is_deserted(&self) -> bool {
        false
    }
}

/// The signals that end a command. From its creation on, none of them kills the process.
pub struct Signals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
    _hang_up: unix::Signal,
}

impl Signals {
    pub fn catch() -> Result<Self> {
        Ok(Self {
            interrupt: unix::signal(SignalKind::interrupt())?,
            terminate: unix::signal(SignalKind::terminate())?,
            _hang_up: unix::signal(SignalKind::hangup())?,
        })
    }

    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.interrupt.recv() => Signal::Int,
            _ = self.terminate.recv() => Signal::Term,
        }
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

struct Seen {
    job: Job,
    history: History,
    last_event: Option<u64>,
}

impl Follower {
    pub async fn follow(
        mut self,
        session: &mut Session,
        jobs: Vec<JobStatus>,
        observer: &mut impl Observer,
    ) -> Result<Followed> {
        let seen = jobs.into_iter().map(|JobStatus { job, .. }| {
            (job.id, Seen { job, history: History::default(), last_event: None })
        });
        let mut seen: BTreeMap<_, _> = seen.collect();
        let mut open: BTreeSet<_> = seen.keys().copied().collect();
        let (mut ticks, mut curiosity) = (interval(TICK), interval(CURIOSITY));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        curiosity.set_missed_tick_behavior(MissedTickBehavior::Delay);
        curiosity.reset();
        let mut suspend = unix::signal(SignalKind::from_raw(process::Signal::TSTP.as_raw()))?;
        let (mut escalation, mut signal) = ([Signal::Term, Signal::Kill].into_iter(), None);

        'watch: while !open.is_empty() {
            let mut updates = session
                .ask(async |client| client.watch(open.iter().copied().collect()).await)
                .await?;
            while !open.is_empty() {
                tokio::select! {
                    update = updates.next() => match update {
                        Ok(update) => self.take(update, &mut seen, observer)?.iter().for_each(|id| _ = open.remove(id)),
                        Err(_) => {
                            session.reattach().await?;
                            continue 'watch;
                        }
                    },
                    _ = ticks.tick() => {
                        observer.tick();
                        if observer.is_deserted() {
                            break 'watch;
                        }
                    }
                    _ = curiosity.tick() => explain(session, open.iter().map(|id| &seen[id].job), observer).await?,
                    // A suspended holder would freeze every terminal's jobs.
                    _ = suspend.recv() => {
                        session.step_aside().await?;
                        kill_process(getpid(), process::Signal::STOP)?;
                    }
                    caught = self.signals.next() => {
                        signal = Some(caught);
                        let cancel = escalation.next().filter(|_| caught == Signal::Int && self.owns_jobs);
                        let Some(cancel) = cancel else { break 'watch };
                        say(if cancel == Signal::Term { "Cancelling; Ctrl-C again kills at once." } else { "Killing." });
                        let ids = open.iter().copied().collect_vec();
                        session.ask(async |client| client.signal(ids.clone(), cancel, "interrupted by Ctrl-C").await).await?;
                    }
                }
            }
        }
        let entries = seen.into_values().map(|Seen { job, history, .. }| Entry {
            job,
            history,
            waiting: None,
        });
        Ok(Followed { entries: entries.collect(), signal })
    }

    /// Gives the id of a job that this update ends. What a new holder repeats is passed over.
    fn take(
        &self,
        update: Update,
        seen: &mut BTreeMap<JobId, Seen>,
        observer: &mut impl Observer,
    ) -> Result<Option<JobId>> {
        match update {
            Update::Halted(reason) => return Err(Halted(reason).into()),
            Update::Job(job) => {
                observer.job(&job);
                let ended = job.ending.is_some().then_some(job.id);
                seen.entry(job.id).and_modify(|seen| seen.job = *job);
                return Ok(ended);
            }
            Update::Event(id, number, event) => {
                if let Some(seen) = seen.get_mut(&id).filter(|seen| seen.last_event < Some(number))
                {
                    if event.at >= self.since {
                        observer.event(&seen.job, &event);
                    }
                    seen.last_event = Some(number);
                    seen.history.events.push(event);
                }
            }
            Update::Round(id, round) => {
                if let Some(seen) = seen
                    .get_mut(&id)
                    .filter(|seen| seen.history.rounds.len() < round.number as usize)
                {
                    if round.ended >= self.since {
                        observer.round(&seen.job, &round);
                    }
                    seen.history.rounds.push(round);
                }
            }
        }
        Ok(None)
    }
}

/// When none of the jobs has a process, says why the first does not.
async fn explain<'a>(
    session: &mut Session,
    mut jobs: impl Iterator<Item = &'a Job> + Clone,
    observer: &mut impl Observer,
) -> Result<()> {
    let is_busy = |job: &Job| {
        job.state() == State::Running && job.active_members().any(|member| member.site.is_some())
    };
    let (false, Some(first)) = (jobs.clone().any(is_busy), jobs.next()) else { return Ok(()) };
    for JobStatus { job, waiting } in
        session.ask(async |client| client.jobs(by_id([first.id])).await).await?
    {
        waiting.inspect(|why| observer.waiting(&job, why));
    }
    Ok(())
}

pub fn by_id(ids: impl IntoIterator<Item = JobId>) -> Selection {
    Selection {
        names: ids.into_iter().map(|id| id.to_string()).collect(),
        tags: Vec::new(),
        scope: Scope::All,
    }
}
