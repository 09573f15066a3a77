//! Reallocates the fleet by rank, without moving a job that may go on running.

use std::collections::BTreeMap;

use super::{Fleet, Job, Visit, ranked_jobs::RankedJobs};
use crate::{JobId, Placement};

pub(super) struct Reallocation {
    pub starts: Vec<(JobId, Vec<Placement>)>,
    pub to_preempt: Vec<JobId>,
}

impl Reallocation {
    pub fn plan<K: Ord + Copy>(
        fleet: &Fleet,
        jobs: &BTreeMap<JobId, Job>,
        ranking: &RankedJobs<K>,
    ) -> Self {
        let mut draft = Draft { fleet: fleet.clone(), starts: Vec::new(), to_preempt: Vec::new() };
        let preemptible = ranking.preemptible().iter().map(|rank| (rank, &jobs[&rank.1]));
        let preemptible: Vec<_> = preemptible.collect();
        preemptible.iter().for_each(|(_, job)| draft.fleet.release(job, &job.placed));

        let mut running = preemptible.into_iter().peekable();
        ranking.walk_waiting(|rank| {
            while let Some((_, job)) = running.next_if(|(ahead, _)| *ahead < rank) {
                draft.keep(job);
            }
            draft.admit(&jobs[&rank.1])
        });
        running.for_each(|(_, job)| draft.keep(job));
        let starts = draft.starts.into_iter().map(|(job, placements)| (job.id, placements));
        Self { starts: starts.collect(), to_preempt: draft.to_preempt }
    }
}

/// A tentative allocation. The jobs that have not started yet can still be moved.
struct Draft<'a> {
    fleet: Fleet,
    starts: Vec<(&'a Job, Vec<Placement>)>,
    to_preempt: Vec<JobId>,
}

impl<'a> Draft<'a> {
    fn admit(&mut self, job: &'a Job) -> Visit {
        let Some(placements) = self.fleet.place(job) else { return Visit::NoRoom };
        self.starts.push((job, placements));
        Visit::Next
    }

    fn keep(&mut self, job: &Job) {
        if !self.fleet.try_claim(job, &job.placed) && !self.replan_around(job) {
            self.to_preempt.push(job.id);
        }
    }

    /// Moves the planned starts so that `running` can stay, and returns whether they all still fit.
    /// If they do not, nothing changes.
    fn replan_around(&mut self, running: &Job) -> bool {
        let Self { fleet, starts, .. } = self;
        starts.iter().for_each(|(job, at)| fleet.release(job, at));
        fleet.claim(running, &running.placed);
        let moved: Vec<_> =
            starts.iter().map_while(|&(job, _)| Some((job, fleet.place(job)?))).collect();
        if moved.len() == starts.len() {
            *starts = moved;
            return true;
        }
        moved.iter().for_each(|(job, at)| fleet.release(job, at));
        fleet.release(running, &running.placed);
        starts.iter().for_each(|(job, at)| fleet.claim(job, at));
        false
    }
}
