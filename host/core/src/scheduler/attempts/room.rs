//! Decides whether a prepared member has room on its machine. Its claims do not guarantee that,
//! because a member that has freed the same claims early may still be running.

use crate::{Job, Member, Stage, scheduler::context::Context};

/// Returns whether a member must wait for others to leave its machine.
pub(super) fn is_lacking(context: &Context, job: &Job, member: &Member) -> bool {
    let Context { jobs, cluster, .. } = context;
    let at = &member.placement;
    let (Some(machine), Some(needs)) = (cluster.ledger.get(&at.machine), job.needs_of(member))
    else {
        return false;
    };
    let mut leaving = cluster.leaving_placements(&at.machine).peekable();
    // A restart gives all members their claims back, until their machine is up.
    if leaving.peek().is_none() && !machine.is_overcommitted() {
        return false;
    }
    if leaving.flat_map(|old| &old.devices).any(|device| at.devices.contains(device)) {
        return true;
    }

    let mut cpus = 0;
    let mut memory_mib = 0;
    let mut has_others = false;
    for other in cluster.members_on(&at.machine).filter_map(|id| jobs.member(id)) {
        let is_using_room = other.stage > Stage::Prepared;
        // The job's other prepared members are launched together with this one.
        let starts_too = other.id.job == job.id && other.stage == Stage::Prepared;
        let other_needs = jobs.get(other.id.job).and_then(|job| job.needs_of(other));
        if let Some(needs) = other_needs.filter(|_| is_using_room || starts_too) {
            cpus += needs.cpus;
            memory_mib += needs.memory_mib;
            has_others |= is_using_room;
        }
    }
    let lacks_cpus = needs.cpus > 0 && cpus > machine.capacity.cpus;
    let lacks_memory = needs.memory_mib > 0 && memory_mib > machine.capacity.memory_mib;
    // If the machine is too small even for this job alone, waiting would not help.
    has_others && (lacks_cpus || lacks_memory)
}
