//! Keeps each sweep within its `max_parallel` cap.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Job, JobId, Sweep};

/// The gate of each capped sweep, by the sweep's first job.
#[derive(Default)]
pub(super) struct Sweeps(BTreeMap<JobId, Gate>);

#[derive(Default)]
struct Gate {
    /// The jobs that are offered or running.
    active: BTreeSet<JobId>,
    /// The jobs that only the cap holds back.
    waiting: BTreeSet<JobId>,
}

impl Sweeps {
    /// Gives the job a place if one is free, and otherwise puts it in line. Returns whether the job
    /// has a place.
    pub fn try_enter(&mut self, job: &Job) -> bool {
        let Some((gate, cap)) = self.gate(job) else { return true };
        let has_place = gate.active.contains(&job.id) || gate.active.len() < cap as usize;
        if has_place {
            self.enter(job);
        } else {
            gate.waiting.insert(job.id);
        }
        has_place
    }

    /// Returns whether the cap alone holds the job back.
    pub fn is_in_line(&self, job: &Job) -> bool {
        let gate = job.sweep.as_ref().and_then(|sweep| self.0.get(&sweep.first));
        gate.is_some_and(|gate| gate.waiting.contains(&job.id))
    }

    /// Gives a place to a job that runs already. If that exceeds the cap, this returns all the jobs
    /// that have a place.
    pub fn reenter(&mut self, job: &Job) -> Vec<JobId> {
        self.enter(job);
        let crowded = self.gate(job).filter(|(gate, cap)| gate.active.len() > *cap as usize);
        crowded.map(|(gate, _)| gate.active.iter().copied().collect()).unwrap_or_default()
    }

    fn enter(&mut self, job: &Job) {
        if let Some((gate, _)) = self.gate(job) {
            gate.waiting.remove(&job.id);
            gate.active.insert(job.id);
        }
    }

    /// Removes the job from its sweep's gate. Returns the next job in line, if a place is free.
    pub fn leave(&mut self, job: &Job) -> Option<JobId> {
        let (gate, cap) = self.gate(job)?;
        gate.waiting.remove(&job.id);
        gate.active.remove(&job.id);
        let next = gate.waiting.first().copied().filter(|_| gate.active.len() < cap as usize);
        if gate.active.is_empty() && gate.waiting.is_empty() {
            self.0.remove(&job.sweep.as_ref()?.first);
        }
        next
    }

    fn gate(&mut self, job: &Job) -> Option<(&mut Gate, u32)> {
        let Some(Sweep { first, max_parallel: Some(cap) }) = job.sweep else { return None };
        Some((self.0.entry(first).or_default(), cap))
    }
}
