//! Queued jobs, grouped by what they ask of the fleet. When a machine comes or goes, each group is
//! looked at once, however long the queue is.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use itertools::Itertools;

use super::offering::Hold;
use crate::{JobId, JobSpec, Needs};

/// How the fleet stood to a job when that was last reviewed.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    /// It stands so to every job of that shape.
    Shared(Shape, Option<Hold>),
    /// Any change in the fleet may matter to it.
    Own,
}

#[derive(Default)]
pub(super) struct Shapes {
    groups: BTreeMap<Standing, BTreeSet<JobId>>,
    standings: BTreeMap<JobId, Standing>,
}

impl Shapes {
    pub fn file(&mut self, id: JobId, standing: Standing) {
        self.forget(id);
        self.groups.entry(standing.clone()).or_default().insert(id);
        self.standings.insert(id, standing);
    }

    pub fn forget(&mut self, id: JobId) {
        if let Some(standing) = self.standings.remove(&id)
            && let Some(group) = self.groups.get_mut(&standing)
            && (group.remove(&id) && group.is_empty())
        {
            self.groups.remove(&standing);
        }
    }

    /// The jobs, in order, to which the fleet may no longer stand as it did.
    pub fn outdated(&self, hold_now: impl Fn(&JobSpec) -> Option<Hold>) -> Vec<JobId> {
        let groups = self.groups.iter().filter(|(standing, _)| match standing {
            Standing::Shared(Shape(spec), hold) => hold_now(spec) != *hold,
            Standing::Own => true,
        });
        groups.map(|(_, ids)| ids).kmerge().copied().collect()
    }
}

/// A job that rents nothing, compared by all that decides whether the fleet could hold it.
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
