//! What the end of a rental means for its members, and telling that from a program's own failure.

use itertools::Itertools;

use super::{Entry, Scheduler, roles::Loss};
use crate::{
    Action, Cause, End, Ending, Job, JobId, Level, Member, MemberId, Rental, RentalStage, Stage,
    State, provisioner::TAKEN_BACK,
};

/// For each slot, how many machines in a row may be lost with nothing saved.
const FRUITLESS_LOSSES: u32 = 10;

impl Scheduler {
    /// Takes all jobs off a rental that is to go. If it `is_lost`, its members cannot be stopped.
    pub(super) fn evict(&mut self, rental: &Rental, is_lost: bool) {
        let Some(End { cause, reason, .. }) = &rental.end else { return };
        let name = rental.machine();
        let reason = format!("{name} {reason}");
        let current_assignments =
            rental.current_assignments().map(|assignment| assignment.job).unique().collect_vec();
        let members = self.jobs().flat_map(|job| &job.members);
        let members = members.filter(|m| m.placement.machine == name && m.stage != Stage::Released);
        let members = members.map(|member| member.id).collect_vec();

        if is_lost {
            let affected =
                current_assignments.iter().copied().chain(members.iter().map(|id| id.job));
            for id in affected.unique().collect_vec() {
                self.reconsider_ending(id, &name, &reason, *cause);
            }
            members.iter().for_each(|&id| self.disbelieve(id));
        }
        if is_lost && *cause == Cause::Revoked {
            self.discredit(rental);
        }
        if is_lost && matches!(cause, Cause::Failed | Cause::Revoked) {
            for id in members.iter().map(|id| id.job).unique() {
                self.count_loss(id, &reason);
            }
        }
        if *cause == Cause::Expired {
            current_assignments.iter().for_each(|&id| self.fail_for_good(id, reason.clone()));
        }
        for &id in &members {
            let is_active = self.job(id.job).is_some_and(|job| {
                job.is_in_progress() && job.active_members().any(|member| member.id == id)
            });
            if is_active {
                self.member_evicted(id, reason.clone());
            }
            if is_lost {
                self.write_off(id);
            }
        }
        let open = rental.jobs().filter(|&id| self.job(id).and_then(Job::open_attempt).is_some());
        let affected = open.chain(current_assignments).chain(members.iter().map(|id| id.job));
        for id in affected.unique().collect_vec() {
            // Its death may have counted against a slot before the cause was known.
            if let Some(attempt) = self.edit(id).and_then(|entry| entry.job.open_attempt_mut()) {
                let own = rental.current_assignments().filter(|assignment| assignment.job == id);
                own.for_each(|assignment| {
                    _ = attempt.consecutive_failures.remove(&assignment.slot)
                });
            }
            self.advance(id);
        }
    }

    /// Takes back the successes on a machine that was revoked, which may be answers to that.
    pub(super) fn discredit(&mut self, rental: &Rental) {
        let name = rental.machine();
        let reason = format!("{name} {TAKEN_BACK}");
        for id in self.clean_exits_on(rental).collect_vec() {
            if self.job(id.job).is_some_and(Job::is_about_to_succeed) {
                self.reconsider_ending(id.job, &name, &reason, Cause::Revoked);
            }
            self.disbelieve(id);
        }
    }

    /// Whether a draining rental must be looked at once more, since its ruins would prove nothing.
    pub(super) fn must_vouch_for_an_exit(&self, rental: &Rental) -> bool {
        rental.cloud_offer.offer.spot
            && self.provisioner.is_unobserved(rental.id, self.now)
            && self.clean_exits_on(rental).next().is_some()
    }

    /// The members there that have ended well, and on whose word a job might yet succeed.
    fn clean_exits_on<'a>(&'a self, rental: &'a Rental) -> impl Iterator<Item = MemberId> {
        let jobs = rental.jobs().filter_map(|id| self.job(id));
        let open = jobs.filter(|job| job.open_attempt().is_some() && !job.has_all_rounds());
        open.flat_map(|job| {
            let there = job.latest_members().filter(|m| m.placement.machine == rental.machine());
            let counts = |m: &&Member| m.launched.is_some() && !m.lost && job.needs_outputs_of(m);
            there.filter(counts).filter(|member| member.exited_cleanly()).map(|member| member.id)
        })
    }

    /// A job may itself be what brings its machines down, and must not be rented for without end.
    fn count_loss(&mut self, id: JobId, reason: &str) {
        let Some(Entry { job, renting, .. }) = self.jobs.get_mut(&id) else { return };
        let saved = job.attempts.iter().filter_map(|attempt| attempt.saved).max();
        let count = if renting.losses.1 == saved { renting.losses.0 + 1 } else { 1 };
        renting.losses = (count, saved);
        if count >= FRUITLESS_LOSSES * job.spec.slot_count() {
            let why = format!("it lost {count} machines without saving a checkpoint or a round");
            self.fail_for_good(id, format!("{why}; the last, {reason}"));
        }
    }

    fn member_evicted(&mut self, id: MemberId, reason: String) {
        let ending = Ending::interruption(self.now, reason);
        if self.job(id.job).is_some_and(|job| job.spec.local_sgd.is_some()) {
            self.stop_member(id);
            let slot = self.member(id).map_or(0, Member::slot);
            self.note(id.job, Level::Info, format!("the job goes on without worker {slot}"));
        } else {
            self.member_lost(id, ending, Loss::Machine);
        }
    }

    /// For each member of a lost machine before any is evicted, or the job would move on with the
    /// first, and take the others' answers to the shutdown for their own ends.
    fn disbelieve(&mut self, id: MemberId) {
        let Some(Entry { job, .. }) = self.edit(id.job) else { return };
        job.members[id.index].lost = true;
        if let Some(attempt) = job.open_attempt_mut() {
            attempt.unconfirmed_exits.retain(|doubt| doubt.member != id.index);
        }
    }

    /// Releases a member whose machine no longer exists.
    fn write_off(&mut self, id: MemberId) {
        self.stop_member(id);
        self.effects.actions.retain(|action| !matches!(action, Action::Stop(of, _) if *of == id));
        self.released(id, Ok(()));
    }

    /// An attempt that ended as one of its machines went did not end of its own accord: a program
    /// may answer a shutdown with any exit code, 0 included, and its peers fail along with it.
    fn reconsider_ending(&mut self, id: JobId, machine: &str, reason: &str, cause: Cause) {
        let Some(job) = self.job(id) else { return };
        let Some(ending) = job.disputable_ending() else { return };
        let there = || job.latest_members().filter(|m| m.placement.machine == machine && !m.lost);
        let is_overturned = match ending.state {
            State::Succeeded => there().any(|member| {
                let has_results = job.needs_outputs_of(member)
                    && job.training.leader.is_none_or(|leader| leader == member.id);
                has_results && (member.stage != Stage::Released || cause == Cause::Revoked)
            }),
            _ => there().next().is_some() && !matches!(cause, Cause::Released | Cause::Expired),
        };
        let (at, reason) = (ending.at, reason.to_owned());
        if is_overturned && let Some(attempt) = self.edit(id).and_then(|e| e.job.open_attempt_mut())
        {
            let ending = match attempt.cancelled {
                Some(_) => Ending::cancellation(at, format!("it was cancelled, and {reason}")),
                None if attempt.is_last || cause == Cause::Expired => Ending::failure(at, reason),
                None => Ending::interruption(at, reason),
            };
            (attempt.ending, attempt.left_results) = (Some(ending), false);
        }
    }

    /// Asks the providers whether an attempt's end was their doing, and says whether to wait for
    /// an answer. If it was, [`evict`](Self::evict) comes first.
    pub(super) fn holds_inquest(&mut self, id: JobId) -> bool {
        let Some(Entry { job, renting, .. }) = self.jobs.get(&id) else { return false };
        let suspects = self.suspects(job).map(|rental| rental.id).collect_vec();
        let began = renting.inquest.unwrap_or(self.now);
        if renting.inquest.is_none() && !suspects.is_empty() {
            suspects.iter().for_each(|&rental| self.provisioner.look_at(rental));
            self.jobs.entry(id).and_modify(|entry| entry.renting.inquest = Some(began));
            return true;
        }
        // Only starting it again tells a machine that stopped itself from one that was taken back.
        let is_waking = |it: &Rental| {
            !it.pauses.is_empty()
                && matches!(it.stage, RentalStage::Stopped | RentalStage::Starting)
        };
        let is_unknown = |it: &Rental| {
            self.provisioner.is_unobserved(it.id, began)
                || (job.is_about_to_succeed() && is_waking(it))
        };
        if self.suspects(job).any(is_unknown) {
            return true;
        }
        if let Some(name) = self.restarted_machine(job)
            && !self.is_one_false_start_too_many(id)
            && let Some(attempt) = self.edit(id).and_then(|entry| entry.job.open_attempt_mut())
        {
            let at = attempt.ending.as_ref().map_or(began, |ending| ending.at);
            attempt.ending = Some(Ending::interruption(at, format!("{name} was restarted")));
        }
        self.jobs.entry(id).and_modify(|entry| entry.renting.inquest = None);
        false
    }

    /// The rentals whose loss would overturn the attempt's ending.
    fn suspects<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Rental> {
        let ending = job.disputable_ending().filter(|ending| !ending.interrupted);
        let homes = self.homes(job).filter_map(move |(slot, rental)| {
            let may_be_cut_short =
                rental.cloud_offer.offer.spot && job.spec.decides(slot) && !job.has_all_rounds();
            (ending?.state != State::Succeeded || may_be_cut_short).then_some(rental)
        });
        let draining = job.rentals.iter().filter_map(|&id| self.provisioner.get(id));
        homes.chain(draining.filter(move |rental| {
            job.is_about_to_succeed()
                && rental.stage == RentalStage::Draining
                && self.must_vouch_for_an_exit(rental)
        }))
    }

    /// The rental that stopped and came back under a member, if that is why the attempt failed.
    fn restarted_machine(&self, job: &Job) -> Option<String> {
        let attempt = job.open_attempt()?;
        attempt.ending.as_ref().filter(|ending| ending.state == State::Failed)?;
        let restarted = self.suspects(job).find(|rental| {
            let has_paused = rental.pauses.iter().any(|pause| pause.until > Some(attempt.placed));
            let there = job.latest_members().filter(|m| m.placement.machine == rental.machine());
            there.filter(|member| !job.has_dropped(member)).any(|member| {
                let mut codes = member.processes.iter().filter_map(|p| Some(p.exit.as_ref()?.code));
                let was_killed = |code: Option<i32>| code.is_none_or(|c| has_paused && c > 128);
                codes.any(was_killed) || (has_paused && member.workspace_info.is_none())
            })
        });
        restarted.map(Rental::machine)
    }
}

impl Job {
    fn is_about_to_succeed(&self) -> bool {
        self.disputable_ending().is_some_and(|ending| ending.state == State::Succeeded)
    }

    /// The open attempt's ending, unless the job ends badly whatever is found.
    fn disputable_ending(&self) -> Option<&Ending> {
        let attempt = self.open_attempt()?;
        let may_retry = attempt.cancelled.is_none() && !attempt.is_last;
        attempt.ending.as_ref().filter(|ending| may_retry || ending.state == State::Succeeded)
    }
}
