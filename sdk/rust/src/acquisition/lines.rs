//! The jobs that have vacant slots. Those that ask the same stand in one line, so that a sweep of
//! thousands costs a policy no more than the few at its head.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Excluded, Unbounded},
    rc::Rc,
};

use super::{Job, MarketId, Marketplace};
use crate::JobId;

/// What came of a job's turn in [`Marketplace::serve`].
#[derive(Clone, Debug, PartialEq)]
pub enum Turn {
    /// It needs nothing more for now.
    Served,
    /// It must wait, for a reason such as "waits for a spot machine", and so must the later jobs
    /// that ask the same. Their users are told.
    Wait(String),
    /// The same, but what their users were last told stands.
    Pass,
}

type Rank = (Reverse<i32>, JobId);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Wants {
    runs: bool,
    markets: Vec<MarketId>,
    sizes: Vec<(u32, u32)>,
    vacant: Vec<u32>,
    machines: Vec<String>,
    estimate: Option<u64>,
    params: String,
    labels: Vec<(String, String)>,
}

impl Wants {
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
struct Line {
    jobs: BTreeSet<Rank>,
    /// Why all but the first were last told that they wait.
    told: Option<String>,
}

#[derive(Debug, Default)]
pub(super) struct Lines(BTreeMap<Rc<Wants>, Line>);

impl Lines {
    pub fn join(&mut self, job: &Job) {
        if !job.vacant.is_empty() {
            let line = self.0.entry(Rc::new(Wants::of(job))).or_default();
            line.jobs.insert((Reverse(job.priority), job.id));
            line.told = None;
        }
    }

    pub fn leave(&mut self, job: &Job) {
        let wants = Wants::of(job);
        let Some(line) = self.0.get_mut(&wants) else { return };
        line.jobs.remove(&(Reverse(job.priority), job.id));
        if line.jobs.is_empty() {
            self.0.remove(&wants);
        }
    }
}

impl Marketplace {
    /// Gives each job with vacant slots a turn, by priority and then in the order of submission.
    /// Once one must wait, the later ones with the same roles, markets, vacant slots, owned
    /// machines, estimate and params are passed over.
    pub fn serve(&mut self, mut turn: impl FnMut(&mut Self, &Job) -> Turn) {
        let head = |(wants, line): (&Rc<Wants>, &Line)| Some((*line.jobs.first()?, wants.clone()));
        let mut heads: BTreeMap<_, _> = self.lines.0.iter().filter_map(head).collect();
        while let Some((rank, wants)) = heads.pop_first() {
            let job = self.job(rank.1);
            let outcome = job.map_or(Turn::Served, |job| turn(self, &job));
            let Some(line) = self.lines.0.get_mut(&wants) else {
                if let Turn::Wait(reason) = outcome {
                    self.explain(rank.1, reason);
                }
                continue;
            };
            let mut later = line.jobs.range((Excluded(rank), Unbounded));
            match outcome {
                Turn::Served => heads.extend(later.next().map(|&next| (next, wants))),
                Turn::Pass => {}
                Turn::Wait(reason) => {
                    let is_news = line.told.replace(reason.clone()).as_ref() != Some(&reason);
                    let later: Vec<_> = later.take_while(|_| is_news).map(|&(_, id)| id).collect();
                    later.into_iter().chain([rank.1]).for_each(|id| self.explain(id, &reason));
                }
            }
        }
    }
}
