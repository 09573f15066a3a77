//! Jobs in an order of the policy's choosing, at a cost that does not grow with the queue.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use super::{Cluster, Job};
use crate::JobId;

/// The jobs, lowest key first, and in the order of submission where keys are equal.
///
/// Keep one in the policy, and [`update`](Self::update) it at the start of every call.
#[derive(Debug)]
pub struct Ranking<K> {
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

/// The result of visiting a job in [`Ranking::walk_waiting`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Visit {
    /// The walk continues with the next job.
    Next,
    /// The job did not fit, and no more resources will become free during this walk.
    NoRoom,
}

impl<K> Default for Ranking<K> {
    fn default() -> Self {
        Self { running: Vec::new(), waiting: BTreeMap::new(), places: BTreeMap::new() }
    }
}

impl<K: Ord + Copy> Ranking<K> {
    /// Asks for the keys of the running jobs, and of the others that have changed. So a job's key
    /// may change with the time only while it runs.
    pub fn update(&mut self, cluster: &Cluster, mut key: impl FnMut(&Job) -> K) {
        for id in cluster.changed() {
            self.forget(id);
            if let Some(job) = cluster.job(id).filter(|job| !job.is_running()) {
                let shape = Shape::of(job);
                let key = key(job);
                self.waiting.entry(shape.clone()).or_default().insert((key, id));
                self.places.insert(id, (shape, key));
            }
        }
        self.running.clear();
        self.running.extend(cluster.running().map(|job| (key(job), job.id)));
        self.running.sort_unstable();
    }

    /// Visits the jobs that were waiting at the last update, in order. After [`Visit::NoRoom`], the
    /// walk skips the jobs that have the same needs.
    pub fn walk_waiting(&self, mut visit: impl FnMut(JobId) -> Visit) {
        self.walk_keys(|&(_, id)| visit(id));
    }

    /// Returns the running jobs that rank behind some waiting job, in order.
    pub(super) fn preemptible(&self) -> &[(K, JobId)] {
        let first_waiting = self.waiting.values().filter_map(BTreeSet::first).min();
        let is_safe = |running: &(K, JobId)| first_waiting.is_none_or(|first| running < first);
        &self.running[self.running.partition_point(is_safe)..]
    }

    pub(super) fn walk_keys(&self, mut visit: impl FnMut(&(K, JobId)) -> Visit) {
        let mut lines: Vec<_> = self.waiting.values().map(BTreeSet::iter).collect();
        let heads = lines
            .iter_mut()
            .enumerate()
            .filter_map(|(line, jobs)| Some(Reverse((jobs.next()?, line))));
        let mut heads: BinaryHeap<_> = heads.collect();
        while let Some(Reverse((job, line))) = heads.pop() {
            if visit(job) == Visit::Next {
                heads.extend(lines[line].next().map(|next| Reverse((next, line))));
            }
        }
    }

    fn forget(&mut self, id: JobId) {
        if let Some((shape, key)) = self.places.remove(&id)
            && let Some(line) = self.waiting.get_mut(&shape)
        {
            line.remove(&(key, id));
            if line.is_empty() {
                self.waiting.remove(&shape);
            }
        }
    }
}
