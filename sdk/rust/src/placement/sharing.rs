//! Reallocates the fleet by rank, without moving a job that may go on running.

use super::{Cluster, Fleet, Job, Ranking, Visit};
use crate::{JobId, Placement};

impl Cluster {
    /// Reallocates the whole fleet to the jobs in rank order, skipping those that do not fit. A
    /// running job that still fits stays where it is, and one that does not is preempted. Resources
    /// are reserved for a job that is still stopping.
    pub fn run_by_rank<K: Ord + Copy>(&mut self, ranking: &Ranking<K>) {
        let Draft { starts, to_preempt, .. } = self.draft(ranking);
        let starts: Vec<_> = starts.into_iter().map(|(job, at)| (job.id, at)).collect();
        to_preempt.into_iter().for_each(|id| self.preempt(id));
        let (kept, starts): (Vec<_>, Vec<_>) =
            starts.into_iter().partition(|(id, _)| self.jobs[id].is_stopping());
        starts.into_iter().for_each(|(id, placements)| self.start(id, placements));
        // Lost and optional members take what is left over.
        kept.iter().for_each(|(id, placements)| self.fleet.claim(&self.jobs[id], placements));
        self.refill();
        kept.iter().for_each(|(id, placements)| self.fleet.release(&self.jobs[id], placements));
    }

    fn draft<K: Ord + Copy>(&self, ranking: &Ranking<K>) -> Draft<'_> {
        let mut draft =
            Draft { fleet: self.fleet.clone(), starts: Vec::new(), to_preempt: Vec::new() };
        let preemptible = ranking.preemptible().iter().map(|rank| (rank, &self.jobs[&rank.1]));
        let preemptible: Vec<_> = preemptible.collect();
        preemptible.iter().for_each(|(_, job)| draft.fleet.release(job, &job.placed));

        let mut running = preemptible.into_iter().peekable();
        ranking.walk_keys(|rank| {
            while let Some((_, job)) = running.next_if(|(ahead, _)| *ahead < rank) {
                draft.keep(job);
            }
            draft.admit(&self.jobs[&rank.1])
        });
        running.for_each(|(_, job)| draft.keep(job));
        draft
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
