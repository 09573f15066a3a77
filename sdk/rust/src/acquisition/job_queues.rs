//! The jobs, and queues of those that have vacant slots. Jobs with the same requirements share a
//! queue, so that a sweep of thousands costs a policy no more than the few at its head.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Excluded, Unbounded},
    rc::Rc,
};

use super::{Job, MarketId};
use crate::JobId;

/// The result of a job's turn in [`Marketplace::serve`](super::Marketplace::serve).
#[derive(Clone, Debug, PartialEq)]
pub enum Turn {
    /// The job needs nothing more for now.
    Served,
    /// The job must wait, for a reason such as "waits for a spot machine", and so must the later
    /// jobs with the same requirements. Their users are told the reason.
    Wait(String),
    /// The jobs wait as with `Wait`, but keep their last explanation.
    Pass,
}

type Rank = (Reverse<i32>, JobId);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Requirements {
    runs: bool,
    markets: Vec<MarketId>,
    sizes: Vec<(u32, u32)>,
    vacant: Vec<u32>,
    machines: Vec<String>,
    estimate: Option<u64>,
    params: String,
    labels: Vec<(String, String)>,
}

impl Requirements {
    fn of(job: &Job) -> Self {
        Self {
            runs: job.started.is_some(),
            markets: job.markets.clone(),
            sizes: job.roles.iter().map(|role| (role.slots, role.min_slots)).collect(),
            vacant: job.vacant.clone(),
            machines: job.machines.clone(),
            estimate: job.progress.estimate,
            params: job.params.clone(),
            labels: job.labels.clone(),
        }
    }
}

#[derive(Debug, Default)]
struct JobQueue {
    jobs: BTreeSet<Rank>,
    /// The reason for waiting that was last sent for the jobs behind the first.
    last_reason: Option<String>,
}

#[derive(Debug, Default)]
pub(super) struct JobQueues {
    jobs: BTreeMap<JobId, Rc<Job>>,
    queues: BTreeMap<Rc<Requirements>, JobQueue>,
}

/// A job's place in its queue.
pub(super) struct Position {
    rank: Rank,
    queue: Rc<Requirements>,
}

impl Position {
    pub fn job(&self) -> JobId {
        self.rank.1
    }
}

/// The next job of each queue that still gets turns.
pub(super) struct Heads(BTreeMap<Rank, Rc<Requirements>>);

impl Heads {
    /// Removes the job whose turn is next.
    pub fn pop(&mut self) -> Option<Position> {
        self.0.pop_first().map(|(rank, queue)| Position { rank, queue })
    }
}

impl JobQueues {
    pub fn get(&self, id: JobId) -> Option<&Rc<Job>> {
        self.jobs.get(&id)
    }

    pub fn all(&self) -> impl Iterator<Item = &Rc<Job>> {
        self.jobs.values()
    }

    /// Adds a job. An earlier version of it must have been removed.
    pub fn insert(&mut self, job: Rc<Job>) {
        if !job.vacant.is_empty() {
            let queue = self.queues.entry(Rc::new(Requirements::of(&job))).or_default();
            queue.jobs.insert((Reverse(job.priority), job.id));
            queue.last_reason = None;
        }
        self.jobs.insert(job.id, job);
    }

    pub fn remove(&mut self, id: JobId) -> Option<Rc<Job>> {
        let job = self.jobs.remove(&id)?;
        let requirements = Requirements::of(&job);
        if let Some(queue) = self.queues.get_mut(&requirements) {
            queue.jobs.remove(&(Reverse(job.priority), id));
            if queue.jobs.is_empty() {
                self.queues.remove(&requirements);
            }
        }
        Some(job)
    }

    /// Marks these slots of a job as no longer vacant.
    pub fn fill_slots(&mut self, id: JobId, slots: &[u32]) {
        if let Some(mut job) = self.remove(id) {
            Rc::make_mut(&mut job).vacant.retain(|slot| !slots.contains(slot));
            self.insert(job);
        }
    }

    pub fn heads(&self) -> Heads {
        let heads = self
            .queues
            .iter()
            .filter_map(|(requirements, queue)| Some((*queue.jobs.first()?, requirements.clone())));
        Heads(heads.collect())
    }

    /// Adds the job that comes after `served` in the same queue to `heads`, if there is one.
    pub fn advance(&self, heads: &mut Heads, served: Position) {
        let queue = self.queues.get(&served.queue);
        if let Some(&next) = queue.and_then(|queue| queue.behind(served.rank).next()) {
            heads.0.insert(next, served.queue);
        }
    }

    /// Records why the jobs behind `position` wait, and returns them if the reason is new.
    pub fn record_reason(&mut self, position: &Position, reason: &str) -> Vec<JobId> {
        let Some(queue) = self.queues.get_mut(&position.queue) else { return Vec::new() };
        if queue.last_reason.as_deref() == Some(reason) {
            return Vec::new();
        }
        queue.last_reason = Some(reason.into());
        queue.behind(position.rank).map(|&(_, id)| id).collect()
    }
}

impl JobQueue {
    fn behind(&self, rank: Rank) -> impl Iterator<Item = &Rank> {
        self.jobs.range((Excluded(rank), Unbounded))
    }
}
