//! Strict priority. The job at the head of the queue may preempt less urgent ones, but only if that
//! makes it fit.

use std::cmp::Reverse;

use schedhost_sdk::{
    JobId,
    placement::{Cluster, Fleet, Job, Policy},
};

/// How many sets of victims are tried, in the search for a better one than the first that works.
const TRIALS: u32 = 2000;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Priority {}

impl Policy for Priority {
    fn schedule(&mut self, cluster: &mut Cluster) {
        while let Some(head) = cluster.start_in_order() {
            let Some(victims) = victims(cluster, head) else {
                cluster
                    .explain(head, "is next, and preempting less urgent jobs would not make room");
                break;
            };
            for victim in victims {
                cluster.preempt(victim);
            }
        }
        cluster.refill();
    }
}

/// Returns the fewest jobs whose preemption makes room for `head`, at the lowest priority possible.
fn victims(cluster: &Cluster, head: JobId) -> Option<Vec<JobId>> {
    let head = cluster.job(head)?;
    let mut candidates: Vec<_> =
        cluster.running().filter(|job| job.priority < head.priority).collect();
    // Among equal jobs, the one that started last has the least work to lose.
    candidates.sort_by_key(|job| (job.priority, job.gpu_milli(), Reverse((job.started, job.id))));

    let mut fleet = cluster.fleet().clone();
    let mut ceiling = None;
    for equals in candidates.chunk_by(|a, b| a.priority == b.priority) {
        for job in equals {
            fleet.release(job, &job.placed);
        }
        if fleet.find_room(head).is_some() {
            ceiling = Some(equals[0].priority);
            break;
        }
    }
    let ceiling = ceiling?;
    candidates.retain(|job| job.priority <= ceiling);

    let enough = greedy_victims(fleet, head, &candidates);
    let mut search = Search { fleet: cluster.fleet().clone(), head, trials: TRIALS };
    let fewest = (1..=enough.len()).find_map(|count| search.choose(count, &candidates));
    Some(fewest.unwrap_or(enough)).filter(|victims| !victims.is_empty())
}

/// Puts the candidates back into a fleet that lacks them, the most urgent and then the smallest
/// first. Returns the candidates that would leave no room for `head`.
fn greedy_victims(mut fleet: Fleet, head: &Job, candidates: &[&Job]) -> Vec<JobId> {
    let mut candidates = candidates.to_vec();
    candidates.sort_by_key(|job| (Reverse(job.priority), job.gpu_milli(), job.started));
    let mut victims = Vec::new();
    for job in candidates {
        fleet.claim(job, &job.placed);
        if fleet.find_room(head).is_none() {
            fleet.release(job, &job.placed);
            victims.push(job.id);
        }
    }
    victims
}

struct Search<'a> {
    fleet: Fleet,
    head: &'a Job,
    trials: u32,
}

impl Search<'_> {
    /// Returns the first set of `count` candidates without which the head fits.
    fn choose(&mut self, count: usize, candidates: &[&Job]) -> Option<Vec<JobId>> {
        if count == 0 {
            self.trials -= 1;
            return self.fleet.find_room(self.head).map(|_| Vec::new());
        }
        // The set's last job is chosen first, so that sets of early candidates are tried first.
        for (index, job) in candidates.iter().enumerate().skip(count - 1) {
            if self.trials == 0 {
                break;
            }
            self.fleet.release(job, &job.placed);
            let others = self.choose(count - 1, &candidates[..index]);
            self.fleet.claim(job, &job.placed);
            if let Some(mut victims) = others {
                victims.push(job.id);
                return Some(victims);
            }
        }
        None
    }
}

schedhost_sdk::export_policy!(Priority);

#[cfg(test)]
mod tests {
    use schedhost_sdk::placement::testing::{Bench, JobBuilder, job, machine};

    use super::*;

    /// Starts `running` on two machines of four GPUs, and returns the jobs that `urgent` preempts.
    fn preempted(running: &[JobBuilder], urgent: JobBuilder) -> Vec<JobId> {
        let mut bench = Bench::new(Priority {}, [machine("a", 4), machine("b", 4)]);
        for job in running {
            bench.submit([job.clone()]);
        }
        assert_eq!(bench.running().len(), running.len());
        bench.lingers = true;
        bench.submit([urgent.priority(5)]);
        assert_eq!(bench.running().contains(&99), !bench.preempted.is_empty());
        bench.preempted
    }

    #[test]
    fn the_fewest_jobs_are_preempted() {
        let running = [2, 1, 1, 1, 3].into_iter().zip(1..).map(|(gpus, id)| job(id).gpus(gpus));
        let running: Vec<_> = running.collect();
        assert_eq!(preempted(&running, job(99).gpus(4)), [4, 5]);
        assert_eq!(preempted(&running, job(99).gpus(2)), [1]);
        assert_eq!(preempted(&running, job(99).gpus(1)), [4]);
        assert_eq!(preempted(&running, job(99).gpus(1).on(&["a"])), [3]);
    }

    #[test]
    fn two_idle_jobs_go_before_one_that_is_more_urgent() {
        let running = [job(1).gpus(4).priority(1), job(2).gpus(2), job(3).gpus(2)];
        assert_eq!(preempted(&running, job(99).gpus(4)), [3, 2]);
    }

    #[test]
    fn nothing_is_preempted_in_vain() {
        let running = [job(1).gpus(4).priority(5), job(2).gpus(1).priority(9), job(3).gpus(3)];
        assert!(preempted(&running, job(99).gpus(4)).is_empty());
    }

    #[test]
    fn cpus_are_made_room_for_too() {
        let running = [job(1).cpus(10).priority(1), job(2).cpus(6), job(3).cpus(16).priority(7)];
        assert_eq!(preempted(&running, job(99).cpus(8)), [1]);
    }

    #[test]
    fn many_jobs_are_preempted_although_the_search_gives_up() {
        let mut bench = Bench::new(Priority {}, [machine("a", 40)]);
        bench.submit((1..=40).map(|id| job(id).gpus(1).cpus(0).priority(-(id as i32 % 2))));
        bench.submit([job(99).gpus(30).priority(5)]);
        assert_eq!(bench.preempted.len(), 30);
        assert_eq!(bench.preempted.iter().filter(|&id| id % 2 == 1).count(), 20);
    }
}
