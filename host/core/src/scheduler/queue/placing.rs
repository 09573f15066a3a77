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

    let mut machines = placements.iter().filter_map(|at| cluster.ledger.get(&at.machine));
    let is_beside_gpus = machines.any(|machine| !machine.capacity.devices.is_empty());
    if is_beside_gpus && !job.spec.wants_gpus() && !job.spec.sees_all_gpus {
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
