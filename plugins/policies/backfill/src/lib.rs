//! EASY backfilling (Lifka, 1995). Jobs start in order until one does not fit. That one gets a
//! reservation, and later jobs may start only if they leave it whole.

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
    /// The milliseconds until the head fits. If that hangs on a job with no estimate it may be at
    /// any moment, so this is zero.
    wait: u64,
    /// What is free now, and what will be then.
    now: Fleet,
    then: Fleet,
    /// Jobs for which nothing was spare, so that the like of them need not be tried.
    unspared: Vec<Job>,
}

impl Reservation {
    fn new(cluster: &Cluster, head: JobId) -> Option<Self> {
        let head = cluster.job(head)?;
        let left = |job: &Job| job.time_left(cluster.now());
        let mut running: Vec<_> = cluster.running().collect();
        running.sort_by_key(|job| left(job).unwrap_or(u64::MAX));
        let mut then = cluster.fleet().clone();
        let last =
            running.chunk_by(|a, b| left(a).is_some() && left(a) == left(b)).find(|ending| {
                ending.iter().for_each(|job| then.release(job, &job.placed));
                then.find_room(head).is_some()
            });
        let wait = left(last?[0]).unwrap_or(0);
        Some(Self {
            head: head.clone(),
            wait,
            now: cluster.fleet().clone(),
            then,
            unspared: Vec::new(),
        })
    }

    fn try_backfill(&mut self, cluster: &mut Cluster, id: JobId) -> Visit {
        let job = cluster.job(id).filter(|job| !job.is_running() && !job.is_stopping());
        let Some(job) = job else { return Visit::Next };
        let ends_in_time = job.time_left(cluster.now()).is_some_and(|left| left <= self.wait);
        let is_alike = |other: &Job| other.roles == job.roles && other.machines == job.machines;
        if !ends_in_time && self.unspared.iter().any(is_alike) {
            return Visit::Next;
        }
        let Some(room) = self.now.find_room(job) else { return Visit::NoRoom };
        match if ends_in_time { Some(room) } else { self.take_spare(job, room) } {
            Some(room) => {
                self.now.claim(job, &room);
                cluster.start(id, room);
            }
            None => self.unspared.push(job.clone()),
        }
        Visit::Next
    }

    /// Room that the head can do without, for a job that will still be running: where it would
    /// go anyway, or else around the head.
    fn take_spare(&mut self, job: &Job, room: Vec<Placement>) -> Option<Vec<Placement>> {
        self.then.claim(job, &room);
        if self.then.find_room(&self.head).is_some() {
            return Some(room);
        }
        self.then.release(job, &room);
        let mut spare = self.then.clone();
        spare.place(&self.head)?;
        spare.intersect(&self.now);
        spare.find_room(job).inspect(|room| self.then.claim(job, room))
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
        [1, 4].into_iter().for_each(|id| bench.finish(id));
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
