//! EASY backfilling (Lifka, 1995). Jobs start in order until one does not fit. That job, the head,
//! gets a reservation, and later jobs may start only if they do not delay the head.

use std::cmp::Reverse;

use schedhost_sdk::{
    JobId, Placement,
    placement::{Cluster, Fleet, Job, Policy, Ranking, Visit},
};

#[derive(Default, serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Backfill {
    #[serde(skip)]
    queue: Ranking<Reverse<i32>>,
}

impl Policy for Backfill {
    fn schedule(&mut self, cluster: &mut Cluster) {
        self.queue.update(cluster, |job| Reverse(job.priority));
        cluster.refill();
        let Some(head) = cluster.start_in_order() else { return };
        cluster.explain(head, "is next, and has a reservation for when running jobs end");
        cluster.explain_newcomers("waits for room that the first job in line will not need");
        let Some(mut reservation) = Reservation::new(cluster, head) else { return };
        self.queue.walk_waiting(|id| reservation.try_backfill(cluster, id));
    }
}

struct Reservation {
    head: Job,
    /// The milliseconds until the head fits. This is zero if the head waits for a job with no
    /// estimate, because such a job may end at any moment.
    wait: u64,
    /// The resources that are free now.
    free_now: Fleet,
    /// The resources that will be free when the head starts.
    free_later: Fleet,
    /// Jobs that would have delayed the head, so that jobs with the same needs are not tried.
    rejected: Vec<Job>,
}

impl Reservation {
    fn new(cluster: &Cluster, head: JobId) -> Option<Self> {
        let head = cluster.job(head)?;
        let left = |job: &Job| job.time_left(cluster.now());
        let mut running: Vec<_> = cluster.running().collect();
        running.sort_by_key(|job| left(job).unwrap_or(u64::MAX));
        let mut free_later = cluster.fleet().clone();
        let mut wait = None;
        for ending in running.chunk_by(|a, b| left(a).is_some() && left(a) == left(b)) {
            for job in ending {
                free_later.release(job, &job.placed);
            }
            if free_later.find_room(head).is_some() {
                wait = Some(left(ending[0]).unwrap_or(0));
                break;
            }
        }
        let wait = wait?;
        Some(Self {
            head: head.clone(),
            wait,
            free_now: cluster.fleet().clone(),
            free_later,
            rejected: Vec::new(),
        })
    }

    fn try_backfill(&mut self, cluster: &mut Cluster, id: JobId) -> Visit {
        let job = cluster.job(id).filter(|job| !job.is_running() && !job.is_stopping());
        let Some(job) = job else { return Visit::Next };
        let ends_in_time = job.time_left(cluster.now()).is_some_and(|left| left <= self.wait);
        let is_alike = |other: &Job| other.roles == job.roles && other.machines == job.machines;
        if !ends_in_time && self.rejected.iter().any(is_alike) {
            return Visit::Next;
        }
        let Some(room) = self.free_now.find_room(job) else { return Visit::NoRoom };
        let room = if ends_in_time { Some(room) } else { self.claim_unreserved(job, room) };
        match room {
            Some(room) => {
                self.free_now.claim(job, &room);
                cluster.start(id, room);
            }
            None => self.rejected.push(job.clone()),
        }
        Visit::Next
    }

    /// Claims room that the head does not need, for a job that will still run when the head starts.
    /// The job keeps `room` if the head still fits, and is otherwise placed around the head.
    fn claim_unreserved(&mut self, job: &Job, room: Vec<Placement>) -> Option<Vec<Placement>> {
        self.free_later.claim(job, &room);
        if self.free_later.find_room(&self.head).is_some() {
            return Some(room);
        }
        self.free_later.release(job, &room);
        let mut unreserved = self.free_later.clone();
        unreserved.place(&self.head)?;
        unreserved.intersect(&self.free_now);
        let room = unreserved.find_room(job)?;
        self.free_later.claim(job, &room);
        Some(room)
    }
}

schedhost_sdk::export_policy!(Backfill);

#[cfg(test)]
mod tests {
    use schedhost_sdk::placement::testing::{Bench, job, machine};

    use super::Backfill;

    #[test]
    fn a_job_overtakes_if_it_ends_in_time_or_takes_what_is_spare() {
        let mut bench = Bench::new(Backfill::default(), [machine("a", 8)]);
        bench.submit([job(1).gpus(4).estimate(100), job(2).gpus(7).estimate(50)]);
        bench.submit([job(3).gpus(2).estimate(101), job(4).gpus(2).estimate(100)]);
        bench.submit([job(5).gpus(1), job(6).gpus(1)]);
        assert_eq!(bench.running(), [1, 4, 5]);
        bench.wait(100);
        bench.finish(1);
        bench.finish(4);
        assert_eq!(bench.running(), [2, 5]);
    }

    #[test]
    fn a_job_with_no_estimate_may_end_at_any_moment() {
        let mut bench = Bench::new(Backfill::default(), [machine("a", 4)]);
        bench.submit([job(1).gpus(2), job(2).gpus(3)]);
        bench.submit([job(3).gpus(2).estimate(1), job(4).gpus(1)]);
        assert_eq!(bench.running(), [1, 4]);
    }

    #[test]
    fn a_long_job_keeps_off_the_machine_that_the_head_waits_for() {
        let mut bench = Bench::new(Backfill::default(), [machine("a", 4), machine("b", 2)]);
        bench.submit([job(1).gpus(2).estimate(100), job(2).gpus(4), job(3).gpus(2).estimate(900)]);
        assert_eq!(bench.machines_of(3), ["b"]);
    }
}
