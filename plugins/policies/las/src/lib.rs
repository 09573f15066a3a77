//! Least attained service in two dimensions, after Tiresias (Gu et al., NSDI 2019). A job's service
//! is its GPUs times the time that it has run, and each threshold that it reaches moves it to a
//! later queue.

use std::{cmp::Reverse, collections::BTreeMap};

use schedhost_sdk::{
    JobId, Timestamp, WHOLE,
    placement::{Cluster, Job, Policy, Ranking},
};

const SECOND: u64 = 1000;

#[derive(Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Las {
    thresholds: Thresholds,
    #[serde(skip)]
    queues: Queues,
    #[serde(skip)]
    ranking: Ranking<(Reverse<i32>, Place)>,
}

impl Policy for Las {
    fn schedule(&mut self, cluster: &mut Cluster) {
        let now = cluster.now();
        for id in cluster.changed().filter(|&id| cluster.job(id).is_none()) {
            self.queues.places.remove(&id);
        }
        let changed = cluster.changed().filter_map(|id| cluster.job(id));
        let mut due: Vec<_> = changed.chain(cluster.running()).collect();
        due.sort_by_key(|job| job.id);
        let is_fresh = self.queues.places.is_empty();
        for job in &due {
            self.queues.join(job.id, self.thresholds.reached(job, now));
        }
        if is_fresh {
            // After a restart, running jobs go first so that none of them is preempted.
            self.queues.advance(cluster.running());
        }

        self.ranking.update(cluster, |job| (Reverse(job.priority), self.queues.places[&job.id]));
        cluster.run_by_rank(&self.ranking);
        cluster.explain_newcomers("waits behind jobs that have had less GPU time, or came first");
        self.queues.advance(cluster.running());

        if let Some(time) = cluster.running().filter_map(|job| self.thresholds.next(job, now)).min()
        {
            cluster.wake_at(time.next_multiple_of(SECOND));
        }
    }
}

/// Rising amounts of service, in thousandths of a GPU times milliseconds. The settings give them in
/// GPU-seconds.
#[derive(serde::Deserialize)]
#[serde(try_from = "Vec<f64>")]
struct Thresholds(Vec<u64>);

impl Default for Thresholds {
    fn default() -> Self {
        Self::from_gpu_seconds(&[3250.0, 7200.0])
    }
}

impl TryFrom<Vec<f64>> for Thresholds {
    type Error = &'static str;

    fn try_from(given: Vec<f64>) -> Result<Self, Self::Error> {
        let is_valid =
            given.is_sorted_by(|a, b| a < b) && given.iter().all(|&n| n > 0.0 && n <= 1e12);
        let problem = "must be rising numbers of GPU-seconds, above 0 and up to 1e12";
        is_valid.then(|| Self::from_gpu_seconds(&given)).ok_or(problem)
    }
}

impl Thresholds {
    fn from_gpu_seconds(given: &[f64]) -> Self {
        let unit = f64::from(WHOLE) * SECOND as f64;
        Self(given.iter().map(|amount| (amount * unit).round() as u64).collect())
    }

    fn reached(&self, job: &Job, now: Timestamp) -> usize {
        let service = charged_gpu_milli(job).saturating_mul(job.time_run(now));
        self.0.partition_point(|&threshold| threshold <= service)
    }

    /// Returns when a running job will reach its next threshold.
    fn next(&self, job: &Job, now: Timestamp) -> Option<Timestamp> {
        job.progress.running_since?;
        let threshold = self.0.get(self.reached(job, now))?;
        Some(now + threshold.div_ceil(charged_gpu_milli(job)) - job.time_run(now))
    }
}

/// Returns the thousandths of a GPU that a job is charged for. A job with no GPU is charged for
/// one, so that it too gives way in time.
fn charged_gpu_milli(job: &Job) -> u64 {
    Some(job.gpu_milli()).filter(|&milli| milli > 0).unwrap_or(WHOLE.into())
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    queue: usize,
    ticket: i64,
}

/// Each job's position is a ticket. Tickets count up at the queues' tails and down at their heads,
/// so a waiting job's ticket never has to change.
#[derive(Default)]
struct Queues {
    places: BTreeMap<JobId, Place>,
    head: i64,
    tail: i64,
}

impl Queues {
    /// Puts a job at the tail of a queue, unless it has got that far already.
    fn join(&mut self, id: JobId, queue: usize) {
        if self.places.get(&id).is_none_or(|place| place.queue < queue) {
            self.tail += 1;
            self.places.insert(id, Place { queue, ticket: self.tail });
        }
    }

    /// Moves jobs to the heads of their queues, keeping their order.
    fn advance<'a>(&mut self, jobs: impl Iterator<Item = &'a Job>) {
        let mut jobs: Vec<_> = jobs.map(|job| (self.places[&job.id], job.id)).collect();
        jobs.sort_unstable();
        for (place, id) in jobs.into_iter().rev() {
            self.head -= 1;
            self.places.insert(id, Place { ticket: self.head, ..place });
        }
    }
}

schedhost_sdk::export_policy!(Las);

#[cfg(test)]
mod tests {
    use schedhost_sdk::placement::testing::{Bench, job, machine};

    use super::*;

    fn las() -> Las {
        Las { thresholds: Thresholds::from_gpu_seconds(&[101.0, 400.0]), ..Las::default() }
    }

    #[test]
    fn a_job_gives_way_at_the_first_whole_second_past_a_threshold() {
        let mut bench = Bench::new(las(), [machine("a", 2)]);
        bench.submit([job(1).gpus(2), job(2).gpus(2)]);
        bench.wait(50);
        assert_eq!(bench.running(), [1]);
        bench.wait(1);
        assert_eq!(bench.running(), [2]);
    }

    #[test]
    fn jobs_without_gpus_take_turns_too() {
        let mut bench = Bench::new(las(), [machine("a", 0)]);
        bench.submit([job(1).cpus(16), job(2).cpus(16)]);
        bench.wait(101);
        assert_eq!(bench.running(), [2]);
    }

    #[test]
    fn a_restart_preempts_nothing_and_forgets_no_service() {
        let mut bench = Bench::new(las(), [machine("a", 4)]);
        bench.submit([job(1).gpus(2), job(2).gpus(4), job(3).gpus(2)]);
        bench.finish(1);
        bench.wait(30);
        bench.restart(las());
        assert_eq!((bench.running(), bench.preempted.len()), (vec![3], 0));
        bench.wait(21);
        assert_eq!(bench.running(), [2]);
    }

    #[test]
    fn thresholds_must_rise() {
        for given in [vec![5.0, 5.0], vec![0.0], vec![9.0, 3.0], vec![1e300]] {
            assert!(Thresholds::try_from(given).is_err());
        }
    }
}
