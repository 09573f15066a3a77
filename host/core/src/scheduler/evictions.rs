//! Handles the members of a rental that ends, and tells that apart from a program's own failure.

use itertools::Itertools;

use super::{attempts::Driver, context::Context, rentals::clean_exits_on};
use crate::{
    Cause, End, Job, JobId, MemberId, Reason, Rental, Results, Stage, ending::EndCause,
    provisioner::REVOKED_REASON,
};

/// For each slot, how many machines in a row may be lost with nothing saved.
const MAX_LOSSES_WITHOUT_SAVE: u32 = 10;

/// Whether the machine of a rental that ends can still be reached.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Eviction {
    /// The members can be stopped gracefully.
    Draining,
    Lost,
}

/// Takes all jobs off a rental that is ending.
pub(super) fn evict(driver: &mut Driver, rental: &Rental, eviction: Eviction) {
    let Some(End { cause, reason, .. }) = &rental.end else { return };
    let machine = rental.machine();
    let reason = Reason::RentalEnded { machine: machine.clone(), why: reason.clone() };
    let assigned_jobs = rental.current_assignments().map(|it| it.job).unique().collect_vec();
    let members = driver.context.cluster.members_on(&machine).collect_vec();
    let jobs_with_members = members.iter().map(|id| id.job).unique().collect_vec();

    if eviction == Eviction::Lost {
        for &id in assigned_jobs.iter().chain(&jobs_with_members).unique() {
            reconsider_ending(driver.context, id, &machine, &reason, *cause);
        }
        for &id in &members {
            mark_lost(driver.context, id);
        }
        if *cause == Cause::Revoked {
            invalidate_exits(driver.context, rental);
        }
        if matches!(cause, Cause::Failed | Cause::Revoked) {
            for &id in &jobs_with_members {
                count_loss(driver, id, &reason);
            }
        }
    }
    if *cause == Cause::Expired {
        for &id in &assigned_jobs {
            driver.fail_without_retry(id, reason.clone());
        }
    }
    for &id in &members {
        evict_member(driver, id, &reason, eviction);
    }
    let is_running =
        |id: &JobId| driver.context.jobs.get(*id).and_then(Job::open_attempt).is_some();
    let affected = rental.jobs().filter(is_running).chain(assigned_jobs).chain(jobs_with_members);
    for id in affected.unique().collect_vec() {
        // A member's death may have counted against its slot before the cause was known.
        if let Some(attempt) = driver.context.jobs.edit_attempt(id) {
            for assignment in rental.current_assignments().filter(|it| it.job == id) {
                attempt.consecutive_failures.remove(&assignment.slot);
            }
        }
        driver.advance(id);
    }
}

fn evict_member(driver: &mut Driver, id: MemberId, reason: &Reason, eviction: Eviction) {
    let is_active = driver.context.jobs.get(id.job).is_some_and(|job| {
        job.is_in_progress() && job.active_members().any(|member| member.id == id)
    });
    if is_active {
        driver
            .execute(id.job, |execution, job, _| execution.member_evicted(job, id, reason.clone()));
    }
    if eviction == Eviction::Lost {
        // The machine no longer exists, so there is nothing to stop or to download.
        driver.stop_member(id);
        driver.context.outbox.withdraw_stop(id);
        driver.released(id, Ok(()));
    }
}

/// Invalidates the clean exits on a revoked machine, because its shutdown may have caused them.
pub(super) fn invalidate_exits(context: &mut Context, rental: &Rental) {
    let machine = rental.machine();
    let reason = Reason::RentalEnded { machine: machine.clone(), why: REVOKED_REASON.into() };
    for id in clean_exits_on(context, rental) {
        if context.jobs.get(id.job).is_some_and(Job::is_about_to_succeed) {
            reconsider_ending(context, id.job, &machine, &reason, Cause::Revoked);
        }
        mark_lost(context, id);
    }
}

/// Counts a lost machine, and fails the job after too many losses without a save. The job may
/// itself be what brings its machines down, so renting for it must stop at some point.
fn count_loss(driver: &mut Driver, id: JobId, reason: &Reason) {
    let Some(job) = driver.context.jobs.get(id) else { return };
    let count = driver.rentals.count_loss(job);
    if count >= MAX_LOSSES_WITHOUT_SAVE * job.spec.slot_count() {
        let last = Box::new(reason.clone());
        driver.fail_without_retry(id, Reason::TooManyLosses { count, last });
    }
}

/// Marks a member as lost, and discards its unconfirmed exit. Every member of a lost machine must
/// be marked before any is evicted. Otherwise evicting the first would advance the job, which would
/// take the exits that the shutdown caused in the others as genuine.
fn mark_lost(context: &mut Context, id: MemberId) {
    let Some(job) = context.jobs.edit(id.job) else { return };
    job.members[id.index].lost = true;
    if let Some(attempt) = job.open_attempt_mut() {
        attempt.discard_exit_of(id.index);
    }
}

/// Overturns the attempt's ending if the loss of `machine` may have caused it. A program may answer
/// a shutdown with any exit code, 0 included, and its peers fail along with it.
fn reconsider_ending(
    context: &mut Context,
    id: JobId,
    machine: &str,
    reason: &Reason,
    cause: Cause,
) {
    let Some(job) = context.jobs.get(id) else { return };
    let Some(ending) = job.disputable_ending() else { return };
    let members = || job.latest_members().filter(|m| m.placement.machine == machine && !m.lost);
    let is_overturned = if ending.is_success() {
        members().any(|member| {
            job.has_results_on(member)
                && (member.stage != Stage::Released || cause == Cause::Revoked)
        })
    } else {
        members().next().is_some() && !matches!(cause, Cause::Released | Cause::Expired)
    };
    if is_overturned && let Some(attempt) = context.jobs.edit_attempt(id) {
        attempt.add_cause(match cause {
            Cause::Expired => EndCause::LeaseExpired(reason.clone()),
            _ => EndCause::RentalLost(reason.clone()),
        });
        attempt.results = Results::NoneLeft;
    }
}
