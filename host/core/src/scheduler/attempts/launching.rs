//! Has the launchers plan the processes of prepared members, and starts those processes.

use itertools::Itertools;

use super::room;
use crate::{
    Action, Allocation, Job, Link, Member, MemberAllocation, MemberId, Plan, Stage, WHOLE,
    scheduler::{context::Context, execution::LaunchMode, job_handle::JobHandle, rentals::Rentals},
};

fn members_at(job: &Job, stage: Stage) -> impl Iterator<Item = &Member> {
    job.active_members().filter(move |member| member.stage == stage)
}

/// Returns whether a prepared member must wait for room. After a restart that is unknown until its
/// machine answers, by when every job has been restored.
pub(super) fn is_blocked(context: &Context, job: &Job) -> bool {
    members_at(job, Stage::Prepared).any(|member| {
        let machine = context.cluster.ledger.get(&member.placement.machine);
        machine.is_some_and(|it| it.link == Link::Untried) || room::is_lacking(context, job, member)
    })
}

/// Asks for plans for those of the job's prepared members that need not wait for others.
pub(super) fn request_plans(job: &mut JobHandle, rentals: &Rentals, mode: LaunchMode) {
    let is_any_prepared = members_at(job, Stage::Prepared).next().is_some();
    if !is_any_prepared || (mode == LaunchMode::Together && !is_gang_prepared(job)) {
        return;
    }
    let prepared = allocations_at(job, rentals, Stage::Prepared);
    let peers = match mode {
        LaunchMode::Alone => Vec::new(),
        LaunchMode::Together | LaunchMode::BesidePeers => {
            allocations_at(job, rentals, Stage::Running)
        }
    };
    // Outside a gang each member gets its own plan, so that none waits for a plan that is
    // abandoned when another member dies.
    let group_size = if mode == LaunchMode::Together { prepared.len() } else { 1 };
    for group in prepared.chunks(group_size) {
        for allocation in group {
            if let Some(member) = job.edit_member(allocation.member, Stage::Prepared) {
                member.stage = Stage::Planning;
            }
        }
        let allocation = Allocation {
            job: job.id,
            spec: job.spec.clone(),
            attempt: job.attempts.len(),
            member_allocations: group.to_vec(),
            peers: peers.clone(),
        };
        job.outbox.act(Action::Plan(allocation));
    }
}

/// Returns whether every member is prepared, and no required slot waits for a replacement.
fn is_gang_prepared(job: &Job) -> bool {
    job.active_members().all(|member| member.stage == Stage::Prepared)
        && job.spec.required_slots().all(|slot| job.active_members().any(|m| m.slot() == slot))
}

/// Returns the allocations of the members at `stage`, in the order of their slots.
fn allocations_at(job: &JobHandle, rentals: &Rentals, stage: Stage) -> Vec<MemberAllocation> {
    let members_by_machine = job.active_members().counts_by(|member| &member.placement.machine);
    let allocation = |member: &Member| {
        let machine = &member.placement.machine;
        let sharers = members_by_machine[machine] as u32;
        MemberAllocation {
            member: member.id,
            placement: member.placement.clone(),
            workspace_info: member.workspace_info.clone().unwrap_or_default(),
            machine_cpus: job.cluster.ledger.get(machine).map_or(0, |it| it.capacity.cpus),
            sharers,
            rented_cpus: rented_cpus(job, rentals, member, sharers),
        }
    };
    members_at(job, stage).sorted_by_key(|member| member.slot()).map(allocation).collect()
}

/// Returns a member's share of a rental's CPUs. A member with GPUs has the same share of the CPUs
/// as it has of the GPUs. Any other member shares the CPUs equally with the `sharers`, which are
/// its job's members on that machine.
fn rented_cpus(job: &Job, rentals: &Rentals, member: &Member, sharers: u32) -> Option<u32> {
    let rental = rentals.provisioner.named(&member.placement.machine)?;
    let offered = rental.cloud_offer.offer.capacity();
    let own = member.placement.devices.len() as u64 * u64::from(job.needs_of(member)?.gpu_share);
    if own == 0 {
        return Some(offered.cpus / sharers);
    }
    let all = offered.devices.len() as u64 * u64::from(WHOLE);
    Some((u64::from(offered.cpus) * own / all.max(own)) as u32)
}

pub(super) fn start_members(job: &mut JobHandle, members: &[MemberId], plan: &Plan) {
    for &id in members {
        job.start_member(id, plan);
    }
    let now = job.now();
    if let Some(attempt) = job.edit_attempt() {
        attempt.launched.get_or_insert(now);
    }
}

/// Repeats the action that each member of a restored job was waiting for.
pub(super) fn reissue_actions(job: &mut JobHandle) {
    let signal = job.stop_signal();
    let mut actions = Vec::new();
    for member in &mut job.edit_without_saving().members {
        match member.stage {
            Stage::Preparing => actions.push(Action::Prepare(member.id)),
            Stage::Prepared | Stage::Planning => member.stage = Stage::Prepared,
            Stage::Running => actions.push(Action::Start(member.id)),
            Stage::Stopping => actions.push(Action::Stop(member.id, signal)),
            Stage::Released => {}
        }
    }
    for action in actions {
        job.outbox.act(action);
    }
}
