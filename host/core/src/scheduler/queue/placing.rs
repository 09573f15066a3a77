//! Creates the members of a job that has been given machines.

use itertools::Itertools;

use crate::{
    Action, Attempt, EventKind, Job, JobId, Member, MemberId, Placement, State,
    scheduler::context::Context,
};

/// Creates a member for each placement, and opens an attempt if the job is queued. The placements
/// must be claimed already.
pub(super) fn create_members(context: &mut Context, id: JobId, mut placements: Vec<Placement>) {
    let Context { jobs, cluster, outbox } = context;
    let Some(job) = jobs.edit(id) else { return };
    placements.sort_by_key(|placement| placement.slot);
    outbox.add_event(id, placement_event(job, &placements));

    let has_gpus = |at: &Placement| {
        cluster.ledger.get(&at.machine).map(|machine| !machine.capacity.devices.is_empty())
    };
    let is_beside_gpus = placements.iter().any(|at| has_gpus(at) == Some(true));
    // A machine that has left the fleet counts as having had GPUs, so the note is never repeated.
    let was_told = job.members.iter().any(|member| has_gpus(&member.placement) != Some(false));
    if is_beside_gpus && !was_told && !job.spec.wants_gpus() && !job.spec.sees_all_gpus {
        outbox.add_event(id, EventKind::SeesNoGpu);
    }
    for device in cluster.foreign_devices(&job.spec) {
        outbox.add_event(id, EventKind::DeviceSkipped { device });
    }

    if job.state() == State::Queued {
        job.attempts.push(Attempt { placed: outbox.now(), ..Attempt::default() });
        job.training.leader = None;
    }
    for placement in placements {
        let member_id = MemberId { job: id, index: job.members.len() };
        let member = Member::new(member_id, job.attempts.len(), placement);
        cluster.add_member(&member);
        job.members.push(member);
        outbox.act(Action::Prepare(member_id));
    }
}

fn placement_event(job: &Job, placements: &[Placement]) -> EventKind {
    let machines = placements.iter().map(|at| &at.machine).unique().cloned().collect();
    if job.state() == State::Queued {
        return EventKind::Placed { attempt: job.attempts.len() + 1, machines };
    }
    let slots = placements.iter().map(|at| job.spec.slot_name(at.slot)).collect();
    let was_filled = |at: &Placement| job.latest_members().any(|member| member.slot() == at.slot);
    if placements.iter().any(was_filled) {
        EventKind::SlotsReplaced { slots, machines }
    } else {
        EventKind::SlotsAdded { slots, machines }
    }
}
