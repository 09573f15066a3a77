//! Sends changes to the acquisition policy, and checks and applies its decisions.

use std::{collections::BTreeSet, time::Duration};

use itertools::Itertools;

use super::{
    JobEntry, Scheduler,
    orders::{EPSILON, Order, Orders},
};
use crate::{
    AcquisitionChange, AcquisitionDecision, AcquisitionError, Cause, CloudOffer, Demand, Ending,
    ExpectedTraffic, Job, JobId, JobView, Level, Link, MachineView, MarketId, Offer,
    RemainingBudget, Rental, RentalId, RentalStage, RentalView, State, Timestamp, dollars,
    lease::Costs, ledger::Devices,
};

/// The changes that have not been sent to the acquisition policy, apart from jobs and machines.
#[derive(Default)]
pub(super) struct PendingChanges {
    pub rentals: BTreeSet<RentalId>,
    pub budget_changed: bool,
    /// The jobs for which the policy ordered machines that the budget could not pay to set up. They
    /// are sent to the policy again when money may have been freed.
    deferred: BTreeSet<JobId>,
    /// The jobs that the policy knows of.
    known: BTreeSet<JobId>,
    /// How many markets there were when the rentals were last sent to the policy.
    markets: usize,
    pub wake: Option<Timestamp>,
}

/// Machines that the budget cannot pay to set up for a job just now.
struct Shortfall {
    job: JobId,
    /// Whether the job cannot start without these machines.
    is_required: bool,
    offer: Offer,
    /// The cost in dollars of the traffic for their setup.
    setup: f64,
    /// The least that the machines would cost in all, in dollars.
    least: f64,
}

impl Scheduler {
    /// Takes the changes that the acquisition policy has not seen. Returns `None` if the policy
    /// need not be called.
    pub fn take_acquisition_changes(
        &mut self,
    ) -> Option<(RemainingBudget, Vec<AcquisitionChange>)> {
        self.sync_rentals();
        if self.pending_changes.budget_changed || !self.pending_changes.rentals.is_empty() {
            self.dirty_jobs.extend(std::mem::take(&mut self.pending_changes.deferred));
        }
        let mut changes = Vec::new();
        for name in self.ledger.changed.take_for_acquisition() {
            let machine = self.ledger.usable(&name).filter(|machine| !machine.reserved).cloned();
            changes.push(
                machine.map_or(AcquisitionChange::MachineGone(name), AcquisitionChange::Machine),
            );
        }
        for id in self.dirty_jobs.take_for_acquisition() {
            if let Some(demand) = self.jobs.get(&id).and_then(|entry| self.demand(entry)) {
                self.pending_changes.known.insert(id);
                changes.push(AcquisitionChange::Job(demand));
            } else if self.pending_changes.known.remove(&id) {
                changes.push(AcquisitionChange::JobGone(id));
            }
        }
        for market in std::mem::take(&mut self.provisioner.markets.dirty) {
            let offer_list = self.provisioner.offer_list(market);
            changes.extend(offer_list.map(|(cloud_offers, at)| AcquisitionChange::Offers {
                market,
                cloud_offers: self.with_affordable_images(cloud_offers).into(),
                at,
            }));
        }
        let markets = self.provisioner.markets.ids().count();
        if self.pending_changes.markets != markets {
            self.pending_changes.markets = markets;
            self.pending_changes.rentals.extend(self.provisioner.live().map(|rental| rental.id));
        }
        for id in std::mem::take(&mut self.pending_changes.rentals) {
            changes.extend(
                self.provisioner.get_live_or_ended(id).map(|rental| self.rental_change(rental)),
            );
        }
        let woken = self.pending_changes.wake.take_if(|due| *due <= self.now).is_some();
        let budget_changed = std::mem::take(&mut self.pending_changes.budget_changed);
        (budget_changed || woken || !changes.is_empty())
            .then(|| (self.provisioner.remaining_budget(), changes))
    }

    /// Makes the next changes describe the whole state, for a policy that has just started.
    pub fn resync_acquisition(&mut self) {
        self.dirty_jobs.acquisition = Some(self.jobs.keys().copied().collect());
        self.ledger.changed.acquisition = Some(self.machines().map(|m| m.name.clone()).collect());
        let rentals = self.rentals().map(|rental| rental.id).collect();
        self.pending_changes = PendingChanges { rentals, ..PendingChanges::default() };
        let markets = &mut self.provisioner.markets;
        markets.dirty = markets.ids().collect();
    }

    /// Returns whether an acquisition policy has anything to decide about.
    pub fn needs_acquisition_policy(&self) -> bool {
        !self.provisioner.is_idle()
            && (self.provisioner.live().next().is_some()
                || self.jobs().any(|job| job.ending.is_none() && job.spec.may_rent()))
    }

    /// Applies the policy's decisions in order, and stops at the first that is not valid.
    pub fn acquire(&mut self, decisions: Vec<AcquisitionDecision>) -> Result<(), AcquisitionError> {
        let remaining_budget = self.provisioner.remaining_budget();
        let orders = decisions.iter().enumerate();
        let orders =
            orders.filter_map(|(index, decision)| Some((index, self.order_for(decision).ok()?)));
        let orders = Orders::fund(orders.collect(), remaining_budget.dollars, self.shortest_run());
        let mut allowance = remaining_budget.now;
        for (index, decision) in decisions.into_iter().enumerate() {
            match &decision {
                AcquisitionDecision::Rent { job, slots, .. } => {
                    let draft = self.order_for(&decision)?.rental;
                    let price = draft.price;
                    if allowance.machines == 0 || price > allowance.per_hour + EPSILON {
                        let what =
                            format!("{} at {} an hour", draft.cloud_offer.offer, dollars(price));
                        return Err(AcquisitionError::OverBudget(what));
                    }
                    allowance.machines -= 1;
                    allowance.per_hour -= price;
                    self.check_assignment(&draft, *job, slots)?;
                    if let Some(lease) = orders.lease(index, self.now) {
                        let id = self.provisioner.order(Rental { lease, ..draft });
                        self.assign(id, *job, slots);
                    }
                }
                AcquisitionDecision::Assign { rental, job, slots } => {
                    let known = self.provisioner.get(*rental).filter(|rental| rental.end.is_none());
                    self.check_assignment(
                        known.ok_or_else(|| unknown_rental(*rental))?,
                        *job,
                        slots,
                    )?;
                    self.assign_if_affordable(*rental, *job, slots);
                }
                AcquisitionDecision::Release(id) => {
                    self.provisioner.get_live_or_ended(*id).ok_or_else(|| unknown_rental(*id))?;
                    self.provisioner.release(*id, Cause::Released, "is released".into());
                }
                AcquisitionDecision::Search(market) => {
                    let is_known = self.provisioner.search(*market);
                    if !is_known {
                        return Err(AcquisitionError::UnknownId(format!("market {market}")));
                    }
                }
                AcquisitionDecision::Explain(id, why) => {
                    self.jobs.get_mut(id).ok_or_else(|| unknown_job(*id))?.renting.explanation =
                        Some(why.clone());
                }
                AcquisitionDecision::Warn(id, text) => {
                    self.job(*id).ok_or_else(|| unknown_job(*id))?;
                    self.note(*id, Level::Warning, text.clone());
                }
                AcquisitionDecision::GiveUp(id, why) => {
                    if self.job(*id).ok_or_else(|| unknown_job(*id))?.state() == State::Queued {
                        self.end_job(*id, Ending::failure(self.now, why.clone()));
                    }
                }
                // The wake-up is always in the future, or a policy could keep the scheduler busy.
                AcquisitionDecision::WakeAt(due) => {
                    self.pending_changes.wake =
                        Some((*due).max(self.now + Duration::from_millis(1)));
                }
            }
        }
        for group in &orders.unaffordable {
            let costs: Costs = group.iter().map(|order| order.costs).sum();
            let Some(first) = group.first() else { continue };
            self.defer(Shortfall {
                job: first.job,
                is_required: first.is_required,
                offer: first.rental.cloud_offer.offer.clone(),
                setup: costs.setup,
                least: costs.least(self.shortest_run()),
            });
        }
        Ok(())
    }

    /// Returns the least running time that the budget must cover after a machine's setup.
    fn shortest_run(&self) -> Duration {
        self.provisioner.shortest_rental() / 2
    }

    /// Makes a job wait for money to set up its machines, or fails it if not enough can be freed.
    fn defer(&mut self, shortfall: Shortfall) {
        let Shortfall { job: id, is_required, offer, setup, least } = shortfall;
        let Some(job) = self.job(id) else { return };
        let unspent = self.provisioner.unspent();
        let need = format!(
            "{} to start, with {} for the traffic of the image, packages and data, at {} a GB on \
             {offer}",
            dollars(least),
            dollars(setup),
            dollars(offer.inbound_price)
        );
        let missing = self.unassigned_slots(job, job.spec.required_slots().collect());
        let can_never_start = is_required
            && least > unspent
            && job.active_members().next().is_none()
            && !self.ledger.could_hold_slots(&job.spec, &missing, Devices::All);
        if can_never_start {
            let left = dollars(unspent.max(0.0));
            let reason = format!("needs {need}, and the budget has {left} left; raise `total`");
            return self.fail_without_retry(id, reason);
        }
        self.pending_changes.deferred.insert(id);
        if let Some(entry) = self.jobs.get_mut(&id) {
            entry.renting.explanation = Some(format!("waits for the budget to free {need}"));
        }
    }

    /// Leaves out the offers whose image alone would exceed the budget, because a policy may ignore
    /// traffic. If every offer would, all are kept, so that the job is told why it cannot rent.
    pub(super) fn with_affordable_images(&self, cloud_offers: Vec<CloudOffer>) -> Vec<CloudOffer> {
        let unspent = self.provisioner.unspent();
        let is_affordable = |cloud_offer: &CloudOffer| cloud_offer.offer.image_cost() < unspent;
        if !cloud_offers.iter().any(is_affordable) {
            return cloud_offers;
        }
        cloud_offers.into_iter().filter(is_affordable).collect()
    }

    /// Assigns slots to an existing rental, if the budget can pay to set it up for them.
    fn assign_if_affordable(&mut self, id: RentalId, job: JobId, slots: &[u32]) {
        let Some(rental) = self.provisioner.get(id) else { return };
        let Some(Job { spec, .. }) = self.job(job) else { return };
        let offer = rental.cloud_offer.offer.clone();
        let has_files = rental.expected_traffic.snapshot == spec.snapshot;
        let traffic = ExpectedTraffic::new(spec, slots.len(), &offer, has_files);
        let least = traffic.setup + (traffic.results - rental.expected_traffic.results).max(0.0);
        if least > self.provisioner.setup_money(id, self.shortest_run()) + EPSILON {
            let is_required = spec.requires_any(slots);
            return self.defer(Shortfall { job, is_required, offer, setup: traffic.setup, least });
        }
        self.assign(id, job, slots);
        self.provisioner.expect_traffic(id, traffic);
    }

    /// Builds the order that a `Rent` decision asks for.
    fn order_for(&self, decision: &AcquisitionDecision) -> Result<Order, AcquisitionError> {
        let AcquisitionDecision::Rent { cloud, offer, job, slots, bid } = decision else {
            return Err(AcquisitionError::UnknownId("no offer".into()));
        };
        let entry = self.jobs.get(job).ok_or_else(|| unknown_job(*job))?;
        let market = slots.first().and_then(|&slot| entry.market_of(slot));
        let market = market.ok_or_else(|| self.wrong_slots(entry, slots))?;
        let mut cloud_offers = self
            .provisioner
            .offer_list(market)
            .into_iter()
            .flat_map(|(cloud_offers, _)| cloud_offers);
        let cloud_offer = cloud_offers
            .find(|cloud_offer| cloud_offer.cloud == *cloud && cloud_offer.offer.id == *offer);
        let cloud_offer = cloud_offer
            .ok_or_else(|| AcquisitionError::UnknownId(format!("offer {offer} of {cloud}")))?;
        // A free offer gets no lease, so nothing would bound what a bid on it cost.
        let bid = bid.filter(|bid| {
            cloud_offer.offer.takes_bids && cloud_offer.offer.price > 0.0 && bid.is_finite()
        });
        let price = bid.map_or(cloud_offer.offer.price, |bid| bid.max(cloud_offer.offer.price));
        let rules = self.provisioner.rules(cloud).unwrap_or_default();
        Ok(Order::new(&entry.job, slots, cloud_offer, price, rules))
    }

    fn check_assignment(
        &self,
        rental: &Rental,
        id: JobId,
        slots: &[u32],
    ) -> Result<(), AcquisitionError> {
        let entry = self.jobs.get(&id).ok_or_else(|| unknown_job(id))?;
        let vacant = self.demand(entry).map(|demand| demand.job.vacant).unwrap_or_default();
        let are_vacant =
            slots.iter().all_unique() && slots.iter().all(|slot| vacant.contains(slot));
        if slots.is_empty() || !are_vacant {
            return Err(self.wrong_slots(entry, slots));
        }
        let spec = &entry.job.spec;
        let suits = |slot: &u32| {
            entry.market_of(*slot).is_some_and(|market| self.provisioner.suits(rental, market))
        };
        let has_peers =
            self.provisioner.rules(&rental.cloud_offer.cloud).is_some_and(|rules| rules.peers);
        let mut clouds_in_use =
            self.assigned_rentals(&entry.job).map(|(_, other)| &other.cloud_offer.cloud);
        let has_room = || {
            let mut remaining_capacity = self.remaining_capacity(rental);
            let mut roles = slots.iter().filter_map(|&slot| spec.role_of(slot));
            roles.all(|role| remaining_capacity.try_claim(&role.needs))
        };
        let problem = if !slots.iter().all(suits) {
            "does not meet the job's requirements"
        } else if !has_room() {
            "has too little room"
        } else if spec.needs_peers
            && !(has_peers && clouds_in_use.all(|cloud| *cloud == rental.cloud_offer.cloud))
        {
            "its other members could not reach"
        } else {
            return Ok(());
        };
        Err(AcquisitionError::Unsuitable {
            job: id,
            machine: rental.cloud_offer.offer.to_string(),
            problem,
        })
    }

    fn wrong_slots(&self, entry: &JobEntry, given: &[u32]) -> AcquisitionError {
        let vacant = self.demand(entry).map(|demand| demand.job.vacant).unwrap_or_default();
        AcquisitionError::WrongSlots { job: entry.job.id, given: given.to_vec(), vacant }
    }

    fn demand(&self, entry: &JobEntry) -> Option<Demand> {
        let view = entry.view().filter(|_| entry.job.spec.may_rent())?;
        let owned = self.ledger.candidates(&entry.job.spec).filter(|m| m.link == Link::Up);
        Some(Demand {
            job: JobView { vacant: self.unassigned_slots(&entry.job, view.vacant.clone()), ..view },
            markets: entry.renting.markets.clone(),
            machines: owned.map(|machine| machine.name.clone()).collect(),
        })
    }

    fn rental_change(&self, rental: &Rental) -> AcquisitionChange {
        if let Some(end) = rental.end.as_ref().filter(|_| rental.stage == RentalStage::Ended) {
            return AcquisitionChange::RentalGone(rental.id, end.cause);
        }
        let markets = self.provisioner.markets.ids();
        let markets = markets.filter(|&market| self.provisioner.suits(rental, market)).collect();
        let mut rental = rental.clone();
        if let Some(lease) = &mut rental.lease {
            lease.wind_down =
                self.provisioner.latest_wind_down(rental.id).unwrap_or(lease.wind_down);
        }
        if rental.end.is_some() && rental.stage != RentalStage::Draining {
            rental.stage = RentalStage::Releasing;
        }
        AcquisitionChange::Rental(Box::new(RentalView {
            free_capacity: self.remaining_capacity(&rental),
            rental,
            markets,
        }))
    }

    /// Returns the rental's capacity, with the needs of its assigned slots claimed.
    fn remaining_capacity(&self, rental: &Rental) -> MachineView {
        let name = rental.machine();
        let capacity = rental.cloud_offer.offer.capacity();
        let mut remaining_capacity =
            MachineView { name, capacity, reserved: true, ..MachineView::default() };
        for role in rental
            .current_assignments()
            .filter_map(|assignment| self.job(assignment.job)?.spec.role_of(assignment.slot))
        {
            remaining_capacity.try_claim(&role.needs);
        }
        remaining_capacity
    }
}

impl JobEntry {
    fn market_of(&self, slot: u32) -> Option<MarketId> {
        let roles = self.job.spec.roles.iter().zip(&self.renting.markets);
        roles
            .flat_map(|(role, &market)| std::iter::repeat_n(market, role.slots as usize))
            .nth(slot as usize)
    }
}

fn unknown_job(id: JobId) -> AcquisitionError {
    AcquisitionError::UnknownId(format!("job {id}"))
}

fn unknown_rental(id: RentalId) -> AcquisitionError {
    AcquisitionError::UnknownId(format!("rental {}", id.0))
}
