//! Replays a trace by submitting each of its jobs at the recorded time.

use std::time::Duration;

use itertools::Itertools;
use schedhost_core::{JobSpec, Timestamp};
use schedhost_sandbox::PlacementPlugin;

use crate::{Cluster, Delays, Error, Outcome, World};

/// One job of a trace.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Arrival {
    pub name: String,
    pub at: Timestamp,
    pub duration: Duration,
    /// The estimate of the duration that the policy is given.
    pub estimate: Option<Duration>,
    /// The GPUs that the job needs, which must not be more than the cluster has.
    pub gpus: u32,
    pub priority: i32,
}

/// Runs the jobs, which may be in any order, to completion. At each instant, jobs end first, then
/// jobs arrive in the order given, and then the policy decides. An error is returned together with
/// the simulated time at which it occurred.
pub fn replay(
    jobs: &[Arrival],
    cluster: &Cluster,
    policy: PlacementPlugin,
    delays: Delays,
) -> Result<Outcome, (Duration, Error)> {
    let jobs = jobs.iter().sorted_by_key(|job| job.at).collect_vec();
    let start = jobs.first().map(|job| job.at).unwrap_or_default();
    let mut world = World::new(start, policy, delays);
    for (name, capacity) in cluster.machines() {
        world.add_machine(&name, capacity);
    }
    run(&mut world, &jobs, cluster).map_err(|error| (world.now().since(start), error))?;
    let gpus = jobs.iter().map(|job| job.gpus);
    Ok(Outcome {
        gpus: cluster.gpus(),
        jobs: gpus.zip(world.into_records().into_values()).collect(),
    })
}

fn run(world: &mut World, jobs: &[&Arrival], cluster: &Cluster) -> Result<(), Error> {
    for simultaneous in jobs.chunk_by(|one, other| one.at == other.at) {
        world.run_until(simultaneous[0].at)?;
        for job in simultaneous {
            let spec = JobSpec {
                name: job.name.clone(),
                roles: cluster.roles(job.gpus),
                priority: job.priority,
                estimate: job.estimate,
                ..JobSpec::default()
            };
            world.submit(spec, job.duration);
        }
        world.settle()?;
    }
    world.run_to_completion()
}
