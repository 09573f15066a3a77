//! Connects jobs to rentals. A slot that is assigned to a rental runs there and nowhere else, so
//! the placement policy is asked only about the other slots.

pub(super) mod inspections;
pub(super) mod leases;

use std::{collections::BTreeMap, time::Duration};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::context::Context;
use crate::{
    Budget, CloudOffer, Job, JobId, MachineRules, MarketId, MemberId, Placement, Rental, RentalId,
    RentalStage, Timestamp, WaitReason, ledger::Ledger, provisioner::Provisioner,
};

/// For each slot, how many machines in a row may fail to start before the job fails. Broken
/// machines gather at the cheap end of a market, since nobody keeps them.
const MAX_FAILED_STARTS: u32 = 5;

#[derive(Default)]
pub(super) struct Rentals {
    pub provisioner: Provisioner,
    renters: BTreeMap<JobId, Renter>,
}

/// The state of a job that may rent. None of it needs to be stored.
#[derive(Default)]
struct Renter {
    /// The market of each role.
    markets: Vec<MarketId>,
    /// Why the job has not been given the rentals that it needs.
    explanation: Option<String>,
    failed_starts: u32,
    /// How many machines the job has lost since the save at `last_save`.
    losses: u32,
    last_save: Option<Timestamp>,
}

/// A summary of the budget, the spending and the live rentals.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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

impl Rentals {
    pub fn add_job(&mut self, job: &Job) {
        if job.spec.may_rent() {
            let register = |role| self.provisioner.register_role(role, job.spec.traffic());
            let markets = job.spec.roles.iter().map(register).collect();
            self.renters.insert(job.id, Renter { markets, ..Renter::default() });
        }
    }

    pub fn forget(&mut self, id: JobId) {
        self.renters.remove(&id);
    }

    /// Returns the market of each of the job's roles, or none if the job may not rent.
    pub fn markets(&self, id: JobId) -> &[MarketId] {
        self.renters.get(&id).map_or(&[], |renter| &renter.markets)
    }

    pub fn market_of(&self, job: &Job, slot: u32) -> Option<MarketId> {
        let roles = job.spec.roles.iter().zip(self.markets(job.id));
        let mut by_slot =
            roles.flat_map(|(role, &market)| std::iter::repeat_n(market, role.slots as usize));
        by_slot.nth(slot as usize)
    }

    /// Searches for offers without delay, because a user is waiting to see these jobs start. Only
    /// the first job that may rent is favoured, so that a sweep over many markets stays within the
    /// limits on searches.
    pub fn expedite_searches(&mut self, ids: &[JobId]) {
        if let Some(renter) = ids.iter().find_map(|id| self.renters.get(id)) {
            self.provisioner.expedite_searches(&renter.markets);
        }
    }

    /// Lets a job search again for a replacement, now that one of its rentals is lost.
    pub fn search_after_loss(&mut self, id: JobId, rental: &Rental) {
        let Some(Renter { markets, .. }) = self.renters.get(&id) else { return };
        match rental.times.ready {
            Some(_) => self.provisioner.expedite_searches(markets),
            None => self.provisioner.record_failed_order(markets),
        }
    }

    pub fn restore(&mut self, ledger: &mut Ledger, rental: Rental) {
        let id = rental.id;
        self.provisioner.restore(rental);
        self.register_machine(ledger, id);
        if let Some(rental) = self.provisioner.get(id).filter(|rental| rental.end.is_some()) {
            ledger.retire(&rental.machine());
        }
    }

    /// Adds a live rental's machine to the ledger, unless it is there.
    fn register_machine(&self, ledger: &mut Ledger, id: RentalId) {
        let machine = self.provisioner.get(id).map(Rental::machine);
        if let Some(machine) = machine.filter(|machine| ledger.get(machine).is_none()) {
            // The provisioner decides when a rental is lost.
            let rules = MachineRules { lost_after: Duration::MAX, reserved: true };
            ledger.register_machine(&machine, rules);
        }
    }

    pub fn assign(&mut self, context: &mut Context, rental: RentalId, id: JobId, slots: &[u32]) {
        self.register_machine(&mut context.cluster.ledger, rental);
        self.provisioner.assign(rental, id, slots);
        if let Some(renter) = self.renters.get_mut(&id) {
            self.provisioner.record_order(&renter.markets);
            renter.explanation = None;
        }
        if let Some(job) = context.jobs.edit(id).filter(|job| !job.rentals.contains(&rental)) {
            job.rentals.push(rental);
        }
    }

    /// Returns each slot of the job that is assigned to a rental, with that rental.
    pub fn assigned<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = (u32, &'a Rental)> {
        let live = job.rentals.iter().filter_map(|&id| self.provisioner.get(id));
        live.filter(|rental| rental.end.is_none()).flat_map(|rental| {
            let own = rental.current_assignments().filter(|assignment| assignment.job == job.id);
            own.map(move |assignment| (assignment.slot, rental))
        })
    }

    /// Returns those of `slots` that are not assigned to a rental.
    pub fn unassigned(&self, job: &Job, mut slots: Vec<u32>) -> Vec<u32> {
        for (assigned, _) in self.assigned(job) {
            slots.retain(|&slot| slot != assigned);
        }
        slots
    }

    /// Returns the slots that the job cannot start without, and that have no rental.
    pub fn unassigned_required(&self, job: &Job) -> Vec<u32> {
        self.unassigned(job, job.spec.required_slots().collect())
    }

    /// Returns placements for those of `slots` whose rentals are ready and have room now.
    pub fn ready_placements(&self, context: &Context, job: &Job, slots: &[u32]) -> Vec<Placement> {
        let ready = self.assigned(job).filter(|(slot, rental)| {
            slots.contains(slot)
                && rental.stage == RentalStage::Ready
                && !rental.is_for_download()
                && !leases::is_too_short(&self.provisioner, rental, job, context.now())
        });
        let mut placements = Vec::new();
        for (name, group) in &ready.chunk_by(|(_, rental)| rental.machine()) {
            let Some(mut machine) = context.cluster.ledger.usable(&name).cloned() else { continue };
            for (slot, _) in group {
                let Some(role) = job.spec.role_of(slot) else { continue };
                let Some(devices) = machine.fit(&role.needs) else { continue };
                machine.claim(&role.needs, &devices);
                placements.push(Placement { slot, machine: name.clone(), devices });
            }
        }
        placements
    }

    /// Leaves out the offers whose image alone would exceed the budget, because a policy may ignore
    /// traffic. If every offer would, all are kept, so that the job is told why it cannot rent.
    pub fn with_affordable_images(&self, cloud_offers: Vec<CloudOffer>) -> Vec<CloudOffer> {
        let unspent = self.provisioner.unspent();
        let is_affordable = |cloud_offer: &CloudOffer| cloud_offer.offer.image_cost() < unspent;
        if !cloud_offers.iter().any(is_affordable) {
            return cloud_offers;
        }
        cloud_offers.into_iter().filter(is_affordable).collect()
    }

    /// Returns whether a draining spot rental must be polled before it is destroyed. Afterwards a
    /// revocation, which would invalidate the clean exits on it, could not be detected.
    pub fn must_poll_before_destroying(&self, context: &Context, rental: &Rental) -> bool {
        rental.cloud_offer.offer.spot
            && self.provisioner.has_stale_status(rental.id, context.now())
            && !clean_exits_on(context, rental).is_empty()
    }

    pub fn count_failed_start(&mut self, id: JobId) {
        self.renters.entry(id).and_modify(|renter| renter.failed_starts += 1);
    }

    pub fn reset_failed_starts(&mut self, id: JobId) {
        self.renters.entry(id).and_modify(|renter| renter.failed_starts = 0);
    }

    pub fn has_too_many_failed_starts(&self, job: &Job) -> bool {
        let limit = MAX_FAILED_STARTS * job.spec.slot_count();
        self.renters.get(&job.id).is_some_and(|renter| renter.failed_starts >= limit)
    }

    /// Counts a lost machine, and returns how many the job has lost since its last save.
    pub fn count_loss(&mut self, job: &Job) -> u32 {
        let Some(renter) = self.renters.get_mut(&job.id) else { return 0 };
        let last_save = job.attempts.iter().filter_map(|attempt| attempt.saved).max();
        renter.losses = if renter.last_save == last_save { renter.losses + 1 } else { 1 };
        renter.last_save = last_save;
        renter.losses
    }

    pub fn explain(&mut self, id: JobId, explanation: String) {
        self.renters.entry(id).and_modify(|renter| renter.explanation = Some(explanation));
    }

    /// Returns why a job that may rent does not have all its machines yet.
    pub fn wait_reason(&self, job: &Job) -> Option<WaitReason> {
        if self.unassigned(job, job.vacant_slots()).is_empty() {
            let rentals = self.assigned(job).map(|(_, rental)| rental).unique_by(|it| it.id);
            let starting = rentals.filter(|rental| rental.stage != RentalStage::Ready);
            let starting = starting.map(|it| (it.machine(), self.current_error(it))).collect_vec();
            return (!starting.is_empty()).then_some(WaitReason::Rentals(starting));
        }
        let Renter { markets, explanation, .. } = self.renters.get(&job.id)?;
        if let Some(why) = markets.iter().find_map(|&id| self.provisioner.why_no_offers(id)) {
            return Some(WaitReason::Offers { why });
        }
        let pause = markets.iter().find_map(|&id| self.provisioner.why_searches_paused(id));
        Some(WaitReason::Policy([explanation.clone()?].into_iter().chain(pause).join("; ")))
    }

    /// Returns an explanation if no offer at all meets the requirements of one of the job's roles.
    pub fn why_no_offer(&self, id: JobId) -> Option<String> {
        let mut unmet = self.markets(id).iter().filter(|&&id| !self.provisioner.has_match(id));
        unmet.find_map(|&market| self.provisioner.why_no_offers(market))
    }

    fn current_error(&self, rental: &Rental) -> Option<String> {
        self.provisioner.current_error(rental.id).map(Into::into)
    }

    pub fn accounts(&self) -> Accounts {
        let with_error = |rental: &Rental| (rental.clone(), self.current_error(rental));
        Accounts {
            budget: self.provisioner.budget(),
            spent: self.provisioner.spent(),
            is_checking: self.provisioner.is_checking(),
            unlisted: self.provisioner.unlisted().collect(),
            rentals: self.provisioner.live().map(with_error).collect(),
        }
    }
}

/// Returns the rental's members that exited cleanly, and on which a job's success may depend.
pub(super) fn clean_exits_on(context: &Context, rental: &Rental) -> Vec<MemberId> {
    let machine = rental.machine();
    let jobs = rental.jobs().filter_map(|id| context.jobs.get(id));
    let mut members = Vec::new();
    for job in jobs.filter(|job| job.open_attempt().is_some() && !job.has_all_rounds()) {
        for member in job.latest_members().filter(|member| member.placement.machine == machine) {
            let counts = member.launched.is_some() && !member.lost && job.needs_outputs_of(member);
            if counts && member.exited_cleanly() {
                members.push(member.id);
            }
        }
    }
    members
}
