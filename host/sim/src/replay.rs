//! Submitting a trace's jobs at their times.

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
    /// What the policy is told of the duration.
    pub estimate: Option<Duration>,
    /// No more than the cluster has.
    pub gpus: u32,
    pub priority: i32,
}

/// Runs the jobs, which may be in any order, to their ends. At each instant jobs end, then jobs
/// arrive in the order given, and then the policy decides. An error comes with its time.
pub fn replay(
    jobs: &[Arrival],
    cluster: &Cluster,
    policy: PlacementPlugin,
    delays: Delays,
) -> Result<Outcome, (Duration, Error)> {
    let jobs = jobs.iter().sorted_by_key(|job| job.at).collect_vec();
    let start = jobs.first().map(|job| job.at).unwrap_or_default();
    let mut world = World::new(start, policy, delays);
    cluster.machines().for_each(|(name, capacity)| world.add_machine(&name, capacity));
    run(&mut world, &jobs, cluster).map_err(|error| (world.now().since(start), error))?;
    let gpus = jobs.iter().map(|job| job.gpus);
    Ok(Outcome {
        gpus: cluster.gpus(),
        jobs: gpus.zip(world.into_records().into_values()).collect(),
    })
}

fn run(world: &mut World, jobs: &[&Arrival], cluster: &Cluster) -> Result<(), Error> {
    for together in jobs.chunk_by(|one, other| one.at == other.at) {
        world.run_until(together[0].at)?;
        for job in together {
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
    world.run_out()
}
