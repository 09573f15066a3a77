//! Works out why a job, or one of its slots, is not running.

use super::{
    context::Context,
    execution::external,
    queue::{HoldReason, Queue},
    rentals::Rentals,
};
use crate::{Job, Stage, State, WaitReason, Waiting};

pub(super) fn explain(
    context: &Context,
    queue: &Queue,
    rentals: &Rentals,
    job: &Job,
) -> Option<Waiting> {
    let vacant = job.vacant_slots();
    let is_preparing = job.active_members().any(|member| member.stage == Stage::Preparing);
    let is_offered = queue.is_offered(job.id);
    let reason = match queue.hold(context, job) {
        Some(HoldReason::Secrets) if is_preparing || !vacant.is_empty() => {
            WaitReason::Secrets { job: job.id, names: queue.missing_secrets(job.id) }
        }
        _ if vacant.is_empty() => {
            let reason =
                unreachable_machine(context, job).or_else(|| external::wait_reason(job))?;
            return Some(Waiting { reason, foreign_devices: Vec::new() });
        }
        _ if job.state() == State::Running => rentals.wait_reason(job).unwrap_or_else(|| {
            let slots = vacant.iter().map(|&slot| job.spec.slot_name(slot)).collect();
            WaitReason::Room { slots }
        }),
        Some(HoldReason::Dependencies) => {
            WaitReason::Dependencies(queue.unmet_dependencies(job.id))
        }
        Some(HoldReason::ForeignDevices) => WaitReason::ForeignDevices,
        Some(_) => WaitReason::Machines { fleet: context.cluster.describe_candidates(&job.spec) },
        None if is_offered => (rentals.wait_reason(job))
            .or_else(|| queue.explanation(job.id).cloned().map(WaitReason::Policy))
            .unwrap_or(WaitReason::OtherJobs),
        None => {
            let max_parallel = job.sweep.as_ref().and_then(|sweep| sweep.max_parallel);
            WaitReason::SweepCap { max_parallel: max_parallel.unwrap_or_default() }
        }
    };
    Some(Waiting { reason, foreign_devices: context.cluster.foreign_devices(&job.spec) })
}

fn unreachable_machine(context: &Context, job: &Job) -> Option<WaitReason> {
    job.latest_members().filter(|member| member.is_present()).find_map(|member| {
        let machine = &member.placement.machine;
        let (_, why) = context.cluster.outage(machine)?;
        Some(WaitReason::Unreachable { machine: machine.clone(), why: why.clone() })
    })
}
