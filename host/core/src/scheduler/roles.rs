//! Applies each role's rule for a lost member, and ends a job whose leading roles are done.
//!
//! The first sign that a rented machine is being revoked may be an exit, with any code. So the exit
//! of a member that the job could do without is held as an [`UnconfirmedExit`] until the provider
//! has been asked.

use std::time::Duration;

use super::{JobEntry, Scheduler};
use crate::{
    Ending, Exit, Job, JobId, Level, Member, MemberId, OnLoss, Rental, Stage, State, Timestamp,
    UnconfirmedExit,
};

/// When a member has run for this long, its slot's count of consecutive failures is reset.
const STABLE_RUN_TIME: Duration = Duration::from_secs(600);

/// How a member was lost.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Loss {
    /// The member's machine was lost, which is no reason to expect its replacement to fail.
    Machine,
    /// The member was killed by a signal, which its replacement may get too.
    Killed,
}

impl Scheduler {
    /// Handles the exit of a process, in a job without rounds.
    pub(super) fn process_ended(&mut self, id: MemberId, exit: &Exit, failure: Option<Ending>) {
        let Some(job) = self.job(id.job) else { return };
        let member = &job.members[id.index];
        let can_survive_loss_of = job.can_survive_loss_of(member);
        match failure {
            Some(ending) if !can_survive_loss_of => self.end_attempt(id.job, ending),
            Some(ending) => self.hold_unconfirmed_exit(id, ending, exit.is_kill()),
            None if can_survive_loss_of && job.is_in_progress() => {
                if member.exited_cleanly() {
                    self.hold_unconfirmed_exit(id, Ending::success(exit.at), false);
                }
            }
            None if job
                .open_attempt()
                .is_some_and(|attempt| !attempt.unconfirmed_exits.is_empty()) => {}
            None => self.end_if_finished(id.job),
        }
    }

    /// Goes on without a member, if its role allows, and otherwise ends the attempt.
    pub(super) fn member_lost(&mut self, id: MemberId, ending: Ending, loss: Loss) {
        let now = self.now;
        let Some(JobEntry { job, .. }) = self.edit(id.job) else { return };
        let member = job.members[id.index].clone();
        if !job.can_survive_loss_of(&member) {
            return self.end_attempt(id.job, ending);
        }
        let is_in_progress = job.is_in_progress();
        let Some(attempt) = job.open_attempt_mut() else { return };
        if !is_in_progress || member.stage >= Stage::Stopping {
            return;
        }
        attempt.dropped.insert(id.index);
        attempt.unconfirmed_exits.retain(|exit| exit.member != id.index);
        if member.launched.is_some_and(|launched| now.since(launched) >= STABLE_RUN_TIME) {
            attempt.consecutive_failures.remove(&member.slot());
        }
        if loss == Loss::Killed {
            *attempt.consecutive_failures.entry(member.slot()).or_default() += 1;
        }
        let has_failed_too_often = !attempt.may_refill(member.slot());
        let is_needed = job.spec.required_slots().any(|slot| slot == member.slot());
        let is_replaced = job.leaves_vacancy(&member) && !has_failed_too_often;
        if (has_failed_too_often && is_needed) || !job.has_deciding_member() {
            return self.end_attempt(id.job, ending);
        }
        let name = job.spec.slot_name(member.slot());
        let reason = ending.reason.unwrap_or_default();
        let note = if is_replaced {
            format!("{reason}; {name} will be replaced")
        } else {
            format!("{reason}; the job goes on without {name}")
        };
        self.note(id.job, Level::Warning, note);
        self.stop_member(id);
        self.advance(id.job);
    }

    /// Holds the exit of a dispensable member until it is known that no provider caused it.
    pub(super) fn hold_unconfirmed_exit(&mut self, id: MemberId, ending: Ending, is_kill: bool) {
        let Some(job) = self.job(id.job).filter(|job| job.is_in_progress()) else { return };
        if job.members[id.index].stage >= Stage::Stopping {
            return;
        }
        let exit = UnconfirmedExit { member: id.index, ending, is_kill, raised: self.now };
        if let Some(rental) = self.suspect_rental(job, &exit).map(|rental| rental.id) {
            self.provisioner.poll_now(rental);
        }
        if let Some(attempt) = self.edit(id.job).and_then(|entry| entry.job.open_attempt_mut()) {
            attempt.unconfirmed_exits.push(exit);
        }
        self.advance(id.job);
    }

    /// Applies a running job's unconfirmed exits once their providers have answered, and ends the
    /// job if its work is done.
    pub(super) fn advance_roles(&mut self, id: JobId) {
        let Some(job) = self.job(id).filter(|job| job.spec.local_sgd.is_none()) else { return };
        let Some(attempt) = job.open_attempt() else { return };
        let awaits_provider = |exit: &UnconfirmedExit| {
            let suspect_rental = self.suspect_rental(job, exit);
            suspect_rental
                .is_some_and(|rental| self.provisioner.has_stale_status(rental.id, exit.raised))
        };
        if attempt.unconfirmed_exits.iter().any(awaits_provider) {
            return;
        }
        // The last member that the job waited for may have been lost instead of exiting.
        let has_losses = !attempt.dropped.is_empty();
        if !attempt.unconfirmed_exits.is_empty() {
            self.confirm_exits(id);
        } else if has_losses {
            self.end_if_finished(id);
        }
    }

    /// Accepts each unconfirmed exit as genuine. A job whose work is done ignores the failures.
    pub(super) fn confirm_exits(&mut self, id: JobId) {
        let Some(JobEntry { job, .. }) = self.edit(id) else { return };
        let success = job.finished_at().map(Ending::success);
        let Some(attempt) = job.open_attempt_mut() else { return };
        let unconfirmed_exits = std::mem::take(&mut attempt.unconfirmed_exits);
        let faults =
            unconfirmed_exits.iter().filter(|it| it.ending.state == State::Failed && !it.is_kill);
        let failure = faults.map(|exit| &exit.ending).min_by_key(|ending| ending.at);
        if let Some(ending) = success.or(failure.cloned()) {
            return self.end_attempt(id, ending);
        }
        for UnconfirmedExit { member: index, ending, is_kill, .. } in unconfirmed_exits {
            let member = MemberId { job: id, index };
            if is_kill {
                self.member_lost(member, ending, Loss::Killed);
            } else if self
                .job(id)
                .is_some_and(|job| !job.spec.waits_for_slot(job.members[index].slot()))
            {
                // The member has finished, and the job's results are not on its machine.
                self.stop_member(member);
            }
        }
    }

    fn end_if_finished(&mut self, id: JobId) {
        if let Some(at) = self.job(id).and_then(Job::finished_at) {
            self.end_attempt(id, Ending::success(at));
        }
    }

    /// Returns the rental whose loss would explain an unconfirmed exit.
    fn suspect_rental<'a>(&'a self, job: &'a Job, exit: &UnconfirmedExit) -> Option<&'a Rental> {
        let slot = job.members[exit.member].slot();
        let (_, rental) = self.assigned_rentals(job).find(|(assigned, _)| *assigned == slot)?;
        (rental.cloud_offer.offer.spot || exit.ending.state != State::Succeeded).then_some(rental)
    }
}

impl Job {
    /// Returns whether the attempt would survive the loss of this member.
    pub(crate) fn can_survive_loss_of(&self, member: &Member) -> bool {
        let has_launched = self.open_attempt().is_some_and(|attempt| attempt.launched.is_some());
        let is_late = has_launched && member.launched.is_none();
        // A gang's first plan has every member in it.
        let is_being_planned = !has_launched && member.stage == Stage::Planning;
        self.spec.local_sgd.is_none()
            && !is_being_planned
            && (is_late || self.spec.on_loss(member.slot()) != OnLoss::Restart)
    }

    /// Returns whether this member's slot needs another member once this one is gone.
    pub(crate) fn leaves_vacancy(&self, member: &Member) -> bool {
        let is_replaced =
            member.launched.is_none() || self.spec.on_loss(member.slot()) == OnLoss::Replace;
        self.spec.local_sgd.is_some() || (self.has_dropped(member) && is_replaced)
    }

    pub(crate) fn has_dropped(&self, member: &Member) -> bool {
        self.attempts[member.attempt - 1].dropped.contains(&member.id.index)
    }

    /// Returns whether the job cannot succeed without what this member wrote.
    pub(crate) fn needs_outputs_of(&self, member: &Member) -> bool {
        self.spec.waits_for_slot(member.slot()) && !self.has_dropped(member)
    }

    /// Returns the latest attempt's members whose programs the job waits for.
    fn deciding_members(&self) -> impl Iterator<Item = &Member> {
        self.latest_members().filter(|member| self.spec.waits_for_slot(member.slot()))
    }

    /// Returns whether a member that could finish the job is present, or will be as a replacement.
    fn has_deciding_member(&self) -> bool {
        let is_due = |member: &Member| {
            let is_last =
                !self.deciding_members().any(|m| m.slot() == member.slot() && m.id > member.id);
            is_last
                && self.leaves_vacancy(member)
                && self.open_attempt().is_some_and(|attempt| attempt.may_refill(member.slot()))
        };
        self.deciding_members().any(|member| !self.has_dropped(member) || is_due(member))
    }

    /// Returns when the last process that the job waits for exited, if all of them have succeeded.
    /// An optional slot whose member has yet to start is not waited for.
    fn finished_at(&self) -> Option<Timestamp> {
        let started =
            || self.deciding_members().filter(|m| m.launched.is_some() && !self.has_dropped(m));
        let is_accounted_for = |slot| {
            let mut members = self.deciding_members().filter(|member| member.slot() == slot);
            members.any(|member| member.launched.is_some() && !self.leaves_vacancy(member))
        };
        let is_finished = started().all(|member| member.exited_cleanly() && !member.lost)
            && self
                .spec
                .required_slots()
                .filter(|&s| self.spec.waits_for_slot(s))
                .all(is_accounted_for);
        let processes = started().flat_map(|member| &member.processes);
        processes
            .filter_map(|process| Some(process.exit.as_ref()?.at))
            .max()
            .filter(|_| is_finished)
    }
}
