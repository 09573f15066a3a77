//! Connects jobs to rentals. A slot that is assigned to a rental runs there and nowhere else, so
//! the placement policy is asked only about the other slots.

use std::time::Duration;

use itertools::Itertools;

use super::{JobEntry, Scheduler};
use crate::{
    Budget, Cause, CloudRules, Ending, Job, JobId, Level, MachineRules, MachineView, MarketId,
    Member, Placement, Rental, RentalId, RentalStage, SlotAssignment, State, Timestamp,
    lease::WIND_DOWN, provisioner::RentalEvent,
};

/// For each slot, how many machines in a row may fail to start before the job fails. Broken
/// machines gather at the cheap end of a market, since nobody keeps them.
const MAX_FAILED_STARTS: u32 = 5;

/// The state of a job that may rent. None of it needs to be stored.
#[derive(Default)]
pub(super) struct Renting {
    /// The market of each role.
    pub markets: Vec<MarketId>,
    pub explanation: Option<String>,
    pub failed_starts: u32,
    /// How many machines the job has lost since its last save, and the time of that save.
    pub losses: (u32, Option<Timestamp>),
    /// When the providers were asked whether they caused the end of the job's attempt.
    pub revocation_check_started: Option<Timestamp>,
}

/// A summary of the budget, the spending and the live rentals.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Accounts {
    pub budget: Budget,
    /// The dollars spent on all that has ever been rented.
    pub spent: f64,
    /// The rentals that have not ended, each with its current problem, if it has one.
    pub rentals: Vec<(Rental, Option<String>)>,
    /// Whether a provider's list is being checked for machines that were left behind.
    pub is_checking: bool,
    /// Each cloud whose machines could not all be listed, with the reason.
    pub unlisted: Vec<String>,
}

impl Scheduler {
    /// Sets the prefix of each rental's label. No label of another scheduler may begin with it.
    pub fn label_rentals(&mut self, prefix: String) {
        self.provisioner.label_prefix = prefix;
    }

    /// Adds a cloud, or changes its rules.
    pub fn open_cloud(&mut self, name: &str, rules: CloudRules) {
        if self.provisioner.is_idle() {
            self.resync_acquisition();
        }
        self.provisioner.open(name, rules);
    }

    /// Lets every search go out that a policy asks for, in a simulation whose clouds have no quota.
    pub fn allow_unlimited_searches(&mut self) {
        self.provisioner.markets.are_searches_unlimited = true;
    }

    pub fn set_budget(&mut self, budget: Budget) {
        self.pending_changes.budget_changed |= self.provisioner.budget != budget;
        self.provisioner.budget = budget;
    }

    /// Restores a stored rental, ended or not. Its cloud must be open, and no job restored yet.
    pub fn restore_rental(&mut self, rental: Rental) {
        let id = rental.id;
        self.provisioner.restore(rental);
        self.register_rental(id);
        if let Some(rental) = self.provisioner.get(id).filter(|rental| rental.end.is_some()) {
            self.ledger.retire(&rental.machine());
        }
    }

    /// Returns the rentals that have not ended.
    pub fn rentals(&self) -> impl Iterator<Item = &Rental> {
        self.provisioner.live()
    }

    pub fn accounts(&self) -> Accounts {
        let with_error = |rental: &Rental| {
            (rental.clone(), self.provisioner.current_error(rental.id).map(Into::into))
        };
        Accounts {
            budget: self.provisioner.budget,
            spent: self.provisioner.spent(),
            is_checking: self.provisioner.is_checking(),
            unlisted: self.provisioner.unlisted().collect(),
            rentals: self.rentals().map(with_error).collect(),
        }
    }

    /// Releases the rentals that `which` picks. Their members are stopped first.
    pub fn release_rentals(&mut self, reason: &str, which: impl Fn(&Rental) -> bool) {
        for id in self.rentals().filter(|rental| which(rental)).map(|r| r.id).collect_vec() {
            self.provisioner.release(id, Cause::Released, reason.to_owned());
        }
    }

    /// Returns an explanation if no offer at all meets the requirements of one of the job's roles.
    pub fn why_no_offer(&self, id: JobId) -> Option<String> {
        let markets = self.jobs.get(&id)?.renting.markets.iter();
        let mut unmet = markets.filter(|&&market| !self.provisioner.has_match(market));
        unmet.find_map(|&market| self.provisioner.why_no_offers(market))
    }

    /// Returns why a job that may rent does not have all its machines yet.
    pub(super) fn why_waiting_for_rentals(
        &self,
        JobEntry { job, renting, .. }: &JobEntry,
    ) -> Option<String> {
        let rentals =
            self.assigned_rentals(job).map(|(_, rental)| rental).unique_by(|rental| rental.id);
        let mut pending =
            rentals.filter(|rental| rental.stage != RentalStage::Ready).map(|rental| {
                let current_error =
                    self.provisioner.current_error(rental.id).map(|why| format!(" ({why})"));
                format!("{} to start{}", rental.machine(), current_error.unwrap_or_default())
            });
        if self.unassigned_slots(job, job.vacant_slots()).is_empty() {
            let pending = pending.join(", ");
            return (!pending.is_empty()).then(|| format!("waits for {pending}"));
        }
        let no_offers =
            renting.markets.iter().find_map(|&market| self.provisioner.why_no_offers(market));
        if let Some(why) = no_offers {
            return Some(format!("waits for an offer; {why}"));
        }
        let pause = renting.markets.iter().find_map(|&id| self.provisioner.markets.why_paused(id));
        let explanation = renting.explanation.clone()?;
        Some([explanation].into_iter().chain(pause).join("; "))
    }

    /// Returns each slot of the job that is assigned to a rental, with that rental.
    pub(super) fn assigned_rentals<'a>(
        &'a self,
        job: &'a Job,
    ) -> impl Iterator<Item = (u32, &'a Rental)> {
        job.rentals.iter().filter_map(|&id| self.provisioner.get(id)).flat_map(|rental| {
            let own = rental
                .current_assignments()
                .filter(|assignment| assignment.job == job.id && rental.end.is_none());
            own.map(move |assignment| (assignment.slot, rental))
        })
    }

    /// Returns those of `slots` that are not assigned to a rental.
    pub(super) fn unassigned_slots(&self, job: &Job, mut slots: Vec<u32>) -> Vec<u32> {
        for (assigned, _) in self.assigned_rentals(job) {
            slots.retain(|&slot| slot != assigned);
        }
        slots
    }

    pub(super) fn assign(&mut self, rental: RentalId, id: JobId, slots: &[u32]) {
        self.register_rental(rental);
        self.provisioner.assign(rental, id, slots);
        if let Some(entry) = self.jobs.get(&id) {
            self.provisioner.markets.record_order(&entry.renting.markets);
        }
        if let Some(JobEntry { job, renting, .. }) = self.edit(id) {
            renting.explanation = None;
            if !job.rentals.contains(&rental) {
                job.rentals.push(rental);
            }
        }
    }

    /// Returns placements for those of `slots` whose rentals are ready and have room now.
    pub(super) fn rented_placements(&self, job: &Job, slots: &[u32]) -> Vec<Placement> {
        let ready = self.assigned_rentals(job).filter(|(slot, rental)| {
            slots.contains(slot)
                && rental.stage == RentalStage::Ready
                && !rental.is_for_download()
                && !self.is_lease_too_short(rental, job)
        });
        let mut placements = Vec::new();
        for (name, group) in &ready.chunk_by(|(_, rental)| rental.machine()) {
            let Some(mut machine) = self.ledger.usable(&name).cloned() else { continue };
            for (slot, _) in group {
                let Some(role) = job.spec.role_of(slot) else { continue };
                let Some(devices) = machine.fit(&role.needs) else { continue };
                machine.claim(&role.needs, &devices);
                placements.push(Placement { slot, machine: name.clone(), devices });
            }
        }
        placements
    }

    /// Updates rentals from their jobs and jobs from their rentals, until neither changes.
    pub(super) fn sync_rentals(&mut self) {
        while !self.provisioner.is_idle() {
            if self.provisioner.events.is_empty() {
                self.update_assignments();
                self.provisioner.advance();
            }
            let changed = self.provisioner.take_changed();
            let events = std::mem::take(&mut self.provisioner.events);
            self.fail_jobs_on_halted_clouds();
            self.fail_jobs_over_budget();
            if changed.is_empty() && events.is_empty() {
                return;
            }
            self.pending_changes.rentals.extend(changed);
            for (id, event) in events {
                self.handle_rental_event(id, event);
            }
        }
    }

    fn register_rental(&mut self, id: RentalId) {
        if let Some(rental) = self.provisioner.get(id)
            && self.ledger.get(&rental.machine()).is_none()
        {
            // The provisioner decides when a rental is lost.
            let rules = MachineRules { lost_after: Duration::MAX, reserved: true };
            self.ledger.register_machine(&rental.machine(), rules);
        }
    }

    /// Ends the assignments that jobs no longer need, destroys the rentals that have drained, and
    /// starts the slots whose rentals are ready.
    fn update_assignments(&mut self) {
        let mut assigned_jobs = Vec::new();
        for id in self.rentals().map(|rental| rental.id).collect_vec() {
            let Some(rental) = self.provisioner.get(id) else { continue };
            let unneeded = rental
                .current_assignments()
                .filter(|assignment| !self.needs_assignment(assignment, rental))
                .copied();
            let unneeded = unneeded.collect_vec();
            assigned_jobs.extend(rental.current_assignments().map(|assignment| assignment.job));
            // This is worked out afresh each time, so that a host which crashed while the rental
            // drained still destroys it.
            let is_drained = rental.is_leaving()
                && self.members_on(&rental.machine()).next().is_none()
                && !self.must_poll_before_destroying(rental);
            let left_results = unneeded
                .iter()
                .filter_map(|assignment| self.job(assignment.job)?.attempts.last())
                .any(|attempt| attempt.left_results);
            if rental.has_stopped_since_login() {
                self.provisioner.set_unsaved_since(id, self.unsaved_since(&rental.machine()));
            }
            if !unneeded.is_empty() {
                let is_kept = self.provisioner.keep_for_results(id, left_results);
                if !is_kept {
                    self.provisioner.unassign(id, |assignment| unneeded.contains(assignment));
                }
            }
            if is_drained {
                self.provisioner.destroy_if_leaving(id);
            }
            self.fit_lease(id);
        }
        for id in assigned_jobs.into_iter().unique() {
            self.start_on_rentals(id);
        }
    }

    /// Returns when the oldest work that exists only on this machine began.
    fn unsaved_since(&self, machine: &str) -> Option<Timestamp> {
        let since = |member: &Member| {
            let saved = self.job(member.id.job)?.attempts.last()?.saved;
            member.launched.map(|launched| launched.max(saved.unwrap_or(launched)))
        };
        self.members_on(machine).filter_map(since).min()
    }

    /// Extends a rental's term to what its jobs need. A rental that cannot be extended is released
    /// if it is idle and of no use to the jobs that wait for it.
    fn fit_lease(&mut self, id: RentalId) {
        let rental = self.provisioner.get(id).filter(|rental| rental.stage == RentalStage::Ready);
        let Some(rental @ Rental { lease: Some(_), .. }) = rental else { return };
        let Some(rules) = self.provisioner.rules(&rental.cloud_offer.cloud) else { return };
        let current_assignments = || {
            rental
                .current_assignments()
                .filter_map(|assignment| Some((assignment, self.job(assignment.job)?)))
        };
        if rental.can_be_extended() {
            let terms = current_assignments()
                .map(|(assignment, job)| rental.term_for(job, assignment, &rules, self.now));
            if let Some(term) =
                terms.max().filter(|term| *term > rental.term.unwrap_or(rules.expiry))
            {
                self.provisioner.lengthen_term(id, term);
            }
            return;
        }
        let waiting = current_assignments()
            .filter(|(assignment, job)| job.vacant_slots().contains(&assignment.slot));
        let waiting = waiting.map(|(_, job)| job).collect_vec();
        if waiting.is_empty() || self.members_on(&rental.machine()).next().is_some() {
            return;
        }
        if rental.is_for_download() {
            self.provisioner.expire(id, false);
        } else if waiting.iter().all(|job| self.is_lease_too_short(rental, job)) {
            let reason = "is released, as too little of its lease is left for the next job";
            self.provisioner.release(id, Cause::Released, reason.into());
        }
    }

    /// Returns whether a rental cannot be kept as long as this job may need, though a new one can.
    fn is_lease_too_short(&self, rental: &Rental, job: &Job) -> bool {
        let Some(lease) = rental.lease else { return false };
        let Some(rules) = self.provisioner.rules(&rental.cloud_offer.cloud) else { return false };
        let is_first_attempt = rental
            .assignments
            .first()
            .is_some_and(|assignment| assignment.job == job.id)
            && job.attempts.iter().all(|it| it.closed.is_none_or(|at| at <= rental.times.ordered));
        let left = lease.wind_down.since(self.now);
        let was_for_a_short_job =
            rental.has_fitted_term(&rules) && left < job.spec.max_run.unwrap_or(Duration::MAX);
        let fits_only_a_new_lease = job.spec.run_time().is_some_and(|run| {
            left < run
                && run
                    < job.spec.term(&rental.cloud_offer.offer, &rules, 0).saturating_sub(WIND_DOWN)
        });
        (was_for_a_short_job || fits_only_a_new_lease)
            && !lease.cut_by_budget
            && !rental.can_be_extended()
            && !is_first_attempt
            && !job.is_in_progress()
    }

    fn needs_assignment(
        &self,
        SlotAssignment { job, slot, .. }: &SlotAssignment,
        rental: &Rental,
    ) -> bool {
        self.job(*job).is_some_and(|job| {
            let has_member = job.latest_members().any(|m| m.slot() == *slot && m.is_present());
            // A stored rental may have been chosen under another rule for GPU names.
            let could_start = || {
                let capacity = rental.cloud_offer.offer.capacity();
                let empty = MachineView { capacity, ..MachineView::default() };
                job.spec.role_of(*slot).is_some_and(|role| empty.fit(&role.needs).is_some())
            };
            // A job may lose its place in a sweep, and its machines then serve the one that has it.
            job.ending.is_none()
                && !self.sweeps.is_in_line(job)
                && (has_member
                    || ((!job.is_in_progress() || job.vacant_slots().contains(slot))
                        && could_start()))
        })
    }

    /// Fails the jobs that need a rented machine when renting has halted on all of their clouds.
    fn fail_jobs_on_halted_clouds(&mut self) {
        if !self.provisioner.any_halted() {
            return;
        }
        let refusal = |entry: &JobEntry| {
            let Job { spec, .. } = &entry.job;
            let missing = self.unassigned_slots(&entry.job, spec.required_slots().collect());
            let clouds = &spec.role_of(*missing.first()?)?.requirements.clouds;
            let halts = clouds.iter().map(|cloud| {
                Some(format!("renting on {cloud} has stopped: {}", self.provisioner.halted(cloud)?))
            });
            let is_stuck = entry.job.active_members().next().is_none()
                && (entry.offered || entry.job.is_in_progress())
                && !self.ledger.could_hold_slots(spec, &missing, crate::ledger::Devices::All);
            halts.collect::<Option<Vec<_>>>().filter(|h| is_stuck && !h.is_empty())
        };
        let refused = self.jobs.iter().filter_map(|(&id, entry)| Some((id, refusal(entry)?)));
        for (id, halts) in refused.collect_vec() {
            self.fail_without_retry(id, halts.join("; "));
        }
    }

    /// Fails a running job that has lost every member, when the budget cannot replace even one.
    fn fail_jobs_over_budget(&mut self) {
        if self.provisioner.budget.total.is_none() || self.rentals().next().is_some() {
            return;
        }
        let most = self.provisioner.remaining_budget().at_best.per_hour;
        let is_too_expensive = |&market: &MarketId| {
            let cloud_offers = self
                .provisioner
                .offer_list(market)
                .map(|(cloud_offers, _)| cloud_offers)
                .unwrap_or_default();
            let cloud_offers = self.with_affordable_images(cloud_offers);
            !cloud_offers.is_empty()
                && cloud_offers.iter().all(|cloud_offer| cloud_offer.offer.price > most)
        };
        let stuck = self.jobs.values().filter(|JobEntry { job, renting, .. }| {
            (job.spec.rents_all && job.is_in_progress() && job.active_members().next().is_none())
                && renting.markets.iter().all(is_too_expensive)
        });
        for id in stuck.map(|entry| entry.job.id).collect_vec() {
            let reason = "the budget cannot pay for another machine; raise `total` in [budget]";
            self.fail_without_retry(id, reason.into());
        }
    }

    /// Fails a job, whatever retries it has left.
    pub(super) fn fail_without_retry(&mut self, id: JobId, reason: String) {
        let ending = Ending::failure(self.now, reason);
        match self.edit(id).map(|entry| &mut entry.job) {
            Some(job) if job.state() == State::Running => {
                if let Some(attempt) = job.open_attempt_mut() {
                    attempt.is_last = true;
                    attempt.ending.take_if(|ending| ending.interrupted);
                }
                self.end_attempt(id, ending);
            }
            _ => self.end_job(id, ending),
        }
    }

    fn handle_rental_event(&mut self, id: RentalId, event: RentalEvent) {
        let Some(rental) = self.provisioner.get_live_or_ended(id).cloned() else { return };
        let name = rental.machine();
        let mut jobs =
            rental.current_assignments().map(|assignment| assignment.job).unique().collect_vec();

        if matches!(event, RentalEvent::Lost) {
            for JobEntry { renting, .. } in jobs.iter().filter_map(|job| self.jobs.get(job)) {
                match rental.times.ready {
                    Some(_) => self.provisioner.markets.expedite(&renting.markets),
                    None => self.provisioner.markets.record_failed_order(&renting.markets),
                }
            }
        }
        if !matches!(event, RentalEvent::Observed) {
            self.dirty_jobs.extend(jobs.iter().copied());
        }
        match event {
            RentalEvent::Note(level, text) => {
                if jobs.is_empty() {
                    jobs.extend(rental.assignments.last().map(|assignment| assignment.job));
                }
                for job in jobs {
                    self.note(job, level, format!("{name} {text}"));
                }
            }
            RentalEvent::Ready if rental.pauses.is_empty() => {
                for job in jobs {
                    self.jobs.entry(job).and_modify(|entry| entry.renting.failed_starts = 0);
                }
            }
            RentalEvent::FailedToStart { is_permanent } => {
                let why = rental.end.map(|end| end.reason).unwrap_or_default();
                for job in jobs {
                    if is_permanent {
                        self.fail_without_retry(job, format!("{name} {why}"));
                        continue;
                    }
                    let has_reached_limit = self.count_failed_start(job);
                    if has_reached_limit {
                        let reason = format!("too many machines failed in a row; {name} {why}");
                        self.fail_without_retry(job, reason);
                    }
                }
            }
            RentalEvent::Observed | RentalEvent::Ready => {
                let awaits_provider = |JobEntry { job, renting, .. }: &JobEntry| {
                    let has_unconfirmed_exits =
                        job.open_attempt().is_some_and(|it| !it.unconfirmed_exits.is_empty());
                    has_unconfirmed_exits || renting.revocation_check_started.is_some()
                };
                let asking =
                    rental.jobs().filter(|job| self.jobs.get(job).is_some_and(awaits_provider));
                for job in asking.collect_vec() {
                    self.advance(job);
                }
            }
            RentalEvent::RevokedWhileDraining => self.invalidate_exits(&rental),
            RentalEvent::Draining | RentalEvent::Lost => {
                self.ledger.retire(&name);
                self.evict(&rental, matches!(event, RentalEvent::Lost));
                self.provisioner.unassign(id, |_| true);
            }
            RentalEvent::Ended => {
                self.ledger.remove(&name);
                if let Some(assignment) =
                    rental.assignments.last().filter(|_| rental.cost(self.now) > 0.0)
                {
                    let cost = crate::dollars(rental.cost(self.now));
                    self.note(
                        assignment.job,
                        Level::Info,
                        format!("{name} is gone, and cost {cost}"),
                    );
                }
            }
        }
    }

    /// Counts a machine that failed to start for the job, and returns whether that is too many.
    pub(super) fn count_failed_start(&mut self, id: JobId) -> bool {
        let Some(JobEntry { job, renting, .. }) = self.jobs.get_mut(&id) else { return false };
        renting.failed_starts += 1;
        renting.failed_starts >= MAX_FAILED_STARTS * job.spec.slot_count()
    }
}
