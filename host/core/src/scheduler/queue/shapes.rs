//! Groups queued jobs by what they ask of the fleet. When a machine comes or goes, each group is
//! checked once, however long the queue is.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use itertools::Itertools;

use super::admission::HoldReason;
use crate::{JobId, JobSpec, Needs};

/// The cached result of a job's last feasibility check.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Feasibility {
    /// The result is the same for every job of this shape.
    Shared(Shape, Option<HoldReason>),
    /// The job has no shared result, and is reviewed after every change in the fleet.
    Own,
}

#[derive(Default)]
pub(super) struct Shapes {
    groups: BTreeMap<Feasibility, BTreeSet<JobId>>,
    feasibility_by_job: BTreeMap<JobId, Feasibility>,
}

impl Shapes {
    pub fn insert(&mut self, id: JobId, feasibility: Feasibility) {
        self.forget(id);
        self.groups.entry(feasibility.clone()).or_default().insert(id);
        self.feasibility_by_job.insert(id, feasibility);
    }

    pub fn forget(&mut self, id: JobId) {
        let Some(feasibility) = self.feasibility_by_job.remove(&id) else { return };
        let Some(group) = self.groups.get_mut(&feasibility) else { return };
        let was_in_group = group.remove(&id);
        if was_in_group && group.is_empty() {
            self.groups.remove(&feasibility);
        }
    }

    /// Returns the jobs whose cached result may be out of date, in order of id.
    pub fn outdated(&self, hold_now: impl Fn(&JobSpec) -> Option<HoldReason>) -> Vec<JobId> {
        let groups = self.groups.iter().filter(|(feasibility, _)| match feasibility {
            Feasibility::Shared(Shape(spec), hold) => hold_now(spec) != *hold,
            Feasibility::Own => true,
        });
        groups.map(|(_, ids)| ids).kmerge().copied().collect()
    }
}

/// The spec of a job that rents nothing. Shapes are compared only by the fields that decide whether
/// the fleet could hold the job.
#[derive(Clone)]
pub(super) struct Shape(pub Arc<JobSpec>);

impl Shape {
    fn roles(&self) -> impl Iterator<Item = impl Ord> {
        self.0.roles.iter().map(|role| {
            let Needs { cpus, memory_mib, gpus, gpu_share, gpu_model, vram_mib, gpus_optional: _ } =
                &role.needs;
            (
                role.slots,
                role.optional_slots,
                cpus,
                memory_mib,
                gpus,
                gpu_share,
                gpu_model,
                vram_mib,
            )
        })
    }
}

impl Ord for Shape {
    fn cmp(&self, other: &Self) -> Ordering {
        let machines = (&self.0.on, self.0.rents_all).cmp(&(&other.0.on, other.0.rents_all));
        machines.then_with(|| self.roles().cmp(other.roles()))
    }
}

impl PartialOrd for Shape {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Shape {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Shape {}
