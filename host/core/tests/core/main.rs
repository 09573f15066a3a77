//! Tests of the scheduler, driven by a first-fit policy in a model world that answers its actions.
#![allow(clippy::unwrap_used)]

mod attempts;
mod delegation;
mod fallback;
mod gpu_names;
mod hardware;
mod invariants;
mod leases;
mod look_ahead;
mod policy;
mod preemption;
mod queue;
mod refusals;
mod renting;
mod roles;
mod simulation;
mod training;
mod world;

use schedhost_core::{JobId, JobSpec, LocalSgd, MemberId, Needs, Role, WHOLE};

/// Returns a job whose members need one CPU each.
fn gang(slots: u32) -> JobSpec {
    let needs = Needs { cpus: WHOLE, gpu_share: WHOLE, ..Needs::default() };
    JobSpec { roles: vec![Role { slots, needs, ..Role::default() }], ..JobSpec::default() }
}

fn with_gpus(gpus: u32, mut spec: JobSpec) -> JobSpec {
    spec.roles[0].needs.gpus = gpus;
    spec
}

fn with_outputs(spec: JobSpec) -> JobSpec {
    JobSpec { outputs: vec!["out".into()], ..spec }
}

fn local_sgd(slots: u32, rounds: u32) -> JobSpec {
    let local_sgd = Some(LocalSgd { rounds, ..LocalSgd::default() });
    JobSpec { local_sgd, ..gang(slots) }
}

fn member(job: u64, index: usize) -> MemberId {
    MemberId { job: JobId(job), index }
}
