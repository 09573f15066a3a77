//! Each role's rule for a lost member, and the end of a job whose leading roles are done.
//!
//! A rented machine that is being taken back may show that first as an exit, with any code. So the
//! end of a member that the job could spare is held as a [`UnconfirmedExit`] until the provider is asked.

use std::time::Duration;

use super::{Entry, Scheduler};
use crate::{
    Ending, Exit, Job, JobId, Level, Member, MemberId, OnLoss, Rental, Stage, State, Timestamp,
    UnconfirmedExit,
};

/// A member that has run for this long clears its slot's strikes.
const STEADY: Duration = Duration::from_secs(600);

/// How a member was lost.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Loss {
    /// With its machine, which says nothing against the next one.
    Machine,
    /// To a signal, which the next one may get too.
    Killed,
}

impl Scheduler {
    /// Takes in the exit of a process, in a job without rounds.
    pub(super) fn process_ended(&mut self, id: MemberId, exit: &Exit, failure: Option<Ending>) {
        let Some(job) = self.job(id.job) else { return };
        let member = &job.members[id.index];
        let is_spared = job.is_spared(member);
        match failure {
            Some(ending) if !is_spared => self.end_attempt(id.job, ending),
            Some(ending) => self.doubt(id, ending, exit.is_kill()),
            None if is_spared && job.is_in_progress() => {
                if member.exited_cleanly() {
                    self.doubt(id, Ending::success(exit.at), false);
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
        let Some(Entry { job, .. }) = self.edit(id.job) else { return };
        let member = job.members[id.index].clone();
        if !job.is_spared(&member) {
            return self.end_attempt(id.job, ending);
        }
        let is_in_progress = job.is_in_progress();
        let Some(attempt) = job.open_attempt_mut() else { return };
        if !is_in_progress || member.stage >= Stage::Stopping {
            return;
        }
        attempt.dropped.insert(id.index);
        attempt.unconfirmed_exits.retain(|doubt| doubt.member != id.index);
        if member.launched.is_some_and(|launched| now.since(launched) >= STEADY) {
            attempt.consecutive_failures.remove(&member.slot());
        }
        if loss == Loss::Killed {
            *attempt.consecutive_failures.entry(member.slot()).or_default() += 1;
        }
        let is_struck_out = !attempt.replaces(member.slot());
        let is_needed = job.spec.required_slots().any(|slot| slot == member.slot());
        let is_replaced = job.leaves_vacancy(&member) && !is_struck_out;
        if (is_struck_out && is_needed) || !job.has_decider() {
            return self.end_attempt(id.job, ending);
        }
        let (name, reason) = (job.spec.slot_name(member.slot()), ending.reason.unwrap_or_default());
        let note = match is_replaced {
            true => format!("{reason}; {name} will be replaced"),
            false => format!("{reason}; the job goes on without {name}"),
        };
        self.note(id.job, Level::Warning, note);
        self.stop_member(id);
        self.advance(id.job);
    }

    /// Holds a spared member's end until it is known not to be its provider's doing.
    pub(super) fn doubt(&mut self, id: MemberId, ending: Ending, is_kill: bool) {
        let Some(job) = self.job(id.job).filter(|job| job.is_in_progress()) else { return };
        if job.members[id.index].stage >= Stage::Stopping {
            return;
        }
        let doubt = UnconfirmedExit { member: id.index, ending, is_kill, raised: self.now };
        if let Some(rental) = self.suspect(job, &doubt).map(|rental| rental.id) {
            self.provisioner.look_at(rental);
        }
        if let Some(attempt) = self.edit(id.job).and_then(|entry| entry.job.open_attempt_mut()) {
            attempt.unconfirmed_exits.push(doubt);
        }
        self.advance(id.job);
    }

    /// Acts on a running job's doubts once all are cleared, and ends it if its work is done.
    pub(super) fn advance_roles(&mut self, id: JobId) {
        let Some(job) = self.job(id).filter(|job| job.spec.local_sgd.is_none()) else { return };
        let Some(attempt) = job.open_attempt() else { return };
        let is_open = |doubt: &UnconfirmedExit| {
            let suspect = self.suspect(job, doubt);
            suspect.is_some_and(|rental| self.provisioner.is_unobserved(rental.id, doubt.raised))
        };
        if attempt.unconfirmed_exits.iter().any(is_open) {
            return;
        }
        // The last member that mattered may have been lost, and not have ended.
        let has_losses = !attempt.dropped.is_empty();
        if !attempt.unconfirmed_exits.is_empty() {
            self.settle_doubts(id);
        } else if has_losses {
            self.end_if_finished(id);
        }
    }

    /// Takes each doubted end at face value. A job whose work is done can spare the failures.
    pub(super) fn settle_doubts(&mut self, id: JobId) {
        let Some(Entry { job, .. }) = self.edit(id) else { return };
        let success = job.finished_at().map(Ending::success);
        let Some(attempt) = job.open_attempt_mut() else { return };
        let unconfirmed_exits = std::mem::take(&mut attempt.unconfirmed_exits);
        let faults =
            unconfirmed_exits.iter().filter(|it| it.ending.state == State::Failed && !it.is_kill);
        let failure = faults.map(|doubt| &doubt.ending).min_by_key(|ending| ending.at);
        if let Some(ending) = success.or(failure.cloned()) {
            return self.end_attempt(id, ending);
        }
        for UnconfirmedExit { member: index, ending, is_kill, .. } in unconfirmed_exits {
            let member = MemberId { job: id, index };
            if is_kill {
                self.member_lost(member, ending, Loss::Killed);
            } else if self.job(id).is_some_and(|job| !job.spec.decides(job.members[index].slot())) {
                // It is done, and the job's results are not on its machine.
                self.stop_member(member);
            }
        }
    }

    fn end_if_finished(&mut self, id: JobId) {
        if let Some(at) = self.job(id).and_then(Job::finished_at) {
            self.end_attempt(id, Ending::success(at));
        }
    }

    /// The rental whose loss would explain a doubted end.
    fn suspect<'a>(&'a self, job: &'a Job, doubt: &UnconfirmedExit) -> Option<&'a Rental> {
        let slot = job.members[doubt.member].slot();
        let (_, rental) = self.homes(job).find(|(housed, _)| *housed == slot)?;
        (rental.cloud_offer.offer.spot || doubt.ending.state != State::Succeeded).then_some(rental)
    }
}

impl Job {
    /// Whether the attempt would outlive the loss of this member.
    pub(crate) fn is_spared(&self, member: &Member) -> bool {
        let has_launched = self.open_attempt().is_some_and(|attempt| attempt.launched.is_some());
        let is_late = has_launched && member.launched.is_none();
        // A gang's first plan has every member in it.
        let is_being_planned = !has_launched && member.stage == Stage::Planning;
        self.spec.local_sgd.is_none()
            && !is_being_planned
            && (is_late || self.spec.on_loss(member.slot()) != OnLoss::Restart)
    }

    /// Whether its slot wants another member once this one is gone.
    pub(crate) fn leaves_vacancy(&self, member: &Member) -> bool {
        let is_replaced =
            member.launched.is_none() || self.spec.on_loss(member.slot()) == OnLoss::Replace;
        self.spec.local_sgd.is_some() || (self.has_dropped(member) && is_replaced)
    }

    pub(crate) fn has_dropped(&self, member: &Member) -> bool {
        self.attempts[member.attempt - 1].dropped.contains(&member.id.index)
    }

    /// Whether the job cannot succeed without what this member wrote.
    pub(crate) fn needs_outputs_of(&self, member: &Member) -> bool {
        self.spec.decides(member.slot()) && !self.has_dropped(member)
    }

    fn deciders(&self) -> impl Iterator<Item = &Member> {
        self.latest_members().filter(|member| self.spec.decides(member.slot()))
    }

    /// Whether some member that could finish the job is there, or is due.
    fn has_decider(&self) -> bool {
        let is_due = |member: &Member| {
            let is_last = !self.deciders().any(|m| m.slot() == member.slot() && m.id > member.id);
            is_last
                && self.leaves_vacancy(member)
                && self.open_attempt().is_some_and(|attempt| attempt.replaces(member.slot()))
        };
        self.deciders().any(|member| !self.has_dropped(member) || is_due(member))
    }

    /// When the last process that matters ended well, if it has. An optional slot whose member has
    /// yet to start is not waited for.
    fn finished_at(&self) -> Option<Timestamp> {
        let started = || self.deciders().filter(|m| m.launched.is_some() && !self.has_dropped(m));
        let is_accounted_for = |slot| {
            let mut members = self.deciders().filter(|member| member.slot() == slot);
            members.any(|member| member.launched.is_some() && !self.leaves_vacancy(member))
        };
        let is_finished = started().all(|member| member.exited_cleanly() && !member.lost)
            && self.spec.required_slots().filter(|&s| self.spec.decides(s)).all(is_accounted_for);
        let processes = started().flat_map(|member| &member.processes);
        processes
            .filter_map(|process| Some(process.exit.as_ref()?.at))
            .max()
            .filter(|_| is_finished)
    }
}
