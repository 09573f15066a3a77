//! Handles the members of a rental that ends, and tells that apart from a program's own failure.

use itertools::Itertools;

use super::{JobEntry, Scheduler, roles::Loss};
use crate::{
    Action, Cause, End, Ending, Job, JobId, Level, Member, MemberId, Rental, RentalStage, Stage,
    State, provisioner::REVOKED_REASON,
};

/// For each slot, how many machines in a row may be lost with nothing saved.
const MAX_LOSSES_WITHOUT_SAVE: u32 = 10;

impl Scheduler {
    /// Takes all jobs off a rental that is ending. If it `is_lost`, its members cannot be stopped.
    pub(super) fn evict(&mut self, rental: &Rental, is_lost: bool) {
        let Some(End { cause, reason, .. }) = &rental.end else { return };
        let name = rental.machine();
        let reason = format!("{name} {reason}");
        let assigned_jobs =
            rental.current_assignments().map(|assignment| assignment.job).unique().collect_vec();
        let members = self.jobs().flat_map(|job| &job.members);
        let members = members.filter(|m| m.placement.machine == name && m.stage != Stage::Released);
        let members = members.map(|member| member.id).collect_vec();

        if is_lost {
            let affected = assigned_jobs.iter().copied().chain(members.iter().map(|id| id.job));
            for id in affected.unique().collect_vec() {
                self.reconsider_ending(id, &name, &reason, *cause);
            }
            for &id in &members {
                self.mark_lost(id);
            }
        }
        if is_lost && *cause == Cause::Revoked {
            self.invalidate_exits(rental);
        }
        if is_lost && matches!(cause, Cause::Failed | Cause::Revoked) {
            for id in members.iter().map(|id| id.job).unique() {
                self.count_loss(id, &reason);
            }
        }
        if *cause == Cause::Expired {
            for &id in &assigned_jobs {
                self.fail_without_retry(id, reason.clone());
            }
        }
        for &id in &members {
            let is_active = self.job(id.job).is_some_and(|job| {
                job.is_in_progress() && job.active_members().any(|member| member.id == id)
            });
            if is_active {
                self.member_evicted(id, reason.clone());
            }
            if is_lost {
                self.release_lost_member(id);
            }
        }
        let open = rental.jobs().filter(|&id| self.job(id).and_then(Job::open_attempt).is_some());
        let affected = open.chain(assigned_jobs).chain(members.iter().map(|id| id.job));
        for id in affected.unique().collect_vec() {
            // A member's death may have counted against its slot before the cause was known.
            if let Some(attempt) = self.edit(id).and_then(|entry| entry.job.open_attempt_mut()) {
                let own = rental.current_assignments().filter(|assignment| assignment.job == id);
                for assignment in own {
                    attempt.consecutive_failures.remove(&assignment.slot);
                }
            }
            self.advance(id);
        }
    }

    /// Invalidates the clean exits on a revoked machine, because its shutdown may have caused them.
    pub(super) fn invalidate_exits(&mut self, rental: &Rental) {
        let name = rental.machine();
        let reason = format!("{name} {REVOKED_REASON}");
        for id in self.clean_exits_on(rental).collect_vec() {
            if self.job(id.job).is_some_and(Job::is_about_to_succeed) {
                self.reconsider_ending(id.job, &name, &reason, Cause::Revoked);
            }
            self.mark_lost(id);
        }
    }

    /// Returns whether a draining spot rental must be polled before it is destroyed. Afterwards a
    /// revocation, which would invalidate the clean exits on it, could not be detected.
    pub(super) fn must_poll_before_destroying(&self, rental: &Rental) -> bool {
        rental.cloud_offer.offer.spot
            && self.provisioner.has_stale_status(rental.id, self.now)
            && self.clean_exits_on(rental).next().is_some()
    }

    /// Returns the rental's members that exited cleanly, and on which a job's success may depend.
    fn clean_exits_on<'a>(&'a self, rental: &'a Rental) -> impl Iterator<Item = MemberId> {
        let jobs = rental.jobs().filter_map(|id| self.job(id));
        let open = jobs.filter(|job| job.open_attempt().is_some() && !job.has_all_rounds());
        open.flat_map(|job| {
            let there = job.latest_members().filter(|m| m.placement.machine == rental.machine());
            let counts = |m: &&Member| m.launched.is_some() && !m.lost && job.needs_outputs_of(m);
            there.filter(counts).filter(|member| member.exited_cleanly()).map(|member| member.id)
        })
    }

    /// Counts a lost machine, and fails the job after too many losses without a save. The job may
    /// itself be what brings its machines down, so renting for it must stop at some point.
    fn count_loss(&mut self, id: JobId, reason: &str) {
        let Some(JobEntry { job, renting, .. }) = self.jobs.get_mut(&id) else { return };
        let saved = job.attempts.iter().filter_map(|attempt| attempt.saved).max();
        let count = if renting.losses.1 == saved { renting.losses.0 + 1 } else { 1 };
        renting.losses = (count, saved);
        if count >= MAX_LOSSES_WITHOUT_SAVE * job.spec.slot_count() {
            let why = format!("it lost {count} machines without saving a checkpoint or a round");
            self.fail_without_retry(id, format!("{why}; the last, {reason}"));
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

    /// Marks a member as lost, and discards its unconfirmed exit. Every member of a lost machine
    /// must be marked before any is evicted. Otherwise evicting the first would advance the job,
    /// which would take the exits that the shutdown caused in the others as genuine.
    fn mark_lost(&mut self, id: MemberId) {
        let Some(JobEntry { job, .. }) = self.edit(id.job) else { return };
        job.members[id.index].lost = true;
        if let Some(attempt) = job.open_attempt_mut() {
            attempt.unconfirmed_exits.retain(|exit| exit.member != id.index);
        }
    }

    /// Releases a member whose machine no longer exists.
    fn release_lost_member(&mut self, id: MemberId) {
        self.stop_member(id);
        self.effects.actions.retain(|action| !matches!(action, Action::Stop(of, _) if *of == id));
        self.released(id, Ok(()));
    }

    /// Replaces the attempt's ending if the loss of `machine` may have caused it. A program may
    /// answer a shutdown with any exit code, 0 included, and its peers fail along with it.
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
        let at = ending.at;
        let reason = reason.to_owned();
        if is_overturned && let Some(attempt) = self.edit(id).and_then(|e| e.job.open_attempt_mut())
        {
            let ending = match attempt.cancelled {
                Some(_) => Ending::cancellation(at, format!("it was cancelled, and {reason}")),
                None if attempt.is_last || cause == Cause::Expired => Ending::failure(at, reason),
                None => Ending::interruption(at, reason),
            };
            attempt.ending = Some(ending);
            attempt.left_results = false;
        }
    }

    /// Starts or continues asking the providers whether they caused an attempt's end, and returns
    /// whether to wait for an answer. If one did, [`evict`](Self::evict) runs before the wait ends.
    pub(super) fn run_revocation_check(&mut self, id: JobId) -> bool {
        let Some(JobEntry { job, renting, .. }) = self.jobs.get(&id) else { return false };
        let suspect_rentals = self.suspect_rentals(job).map(|rental| rental.id).collect_vec();
        let began = renting.revocation_check_started.unwrap_or(self.now);
        if renting.revocation_check_started.is_none() && !suspect_rentals.is_empty() {
            for &rental in &suspect_rentals {
                self.provisioner.poll_now(rental);
            }
            self.jobs
                .entry(id)
                .and_modify(|entry| entry.renting.revocation_check_started = Some(began));
            return true;
        }
        // Only a restart tells a machine that stopped itself from one that was revoked.
        let has_stopped_since_login = |it: &Rental| {
            !it.pauses.is_empty()
                && matches!(it.stage, RentalStage::Stopped | RentalStage::Starting)
        };
        let is_unknown = |it: &Rental| {
            self.provisioner.has_stale_status(it.id, began)
                || (job.is_about_to_succeed() && has_stopped_since_login(it))
        };
        if self.suspect_rentals(job).any(is_unknown) {
            return true;
        }
        if let Some(name) = self.restarted_machine(job) {
            let has_reached_limit = self.count_failed_start(id);
            if !has_reached_limit
                && let Some(attempt) = self.edit(id).and_then(|entry| entry.job.open_attempt_mut())
            {
                let at = attempt.ending.as_ref().map_or(began, |ending| ending.at);
                attempt.ending = Some(Ending::interruption(at, format!("{name} was restarted")));
            }
        }
        self.jobs.entry(id).and_modify(|entry| entry.renting.revocation_check_started = None);
        false
    }

    /// Returns the rentals whose loss would overturn the attempt's ending.
    fn suspect_rentals<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Rental> {
        let ending = job.disputable_ending().filter(|ending| !ending.interrupted);
        let assigned = self.assigned_rentals(job).filter_map(move |(slot, rental)| {
            let may_be_cut_short = rental.cloud_offer.offer.spot
                && job.spec.waits_for_slot(slot)
                && !job.has_all_rounds();
            (ending?.state != State::Succeeded || may_be_cut_short).then_some(rental)
        });
        let draining = job.rentals.iter().filter_map(|&id| self.provisioner.get(id));
        assigned.chain(draining.filter(move |rental| {
            job.is_about_to_succeed()
                && rental.stage == RentalStage::Draining
                && self.must_poll_before_destroying(rental)
        }))
    }

    /// Returns the name of a rental that restarted under a member, if that made the attempt fail.
    fn restarted_machine(&self, job: &Job) -> Option<String> {
        let attempt = job.open_attempt()?;
        attempt.ending.as_ref().filter(|ending| ending.state == State::Failed)?;
        let restarted = self.suspect_rentals(job).find(|rental| {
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

    /// Returns the open attempt's ending, unless the job ends without success whatever caused it.
    fn disputable_ending(&self) -> Option<&Ending> {
        let attempt = self.open_attempt()?;
        let may_retry = attempt.cancelled.is_none() && !attempt.is_last;
        attempt.ending.as_ref().filter(|ending| may_retry || ending.state == State::Succeeded)
    }
}
