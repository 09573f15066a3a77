//! Among jobs of the same priority, starts those that need the fewest GPUs first.

use std::cmp::Reverse;

use schedhost_sdk::placement::{Cluster, Job, Policy};

/// The fields are the plugin's settings. Mark any state of your own `#[serde(skip)]`.
#[derive(Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Smallest {
    /// How many jobs may run at once.
    max_running: Option<usize>,
}

impl Policy for Smallest {
    /// The host calls this whenever a job or a machine has changed.
    fn schedule(&mut self, cluster: &mut Cluster) {
        // Running jobs that have lost a member come first.
        cluster.refill();

        let key = |job: &Job| (Reverse(job.priority), gpus(job), job.id);
        let mut queue: Vec<_> = cluster.queue().map(key).collect();
        queue.sort();
        let mut ids = queue.into_iter().map(|(_, _, id)| id);
        for id in ids.by_ref() {
            if self.max_running.is_some_and(|most| cluster.running().count() >= most) {
                cluster.explain(id, "is next, but max_running is reached");
                break;
            }
            if !cluster.try_start(id) {
                cluster.explain(id, "is next, and waits for room");
                break;
            }
            schedhost_sdk::info!("started job {id}");
        }
        // A reason stays until it is replaced, so a job that was next before needs a new one.
        for id in ids {
            cluster.explain(id, "waits for its turn");
        }
    }
}

fn gpus(job: &Job) -> u32 {
    job.roles.iter().map(|role| role.slots * role.needs.gpus).sum()
}

schedhost_sdk::export_policy!(Smallest);

#[cfg(test)]
mod tests {
    use schedhost_sdk::placement::testing::{Bench, job, machine};

    use super::*;

    #[test]
    fn small_jobs_overtake_a_large_one() {
        let mut bench = Bench::new(Smallest::default(), [machine("lab", 4)]);
        bench.submit([job(1).gpus(4), job(2).gpus(2), job(3).gpus(1)]);
        assert_eq!(bench.running(), [2, 3]);
        bench.finish(2);
        bench.finish(3);
        assert_eq!(bench.running(), [1]);
    }

    #[test]
    fn priority_comes_before_size() {
        let mut bench = Bench::new(Smallest::default(), [machine("lab", 4)]);
        bench.submit([job(1).gpus(1), job(2).gpus(4).priority(1)]);
        assert_eq!(bench.running(), [2]);
    }

    #[test]
    fn no_more_run_than_the_setting_allows() {
        let mut bench = Bench::new(Smallest { max_running: Some(1) }, [machine("lab", 4)]);
        bench.submit([job(1), job(2)]);
        assert_eq!(bench.running(), [1]);
    }
}
