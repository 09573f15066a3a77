//! Queues of the jobs that have vacant slots. Jobs with the same requirements share a queue, so
//! that a sweep of thousands costs a policy no more than the few at its head.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Excluded, Unbounded},
    rc::Rc,
};

use super::{Job, MarketId, Marketplace};
use crate::JobId;

/// The result of a job's turn in [`Marketplace::serve`].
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
pub(super) struct JobQueues(BTreeMap<Rc<Requirements>, JobQueue>);

impl JobQueues {
    pub fn join(&mut self, job: &Job) {
        if !job.vacant.is_empty() {
            let queue = self.0.entry(Rc::new(Requirements::of(job))).or_default();
            queue.jobs.insert((Reverse(job.priority), job.id));
            queue.last_reason = None;
        }
    }

    pub fn leave(&mut self, job: &Job) {
        let requirements = Requirements::of(job);
        let Some(queue) = self.0.get_mut(&requirements) else { return };
        queue.jobs.remove(&(Reverse(job.priority), job.id));
        if queue.jobs.is_empty() {
            self.0.remove(&requirements);
        }
    }
}

impl Marketplace {
    /// Gives each job with vacant slots a turn, by priority and then in the order of submission.
    /// Once one must wait, the later ones with the same roles, markets, vacant slots, owned
    /// machines, estimate and params are passed over.
    pub fn serve(&mut self, mut turn: impl FnMut(&mut Self, &Job) -> Turn) {
        let head = |(requirements, queue): (&Rc<Requirements>, &JobQueue)| {
            Some((*queue.jobs.first()?, requirements.clone()))
        };
        let mut heads: BTreeMap<_, _> = self.queues.0.iter().filter_map(head).collect();
        while let Some((rank, requirements)) = heads.pop_first() {
            let job = self.job(rank.1);
            let outcome = job.map_or(Turn::Served, |job| turn(self, &job));
            let Some(queue) = self.queues.0.get_mut(&requirements) else {
                if let Turn::Wait(reason) = outcome {
                    self.explain(rank.1, reason);
                }
                continue;
            };
            let mut later = queue.jobs.range((Excluded(rank), Unbounded));
            match outcome {
                Turn::Served => heads.extend(later.next().map(|&next| (next, requirements))),
                Turn::Pass => {}
                Turn::Wait(reason) => {
                    let is_new_reason =
                        queue.last_reason.replace(reason.clone()).as_ref() != Some(&reason);
                    let later: Vec<_> =
                        later.take_while(|_| is_new_reason).map(|&(_, id)| id).collect();
                    later.into_iter().chain([rank.1]).for_each(|id| self.explain(id, &reason));
                }
            }
        }
    }
}
