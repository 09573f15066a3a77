//! Sends changes to the acquisition policy.

use std::collections::BTreeSet;

use super::wake_up::WakeUp;
use crate::{
    AcquisitionChange, Demand, Job, JobId, JobView, Link, MachineView, RemainingBudget, Rental,
    RentalId, RentalStage, RentalView, Timestamp,
    scheduler::{attempts::Driver, context::Context, rentals::Rentals},
};

/// What the acquisition policy has been told, and when it wants to be called. The changes to jobs,
/// machines and offers are tracked where those are kept.
#[derive(Default)]
pub struct AcquisitionFeed {
    known_jobs: BTreeSet<JobId>,
    changed_rentals: BTreeSet<RentalId>,
    has_budget_changed: bool,
    /// The jobs for which the policy ordered machines that the budget could not pay to set up. They
    /// are sent to the policy again when money may have been freed.
    deferred_jobs: BTreeSet<JobId>,
    /// How many markets there were when the rentals were last sent to the policy.
    market_count: usize,
    wake_up: WakeUp,
}

impl AcquisitionFeed {
    pub fn next_wake(&self) -> Option<Timestamp> {
        self.wake_up.due()
    }

    pub fn wake_at(&mut self, due: Timestamp, now: Timestamp) {
        self.wake_up.set(due, now);
    }

    pub fn mark_rentals_changed(&mut self, ids: BTreeSet<RentalId>) {
        self.changed_rentals.extend(ids);
    }

    pub fn mark_budget_changed(&mut self) {
        self.has_budget_changed = true;
    }

    pub fn defer(&mut self, id: JobId) {
        self.deferred_jobs.insert(id);
    }

    /// Makes the next changes describe the whole state.
    pub fn resync(&mut self, Context { jobs, cluster, .. }: &mut Context, rentals: &mut Rentals) {
        jobs.changes.unsent.acquisition = Some(jobs.iter().map(|job| job.id).collect());
        let machines = cluster.ledger.machines().map(|machine| machine.name.clone()).collect();
        cluster.ledger.changed.acquisition = Some(machines);
        let changed_rentals = rentals.provisioner.live().map(|rental| rental.id).collect();
        *self = Self { changed_rentals, ..Self::default() };
        rentals.provisioner.mark_all_markets_dirty();
    }

    pub fn take_changes(
        &mut self,
        driver: &mut Driver,
    ) -> Option<(RemainingBudget, Vec<AcquisitionChange>)> {
        let has_budget_changed = std::mem::take(&mut self.has_budget_changed);
        if has_budget_changed || !self.changed_rentals.is_empty() {
            driver.context.jobs.changes.unsent.extend(std::mem::take(&mut self.deferred_jobs));
        }
        let mut changes = take_machine_changes(driver.context);
        changes.extend(self.take_job_changes(driver));
        changes.extend(take_offer_changes(driver.rentals));
        changes.extend(self.take_rental_changes(driver));
        let wake_up = self.wake_up.take_if_due(driver.context.now());
        let is_call_due = has_budget_changed || wake_up.is_some() || !changes.is_empty();
        is_call_due.then(|| (driver.rentals.provisioner.remaining_budget(), changes))
    }

    fn take_job_changes(&mut self, driver: &mut Driver) -> Vec<AcquisitionChange> {
        let mut changes = Vec::new();
        for id in driver.context.jobs.changes.unsent.take_for_acquisition() {
            match driver.context.jobs.get(id).and_then(|job| demand(driver, job)) {
                Some(demand) => {
                    self.known_jobs.insert(id);
                    changes.push(AcquisitionChange::Job(demand));
                }
                None => changes.extend(self.known_jobs.take(&id).map(AcquisitionChange::JobGone)),
            }
        }
        changes
    }

    fn take_rental_changes(&mut self, driver: &Driver) -> Vec<AcquisitionChange> {
        let provisioner = &driver.rentals.provisioner;
        // Each rental's view lists the markets that it suits, so a new market changes them all.
        let market_count = provisioner.market_ids().count();
        if self.market_count != market_count {
            self.market_count = market_count;
            self.changed_rentals.extend(provisioner.live().map(|rental| rental.id));
        }
        let ids = std::mem::take(&mut self.changed_rentals).into_iter();
        let rentals = ids.filter_map(|id| provisioner.get_live_or_ended(id));
        rentals.map(|rental| rental_change(driver, rental)).collect()
    }
}

fn take_machine_changes(context: &mut Context) -> Vec<AcquisitionChange> {
    let ledger = &mut context.cluster.ledger;
    let names = ledger.changed.take_for_acquisition();
    let change = |name: String| match ledger.usable(&name).filter(|machine| !machine.reserved) {
        Some(machine) => AcquisitionChange::Machine(machine.clone()),
        None => AcquisitionChange::MachineGone(name),
    };
    names.into_iter().map(change).collect()
}

fn take_offer_changes(rentals: &mut Rentals) -> Vec<AcquisitionChange> {
    let markets = rentals.provisioner.take_dirty_markets();
    let change = |market| {
        let (cloud_offers, at) = rentals.provisioner.offer_list(market)?;
        let cloud_offers = rentals.with_affordable_images(cloud_offers).into();
        Some(AcquisitionChange::Offers { market, cloud_offers, at })
    };
    markets.into_iter().filter_map(change).collect()
}

/// Returns the job as the acquisition policy sees it, or `None` if it is hidden from the policy.
pub(super) fn demand(driver: &Driver, job: &Job) -> Option<Demand> {
    let view = driver.queue.view(driver.context, job).filter(|_| job.spec.may_rent())?;
    let candidates = driver.context.cluster.ledger.candidates(&job.spec);
    let owned = candidates.filter(|machine| machine.link == Link::Up);
    Some(Demand {
        job: JobView { vacant: driver.rentals.unassigned(job, view.vacant.clone()), ..view },
        markets: driver.rentals.markets(job.id).to_vec(),
        machines: owned.map(|machine| machine.name.clone()).collect(),
    })
}

fn rental_change(driver: &Driver, rental: &Rental) -> AcquisitionChange {
    if let Some(end) = rental.end.as_ref().filter(|_| rental.stage == RentalStage::Ended) {
        return AcquisitionChange::RentalGone(rental.id, end.cause);
    }
    let provisioner = &driver.rentals.provisioner;
    let markets = provisioner.market_ids().filter(|&id| provisioner.suits(rental, id)).collect();
    let mut rental = rental.clone();
    if let Some(lease) = &mut rental.lease {
        lease.wind_down = provisioner.latest_wind_down(rental.id).unwrap_or(lease.wind_down);
    }
    if rental.end.is_some() && rental.stage != RentalStage::Draining {
        rental.stage = RentalStage::Releasing;
    }
    let free_capacity = free_capacity(driver.context, &rental);
    AcquisitionChange::Rental(Box::new(RentalView { rental, markets, free_capacity }))
}

/// Returns the rental's capacity, with the needs of its assigned slots claimed.
pub(super) fn free_capacity(context: &Context, rental: &Rental) -> MachineView {
    let name = rental.machine();
    let capacity = rental.cloud_offer.offer.capacity();
    let mut machine = MachineView { name, capacity, reserved: true, ..MachineView::default() };
    let assignments = rental.current_assignments();
    for role in assignments.filter_map(|it| context.jobs.get(it.job)?.spec.role_of(it.slot)) {
        machine.try_claim(&role.needs);
    }
    machine
}
