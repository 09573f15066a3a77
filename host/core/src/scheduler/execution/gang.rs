//! Runs a job without rounds. This applies each role's rule for a lost member, and ends a job whose
//! leading roles are done.
//!
//! The first sign that a rented machine is being revoked may be an exit, with any code. So the exit
//! of a member that the job could do without is held as an [`UnconfirmedExit`] until the provider
//! has been asked.

use std::time::Duration;

use crate::{
    Ending, EventKind, Exit, Job, Member, MemberId, OnLoss, RentalId, Stage, State, Timestamp,
    UnconfirmedExit,
    scheduler::{
        job_handle::{JobHandle, Next},
        rentals::Rentals,
    },
};

/// When a member has run for this long, its slot's count of consecutive failures is reset.
const STABLE_RUN_TIME: Duration = Duration::from_secs(600);

/// How a member was lost.
#[derive(Clone, Copy, PartialEq)]
enum Loss {
    /// The member's machine was lost, which is no reason to expect its replacement to fail.
    Machine,
    /// The member was killed by a signal, which its replacement may get too.
    Killed,
}

/// Returns whether the attempt would survive the loss of this member.
pub(super) fn can_survive_loss_of(job: &Job, member: &Member) -> bool {
    let is_late = job.has_launched() && member.launched.is_none();
    // A gang's first plan has every member in it.
    let is_being_planned = !job.has_launched() && member.stage == Stage::Planning;
    !is_being_planned && (is_late || job.spec.on_loss(member.slot()) != OnLoss::Restart)
}

pub(super) fn process_exited(
    job: &mut JobHandle,
    rentals: &mut Rentals,
    id: MemberId,
    rank: u32,
    exit: Exit,
) -> Next {
    let member = &job.members[id.index];
    if job.has_dropped(member) {
        return Next::Wait;
    }
    let is_dispensable = can_survive_loss_of(job, member);
    let raised = job.now();
    if !exit.is_success() {
        let process = match job.spec.roles.len() {
            1 => format!("rank {rank} on {}", member.placement.machine),
            _ => job.describe(member),
        };
        let is_kill = exit.is_kill();
        let ending = Ending::of_failed_process(process, exit);
        if !is_dispensable {
            return job.end(ending);
        }
        hold_exit(job, rentals, UnconfirmedExit { member: id.index, ending, is_kill, raised })
    } else if is_dispensable && job.is_in_progress() {
        if !member.exited_cleanly() {
            return Next::Wait;
        }
        let ending = Ending::success(exit.at);
        let exit = UnconfirmedExit { member: id.index, ending, is_kill: false, raised };
        hold_exit(job, rentals, exit)
    } else if job.has_unconfirmed_exits() {
        Next::Wait
    } else {
        end_if_finished(job)
    }
}

pub(super) fn member_faulted(
    job: &mut JobHandle,
    rentals: &mut Rentals,
    id: MemberId,
    ending: Ending,
) -> Next {
    if !can_survive_loss_of(job, &job.members[id.index]) {
        return job.end(ending);
    }
    let exit = UnconfirmedExit { member: id.index, ending, is_kill: false, raised: job.now() };
    hold_exit(job, rentals, exit)
}

pub(super) fn machine_lost(job: &mut JobHandle, id: MemberId, ending: Ending) -> Next {
    lose_member(job, id, ending, Loss::Machine)
}

/// Goes on without a member, if its role allows, and otherwise ends the attempt.
fn lose_member(job: &mut JobHandle, id: MemberId, ending: Ending, loss: Loss) -> Next {
    let now = job.now();
    let member = job.edit().members[id.index].clone();
    let slot = member.slot();
    if !can_survive_loss_of(job, &member) {
        return job.end(ending);
    }
    if !job.is_in_progress() || member.stage >= Stage::Stopping {
        return Next::Wait;
    }
    let Some(attempt) = job.edit_attempt() else { return Next::Wait };
    attempt.dropped.insert(id.index);
    attempt.discard_exit_of(id.index);
    if member.launched.is_some_and(|launched| now.since(launched) >= STABLE_RUN_TIME) {
        attempt.consecutive_failures.remove(&slot);
    }
    if loss == Loss::Killed {
        *attempt.consecutive_failures.entry(slot).or_default() += 1;
    }
    let has_failed_too_often = !attempt.may_refill(slot);
    if (has_failed_too_often && job.spec.requires_any(&[slot])) || !has_deciding_member(job) {
        return job.end(ending);
    }
    let is_replaced = job.leaves_vacancy(&member) && !has_failed_too_often;
    let slot = job.spec.slot_name(slot);
    let reason = ending.into_reason();
    job.add_event(if is_replaced {
        EventKind::MemberReplaced { slot, reason }
    } else {
        EventKind::MemberDropped { slot, reason }
    });
    job.stop_member(id);
    Next::Advance
}

/// Holds the exit of a dispensable member until it is known that no provider caused it.
fn hold_exit(job: &mut JobHandle, rentals: &mut Rentals, exit: UnconfirmedExit) -> Next {
    if !job.is_in_progress() || job.members[exit.member].stage >= Stage::Stopping {
        return Next::Wait;
    }
    if let Some(rental) = suspect_rental(job, rentals, &exit) {
        rentals.provisioner.poll_now(rental);
    }
    if let Some(attempt) = job.edit_attempt() {
        attempt.unconfirmed_exits.push(exit);
    }
    Next::Advance
}

/// Returns the rental whose loss would explain an unconfirmed exit.
fn suspect_rental(job: &Job, rentals: &Rentals, exit: &UnconfirmedExit) -> Option<RentalId> {
    let slot = job.members[exit.member].slot();
    let (_, rental) = rentals.assigned(job).find(|(assigned, _)| *assigned == slot)?;
    (rental.cloud_offer.offer.spot || !exit.ending.is_success()).then_some(rental.id)
}

/// Confirms the held exits once their providers have answered, and ends the job if it is done.
pub(super) fn advance(job: &mut JobHandle, rentals: &Rentals) -> Next {
    let Some(attempt) = job.open_attempt() else { return Next::Wait };
    let awaits_provider = |exit: &UnconfirmedExit| {
        let suspect = suspect_rental(job, rentals, exit);
        suspect.is_some_and(|rental| rentals.provisioner.has_stale_status(rental, exit.raised))
    };
    if attempt.unconfirmed_exits.iter().any(awaits_provider) {
        Next::Wait
    } else if !attempt.unconfirmed_exits.is_empty() {
        Next::ConfirmExits
    } else if !attempt.dropped.is_empty() {
        // The last member that the job waited for may have been lost instead of exiting.
        end_if_finished(job)
    } else {
        Next::Wait
    }
}

/// What the unconfirmed exits of an attempt mean, once they are accepted as genuine.
pub(in crate::scheduler) enum ConfirmedExits {
    EndAttempt(Box<Ending>),
    /// The attempt goes on, and each exit is to be passed to [`apply_exit`].
    Survivable(Vec<UnconfirmedExit>),
}

/// Removes the attempt's unconfirmed exits. A job whose work is done ignores the failures.
pub(in crate::scheduler) fn take_exits(job: &mut Job) -> ConfirmedExits {
    let success = finished_at(job).map(Ending::success);
    let exits = job.open_attempt_mut().map(|it| std::mem::take(&mut it.unconfirmed_exits));
    let exits = exits.unwrap_or_default();
    let faults = exits.iter().filter(|exit| exit.ending.state() == State::Failed && !exit.is_kill);
    let failure = faults.map(|exit| &exit.ending).min_by_key(|ending| ending.at);
    match success.or(failure.cloned()) {
        Some(ending) => ConfirmedExits::EndAttempt(Box::new(ending)),
        None => ConfirmedExits::Survivable(exits),
    }
}

pub(in crate::scheduler) fn apply_exit(job: &mut JobHandle, exit: UnconfirmedExit) -> Next {
    let id = MemberId { job: job.id, index: exit.member };
    if exit.is_kill {
        return lose_member(job, id, exit.ending, Loss::Killed);
    }
    if !job.spec.waits_for_slot(job.members[id.index].slot()) {
        // The member has finished, and the job's results are not on its machine.
        job.stop_member(id);
    }
    Next::Wait
}

fn end_if_finished(job: &mut JobHandle) -> Next {
    match finished_at(job) {
        Some(at) => job.end(Ending::success(at)),
        None => Next::Wait,
    }
}

/// Returns the latest attempt's members whose programs the job waits for.
fn deciding_members(job: &Job) -> impl Iterator<Item = &Member> {
    job.latest_members().filter(|member| job.spec.waits_for_slot(member.slot()))
}

/// Returns whether a member that could finish the job is present, or will be as a replacement.
fn has_deciding_member(job: &Job) -> bool {
    let will_be_replaced = |member: &Member| {
        let is_successor = |other: &Member| other.slot() == member.slot() && other.id > member.id;
        !deciding_members(job).any(is_successor)
            && job.leaves_vacancy(member)
            && job.open_attempt().is_some_and(|attempt| attempt.may_refill(member.slot()))
    };
    deciding_members(job).any(|member| !job.has_dropped(member) || will_be_replaced(member))
}

/// Returns when the last process that the job waits for exited, if all of them have succeeded. An
/// optional slot whose member has yet to start is not waited for.
fn finished_at(job: &Job) -> Option<Timestamp> {
    let started = || deciding_members(job).filter(|m| m.launched.is_some() && !job.has_dropped(m));
    let is_accounted_for = |slot| {
        let mut members = deciding_members(job).filter(|member| member.slot() == slot);
        members.any(|member| member.launched.is_some() && !job.leaves_vacancy(member))
    };
    let mut awaited_slots = job.spec.required_slots().filter(|&it| job.spec.waits_for_slot(it));
    let is_finished = started().all(|member| member.exited_cleanly() && !member.lost)
        && awaited_slots.all(is_accounted_for);
    let processes = started().flat_map(|member| &member.processes);
    let exit_times = processes.filter_map(|process| Some(process.exit.as_ref()?.at));
    exit_times.max().filter(|_| is_finished)
}
