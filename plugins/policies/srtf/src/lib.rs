//! Shortest remaining time first. Priority comes before time, and a job with no estimate after
//! all that have one.

use std::cmp::Reverse;

use schedhost_sdk::placement::{Cluster, Policy, Ranking};

#[derive(Default, serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Srtf {
    #[serde(skip)]
    ranking: Ranking<(Reverse<i32>, u64)>,
}

impl Policy for Srtf {
    fn schedule(&mut self, cluster: &mut Cluster) {
        let now = cluster.now();
        self.ranking
            .update(cluster, |job| (Reverse(job.priority), job.time_left(now).unwrap_or(u64::MAX)));
        cluster.run_by_rank(&self.ranking);
        cluster
            .explain_newcomers("waits behind jobs that have less time left, or a higher priority");
    }
}

schedhost_sdk::export_policy!(Srtf);

#[cfg(test)]
mod tests {
    use schedhost_sdk::placement::testing::{Bench, job, machine};

    use super::Srtf;

    #[test]
    fn time_that_has_been_run_counts() {
        let mut bench = Bench::new(Srtf::default(), [machine("a", 1)]);
        bench.submit([job(1).gpus(1).estimate(100)]);
        bench.wait(60);
        bench.submit([job(2).gpus(1).estimate(40)]);
        assert_eq!(bench.running(), [1]);
        bench.submit([job(3).gpus(1).estimate(39)]);
        assert_eq!((bench.running(), &bench.preempted[..]), (vec![3], &[1][..]));
    }

    #[test]
    fn jobs_with_no_estimate_go_last_and_in_order() {
        let mut bench = Bench::new(Srtf::default(), [machine("a", 1)]);
        bench.submit([job(1).gpus(1), job(2).gpus(1)]);
        bench.submit([job(3).gpus(1).estimate(1_000_000)]);
        assert_eq!(bench.running(), [3]);
        bench.finish(3);
        assert_eq!(bench.running(), [1]);
    }

    #[test]
    fn a_short_job_goes_around_one_that_can_stay() {
        let mut bench = Bench::new(Srtf::default(), [machine("a", 2), machine("b", 2)]);
        bench.submit([job(1).gpus(2).estimate(900)]);
        bench.submit([job(2).gpus(2).estimate(10)]);
        assert_eq!([bench.machines_of(1), bench.machines_of(2)], [["a"], ["b"]]);
        assert!(bench.preempted.is_empty());
    }

    #[test]
    fn only_what_is_in_the_way_is_preempted() {
        let mut bench = Bench::new(Srtf::default(), [machine("a", 1), machine("b", 1)]);
        bench.submit([job(1).share(500).estimate(700), job(2).share(500).estimate(800)]);
        bench.submit([job(3).gpus(1).estimate(900)]);
        bench.submit([job(4).share(400).on(&["a"]).estimate(10)]);
        // Job 2 is preempted on the one machine, and outranks job 3 on the other.
        assert_eq!(bench.preempted, [2, 3]);
        assert_eq!(bench.running(), [1, 2, 4]);
    }

    #[test]
    fn room_is_kept_for_a_job_that_is_still_stopping() {
        let mut bench = Bench::new(Srtf::default(), [machine("a", 1)]);
        bench.lingers = true;
        bench.submit([job(1).gpus(1).estimate(100), job(2).gpus(1).estimate(200)]);
        bench.submit([job(3).gpus(1).estimate(1)]);
        bench.finish(3);
        assert!(bench.running().is_empty());
        bench.let_go();
        assert_eq!((bench.running(), bench.preempted), (vec![1], vec![1]));
    }
}
