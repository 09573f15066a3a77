//! Ends an attempt that has reached its `max_run`.
//!
//! A member's machine measures that, because the host's clock may be set and the host may be away.
//! The host's own clock counts only if a machine can no longer tell.

use std::time::Duration;

use crate::{
    Ending, Job, Member, MemberId, Reason, Timestamp,
    scheduler::{
        job_handle::{JobHandle, Next},
        outbox::Timer,
    },
};

pub fn set_timer(job: &mut JobHandle) {
    if let Some((deadline, _)) = deadline(job) {
        let timer = Timer::RunLimit(job.id);
        job.outbox.set_timer(deadline, timer);
    }
}

/// Handles a machine's report that a member reached the limit, no later than `at`.
pub fn reached(job: &mut JobHandle, id: MemberId, at: Timestamp) -> Next {
    match deadline(job).filter(|_| job.member(id).is_some_and(Member::is_present)) {
        Some((deadline, limit)) => {
            job.end(Ending::failure(at.min(deadline), Reason::RunLimit { limit }))
        }
        None => Next::Wait,
    }
}

/// Ends an overdue attempt if one of its machines has been unreachable for its `lost_after`.
pub fn enforce_if_unreachable(job: &mut JobHandle) -> Next {
    let is_silent = |member: &Member| {
        let machine = &member.placement.machine;
        let outage = job.cluster.outage(machine).zip(job.cluster.ledger.rules(machine));
        outage.is_some_and(|((since, _), rules)| since + rules.lost_after <= job.now())
    };
    let overdue = deadline(job).filter(|(deadline, _)| *deadline <= job.now());
    match overdue.filter(|_| job.active_members().any(is_silent)) {
        Some((deadline, limit)) => job.end(Ending::failure(deadline, Reason::RunLimit { limit })),
        None => Next::Wait,
    }
}

/// Returns when the open attempt reaches its limit by the host's clock, and the limit. An external
/// scheduler enforces its own.
fn deadline(job: &Job) -> Option<(Timestamp, Duration)> {
    let limit = job.spec.max_run.filter(|_| job.spec.delegation.is_none())?;
    Some((job.open_attempt()?.launched? + limit, limit))
}
