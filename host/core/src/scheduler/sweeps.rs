//! Keeping each sweep within its cap.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Job, JobId, Sweep};

/// By each capped sweep's first job.
#[derive(Default)]
pub(super) struct Sweeps(BTreeMap<JobId, Gate>);

#[derive(Default)]
struct Gate {
    /// Offered or running.
    inside: BTreeSet<JobId>,
    /// Held back by the cap alone.
    outside: BTreeSet<JobId>,
}

impl Sweeps {
    /// Says whether the job has a place. If not, it is in line for one.
    pub fn try_enter(&mut self, job: &Job) -> bool {
        let Some((gate, cap)) = self.gate(job) else { return true };
        let has_place = gate.inside.contains(&job.id) || gate.inside.len() < cap as usize;
        if has_place {
            self.enter(job);
        } else {
            gate.outside.insert(job.id);
        }
        has_place
    }

    /// Whether the cap alone holds the job back.
    pub fn is_in_line(&self, job: &Job) -> bool {
        let gate = job.sweep.as_ref().and_then(|sweep| self.0.get(&sweep.first));
        gate.is_some_and(|gate| gate.outside.contains(&job.id))
    }

    /// Takes in a job that runs already. If that breaks the cap, gives those that have a place.
    pub fn reenter(&mut self, job: &Job) -> Vec<JobId> {
        self.enter(job);
        let crowded = self.gate(job).filter(|(gate, cap)| gate.inside.len() > *cap as usize);
        crowded.map(|(gate, _)| gate.inside.iter().copied().collect()).unwrap_or_default()
    }

    fn enter(&mut self, job: &Job) {
        if let Some((gate, _)) = self.gate(job) {
            gate.outside.remove(&job.id);
            gate.inside.insert(job.id);
        }
    }

    /// Gives the job that is next in line, if that frees a place.
    pub fn leave(&mut self, job: &Job) -> Option<JobId> {
        let (gate, cap) = self.gate(job)?;
        gate.outside.remove(&job.id);
        gate.inside.remove(&job.id);
        let next = gate.outside.first().copied().filter(|_| gate.inside.len() < cap as usize);
        if gate.inside.is_empty() && gate.outside.is_empty() {
            self.0.remove(&job.sweep.as_ref()?.first);
        }
        next
    }

    fn gate(&mut self, job: &Job) -> Option<(&mut Gate, u32)> {
        let Some(Sweep { first, max_parallel: Some(cap) }) = job.sweep else { return None };
        Some((self.0.entry(first).or_default(), cap))
    }
}
