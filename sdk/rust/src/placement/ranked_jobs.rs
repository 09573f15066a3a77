//! Jobs in an order of the policy's choosing, at a cost that does not grow with the queue.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use super::Job;
use crate::JobId;

/// The index behind a [`Ranking`](super::Ranking).
#[derive(Debug)]
pub(super) struct RankedJobs<K> {
    running: Vec<(K, JobId)>,
    /// The waiting jobs, grouped by shape. If one job of a shape does not fit, a walk can skip the
    /// rest.
    waiting: BTreeMap<Shape, BTreeSet<(K, JobId)>>,
    places: BTreeMap<JobId, (Shape, K)>,
}

/// The properties of a job that decide whether it fits.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Shape {
    members: Vec<Member>,
    machines: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Member {
    amounts: [u64; 5],
    models: Option<Vec<String>>,
}

impl Shape {
    fn of(job: &Job) -> Self {
        let needs = job.wanted_slots().into_iter().filter_map(|slot| job.needs(slot));
        let members = needs.map(|n| Member {
            amounts: [n.gpus.into(), n.gpu_share.into(), n.vram_mib, n.cpus.into(), n.memory_mib],
            models: n.gpu_models.clone(),
        });
        Self { members: members.collect(), machines: job.machines.clone() }
    }
}

/// The result of visiting a job in [`Ranking::walk_waiting`](super::Ranking::walk_waiting).
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Visit {
    /// The walk continues with the next job.
    Next,
    /// The job did not fit, and no more resources will become free during this walk.
    NoRoom,
}

impl<K> Default for RankedJobs<K> {
    fn default() -> Self {
        Self { running: Vec::new(), waiting: BTreeMap::new(), places: BTreeMap::new() }
    }
}

impl<K: Ord + Copy> RankedJobs<K> {
    pub fn insert_waiting(&mut self, job: &Job, key: K) {
        let shape = Shape::of(job);
        self.waiting.entry(shape.clone()).or_default().insert((key, job.id));
        self.places.insert(job.id, (shape, key));
    }

    pub fn replace_running(&mut self, running: impl Iterator<Item = (K, JobId)>) {
        self.running.clear();
        self.running.extend(running);
        self.running.sort_unstable();
    }

    /// Returns the running jobs that rank behind some waiting job, in order.
    pub fn preemptible(&self) -> &[(K, JobId)] {
        let first_waiting = self.waiting.values().filter_map(BTreeSet::first).min();
        let is_safe = |running: &(K, JobId)| first_waiting.is_none_or(|first| running < first);
        &self.running[self.running.partition_point(is_safe)..]
    }

    /// Visits the waiting jobs in order, by merging the queues of all shapes.
    pub fn walk_waiting(&self, mut visit: impl FnMut(&(K, JobId)) -> Visit) {
        let mut queues: Vec<_> = self.waiting.values().map(BTreeSet::iter).collect();
        let heads = queues
            .iter_mut()
            .enumerate()
            .filter_map(|(queue, jobs)| Some(Reverse((jobs.next()?, queue))));
        let mut heads: BinaryHeap<_> = heads.collect();
        while let Some(Reverse((job, queue))) = heads.pop() {
            if visit(job) == Visit::Next {
                heads.extend(queues[queue].next().map(|next| Reverse((next, queue))));
            }
        }
    }

    pub fn remove_waiting(&mut self, id: JobId) {
        if let Some((shape, key)) = self.places.remove(&id)
            && let Some(queue) = self.waiting.get_mut(&shape)
        {
            queue.remove(&(key, id));
            if queue.is_empty() {
                self.waiting.remove(&shape);
            }
        }
    }
}
