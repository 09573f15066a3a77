//! Where jobs meet rentals. A slot that has a rental runs there and nowhere else, so the placement
//! policy is asked only about the others.

use std::time::Duration;

use itertools::Itertools;

use super::{Entry, Scheduler};
use crate::{
    Budget, Cause, CloudRules, Ending, Job, JobId, Level, MachineRules, MachineView, MarketId,
    Member, Placement, Rental, RentalId, RentalStage, SlotAssignment, State, Timestamp,
    lease::WIND_DOWN, provisioner::RentalEvent,
};

/// For each slot, how many machines in a row may come to nothing before its job fails. Broken
/// machines gather at the cheap end of a market, since nobody keeps them.
const FALSE_STARTS: u32 = 5;

/// What is known of a job that may rent, and need not be stored.
#[derive(Default)]
pub(super) struct Renting {
    /// One for each role.
    pub markets: Vec<MarketId>,
    pub explanation: Option<String>,
    pub false_starts: u32,
    /// Machines lost under its members since it last saved anything, and when that was.
    pub losses: (u32, Option<Timestamp>),
    /// When its providers were asked whether its attempt's end was their doing.
    pub inquest: Option<Timestamp>,
}

/// Where renting stands.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Accounts {
    pub budget: Budget,
    /// Dollars, for all that has ever been rented.
    pub spent: f64,
    /// Those that have not ended, each with what is wrong with it.
    pub rentals: Vec<(Rental, Option<String>)>,
    /// Whether a provider's list is being looked through for anything left behind.
    pub is_checking: bool,
    /// Why a provider's list could not be.
    pub unlisted: Vec<String>,
}

impl Scheduler {
    /// `prefix` begins the label of each rental, and of no machine that is not this scheduler's.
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
        self.unheard.funds |= std::mem::replace(&mut self.provisioner.budget, budget) != budget;
    }

    /// Takes back a stored rental, ended or not: after its cloud is open, and before any job.
    pub fn restore_rental(&mut self, rental: Rental) {
        let id = rental.id;
        self.provisioner.restore(rental);
        self.enrol_rental(id);
        if let Some(rental) = self.provisioner.get(id).filter(|rental| rental.end.is_some()) {
            self.ledger.retire(&rental.machine());
        }
    }

    /// Those that have not ended.
    pub fn rentals(&self) -> impl Iterator<Item = &Rental> {
        self.provisioner.live()
    }

    pub fn accounts(&self) -> Accounts {
        let with_trouble =
            |rental: &Rental| (rental.clone(), self.provisioner.trouble(rental.id).map(Into::into));
        Accounts {
            budget: self.provisioner.budget,
            spent: self.provisioner.spent(),
            is_checking: self.provisioner.is_checking(),
            unlisted: self.provisioner.unlisted().collect(),
            rentals: self.rentals().map(with_trouble).collect(),
        }
    }

    /// Gives back the rentals that `which` picks. Their members are stopped first.
    pub fn release_rentals(&mut self, reason: &str, which: impl Fn(&Rental) -> bool) {
        for id in self.rentals().filter(|rental| which(rental)).map(|r| r.id).collect_vec() {
            self.provisioner.release(id, Cause::Released, reason.to_owned());
        }
    }

    /// Why no offer at all meets the terms of one of the job's roles, if that is so.
    pub fn why_no_offer(&self, id: JobId) -> Option<String> {
        let markets = self.jobs.get(&id)?.renting.markets.iter();
        let mut unmet = markets.filter(|&&market| !self.provisioner.has_match(market));
        unmet.find_map(|&market| self.provisioner.why_no_offers(market))
    }

    /// Why a job that may rent has not got all its machines.
    pub(super) fn why_unhoused(&self, Entry { job, renting, .. }: &Entry) -> Option<String> {
        let homes = self.homes(job).map(|(_, rental)| rental).unique_by(|rental| rental.id);
        let mut pending = homes.filter(|rental| rental.stage != RentalStage::Ready).map(|rental| {
            let trouble = self.provisioner.trouble(rental.id).map(|why| format!(" ({why})"));
            format!("{} to start{}", rental.machine(), trouble.unwrap_or_default())
        });
        if self.unhoused(job, job.vacant_slots()).is_empty() {
            return Some(format!(
                "waits for {}",
                Some(pending.join(", ")).filter(|p| !p.is_empty())?
            ));
        }
        let bare =
            renting.markets.iter().find_map(|&market| self.provisioner.why_no_offers(market));
        if let Some(why) = bare {
            return Some(format!("waits for an offer; {why}"));
        }
        let pause = renting.markets.iter().find_map(|&id| self.provisioner.markets.why_paused(id));
        let explanation = renting.explanation.clone()?;
        Some([explanation].into_iter().chain(pause).join("; "))
    }

    /// Each slot of the job that has a rental, with it.
    pub(super) fn homes<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = (u32, &'a Rental)> {
        job.rentals.iter().filter_map(|&id| self.provisioner.get(id)).flat_map(|rental| {
            let own = rental
                .current_assignments()
                .filter(|assignment| assignment.job == job.id && rental.end.is_none());
            own.map(move |assignment| (assignment.slot, rental))
        })
    }

    pub(super) fn unhoused(&self, job: &Job, mut slots: Vec<u32>) -> Vec<u32> {
        self.homes(job).for_each(|(housed, _)| slots.retain(|&slot| slot != housed));
        slots
    }

    pub(super) fn house(&mut self, rental: RentalId, id: JobId, slots: &[u32]) {
        self.enrol_rental(rental);
        self.provisioner.house(rental, id, slots);
        if let Some(entry) = self.jobs.get(&id) {
            self.provisioner.markets.record_order(&entry.renting.markets);
        }
        if let Some(Entry { job, renting, .. }) = self.edit(id) {
            renting.explanation = None;
            if !job.rentals.contains(&rental) {
                job.rentals.push(rental);
            }
        }
    }

    /// Places for those of `slots` whose rentals are ready and have room now.
    pub(super) fn rented_placements(&self, job: &Job, slots: &[u32]) -> Vec<Placement> {
        let ready = self.homes(job).filter(|(slot, rental)| {
            slots.contains(slot)
                && rental.stage == RentalStage::Ready
                && !rental.is_for_download()
                && !self.is_lease_too_short(rental, job)
        });
        let mut placements = Vec::new();
        for (name, homes) in &ready.chunk_by(|(_, rental)| rental.machine()) {
            let Some(mut machine) = self.ledger.usable(&name).cloned() else { continue };
            placements.extend(homes.filter_map(|(slot, _)| {
                let needs = &job.spec.role_of(slot)?.needs;
                let devices = machine.fit(needs)?;
                machine.claim(needs, &devices);
                Some(Placement { slot, machine: name.clone(), devices })
            }));
        }
        placements
    }

    /// Brings rentals and their jobs into step, until neither moves the other.
    pub(super) fn tend_rentals(&mut self) {
        while !self.provisioner.is_idle() {
            if self.provisioner.notices.is_empty() {
                self.tend_tenancies();
                self.provisioner.tend();
            }
            let (changed, notices) =
                (self.provisioner.take_changed(), std::mem::take(&mut self.provisioner.notices));
            self.fail_the_hopeless();
            self.fail_the_penniless();
            if changed.is_empty() && notices.is_empty() {
                return;
            }
            self.unheard.rentals.extend(changed);
            notices.into_iter().for_each(|(id, notice)| self.take_notice(id, notice));
        }
    }

    fn enrol_rental(&mut self, id: RentalId) {
        if let Some(rental) = self.provisioner.get(id)
            && self.ledger.get(&rental.machine()).is_none()
        {
            // The provisioner decides when a rental is lost.
            let rules = MachineRules { lost_after: Duration::MAX, reserved: true };
            self.ledger.register_machine(&rental.machine(), rules);
        }
    }

    fn tend_tenancies(&mut self) {
        let mut current_assignments = Vec::new();
        for id in self.rentals().map(|rental| rental.id).collect_vec() {
            let Some(rental) = self.provisioner.get(id) else { continue };
            let leavers = rental
                .current_assignments()
                .filter(|assignment| !self.wants_home(assignment, rental))
                .copied();
            let leavers = leavers.collect_vec();
            current_assignments
                .extend(rental.current_assignments().map(|assignment| assignment.job));
            // Checked afresh each time, so that a host which died in between carries on.
            let is_vacated = rental.is_leaving()
                && self.members_on(&rental.machine()).next().is_none()
                && !self.must_vouch_for_an_exit(rental);
            let left_results =
                leavers.iter().filter_map(|assignment| self.job(assignment.job)?.attempts.last());
            let left_results = { left_results }.any(|attempt| attempt.left_results);
            if rental.is_restarting() {
                self.provisioner.set_unsaved_since(id, self.unsaved_since(&rental.machine()));
            }
            if !leavers.is_empty() && !self.provisioner.spare(id, left_results) {
                self.provisioner.unhouse(id, |assignment| leavers.contains(assignment));
            }
            if is_vacated {
                self.provisioner.vacated(id);
            }
            self.fit_lease(id);
        }
        current_assignments.into_iter().unique().for_each(|id| self.start_on_rentals(id));
    }

    /// When the oldest work began that exists only on this machine.
    fn unsaved_since(&self, machine: &str) -> Option<Timestamp> {
        let since = |member: &Member| {
            let saved = self.job(member.id.job)?.attempts.last()?.saved;
            member.launched.map(|launched| launched.max(saved.unwrap_or(launched)))
        };
        self.members_on(machine).filter_map(since).min()
    }

    /// Gives a rental the time that its jobs need. If it cannot have that and is idle, it goes.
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
            let reason = "is given back, as too little of its lease is left for the next job";
            self.provisioner.release(id, Cause::Released, reason.into());
        }
    }

    /// Whether a machine cannot be kept for as long as this job may need, though a new one could.
    fn is_lease_too_short(&self, rental: &Rental, job: &Job) -> bool {
        let (Some(lease), Some(rules)) =
            (rental.lease, self.provisioner.rules(&rental.cloud_offer.cloud))
        else {
            return false;
        };
        let is_first_attempt = rental
            .assignments
            .first()
            .is_some_and(|assignment| assignment.job == job.id)
            && job.attempts.iter().all(|it| it.closed.is_none_or(|at| at <= rental.times.ordered));
        let left = lease.wind_down.since(self.now);
        let was_for_a_short_job =
            rental.is_fitted(&rules) && left < job.spec.max_run.unwrap_or(Duration::MAX);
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

    fn wants_home(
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

    /// Fails the queued jobs that need a machine from clouds which have all said no.
    fn fail_the_hopeless(&mut self) {
        if !self.provisioner.any_halted() {
            return;
        }
        let refusal = |entry: &Entry| {
            let Job { spec, .. } = &entry.job;
            let missing = self.unhoused(&entry.job, spec.required_slots().collect());
            let clouds = &spec.role_of(*missing.first()?)?.requirements.clouds;
            let halts = clouds.iter().map(|cloud| {
                Some(format!("renting on {cloud} has stopped: {}", self.provisioner.halted(cloud)?))
            });
            let is_stranded = entry.job.active_members().next().is_none()
                && (entry.offered || entry.job.is_in_progress())
                && !self.ledger.could_hold_slots(spec, &missing, crate::ledger::Devices::All);
            halts.collect::<Option<Vec<_>>>().filter(|h| is_stranded && !h.is_empty())
        };
        let refused = self.jobs.iter().filter_map(|(&id, entry)| Some((id, refusal(entry)?)));
        for (id, halts) in refused.collect_vec() {
            self.fail_for_good(id, halts.join("; "));
        }
    }

    /// Fails a running job that has lost every member, when the budget cannot replace even one.
    fn fail_the_penniless(&mut self) {
        if self.provisioner.budget.total.is_none() || self.rentals().next().is_some() {
            return;
        }
        let most = self.provisioner.funds().at_best.per_hour;
        let is_too_dear = |&market: &MarketId| {
            let cloud_offers = self
                .provisioner
                .stock(market)
                .map(|(cloud_offers, _)| cloud_offers)
                .unwrap_or_default();
            let cloud_offers = self.with_affordable_images(cloud_offers);
            !cloud_offers.is_empty()
                && cloud_offers.iter().all(|cloud_offer| cloud_offer.offer.price > most)
        };
        let stranded = self.jobs.values().filter(|Entry { job, renting, .. }| {
            (job.spec.rents_all && job.is_in_progress() && job.active_members().next().is_none())
                && renting.markets.iter().all(is_too_dear)
        });
        for id in stranded.map(|entry| entry.job.id).collect_vec() {
            let reason = "the budget cannot pay for another machine; raise `total` in [budget]";
            self.fail_for_good(id, reason.into());
        }
    }

    /// Fails a job, whatever retries it has left.
    pub(super) fn fail_for_good(&mut self, id: JobId, reason: String) {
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

    fn take_notice(&mut self, id: RentalId, notice: RentalEvent) {
        let Some(rental) = self.provisioner.any(id).cloned() else { return };
        let name = rental.machine();
        let mut jobs =
            rental.current_assignments().map(|assignment| assignment.job).unique().collect_vec();

        if matches!(notice, RentalEvent::Lost) {
            for Entry { renting, .. } in jobs.iter().filter_map(|job| self.jobs.get(job)) {
                match rental.times.ready {
                    Some(_) => self.provisioner.markets.expedite(&renting.markets),
                    None => self.provisioner.markets.record_failed_order(&renting.markets),
                }
            }
        }
        self.untold
            .extend(jobs.iter().copied().filter(|_| !matches!(notice, RentalEvent::Observed)));
        match notice {
            RentalEvent::Say(level, text) => {
                jobs.extend(
                    rental
                        .assignments
                        .last()
                        .map(|assignment| assignment.job)
                        .filter(|_| jobs.is_empty()),
                );
                jobs.into_iter().for_each(|job| self.note(job, level, format!("{name} {text}")));
            }
            RentalEvent::Ready if rental.pauses.is_empty() => {
                for job in jobs {
                    self.jobs.entry(job).and_modify(|entry| entry.renting.false_starts = 0);
                }
            }
            RentalEvent::FalseStart(is_hopeless) => {
                let why = rental.end.map(|end| end.reason).unwrap_or_default();
                for job in jobs {
                    if is_hopeless {
                        self.fail_for_good(job, format!("{name} {why}"));
                    } else if self.is_one_false_start_too_many(job) {
                        let reason = format!("machine after machine failed; {name} {why}");
                        self.fail_for_good(job, reason);
                    }
                }
            }
            RentalEvent::Observed | RentalEvent::Ready => {
                let is_asking = |Entry { job, renting, .. }: &Entry| {
                    let has_doubts =
                        job.open_attempt().is_some_and(|it| !it.unconfirmed_exits.is_empty());
                    has_doubts || renting.inquest.is_some()
                };
                let asking = rental.jobs().filter(|job| self.jobs.get(job).is_some_and(is_asking));
                asking.collect_vec().into_iter().for_each(|job| self.advance(job));
            }
            RentalEvent::Forestalled => self.discredit(&rental),
            RentalEvent::Draining | RentalEvent::Lost => {
                self.ledger.retire(&name);
                self.evict(&rental, matches!(notice, RentalEvent::Lost));
                self.provisioner.unhouse(id, |_| true);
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

    pub(super) fn is_one_false_start_too_many(&mut self, id: JobId) -> bool {
        self.jobs.get_mut(&id).is_some_and(|Entry { job, renting, .. }| {
            renting.false_starts += 1;
            renting.false_starts >= FALSE_STARTS * job.spec.slot_count()
        })
    }
}
