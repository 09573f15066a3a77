//! Checks and applies the acquisition policy's decisions.

use std::time::Duration;

use itertools::Itertools;

use super::{
    acquisition_feed::{AcquisitionFeed, demand, free_capacity},
    orders::{EPSILON, Order, Orders},
};
use crate::{
    AcquisitionDecision, AcquisitionError, Allowance, Cause, Ending, EventKind, ExpectedTraffic,
    Job, JobId, Level, Offer, Reason, Rental, RentalId, State, Unsuitability, dollars,
    lease::Costs, ledger::Devices, provisioner::Provisioner, scheduler::attempts::Driver,
};

/// Applies one answer of the policy.
pub struct Acquirer<'a> {
    pub driver: Driver<'a>,
    pub feed: &'a mut AcquisitionFeed,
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

impl Acquirer<'_> {
    /// Applies the decisions in order, and stops at the first that is not valid.
    pub fn apply(&mut self, decisions: Vec<AcquisitionDecision>) -> Result<(), AcquisitionError> {
        let remaining_budget = self.provisioner().remaining_budget();
        let orders = decisions.iter().map(|decision| self.order_for(decision).ok()).enumerate();
        let orders = orders.filter_map(|(index, order)| Some((index, order?))).collect();
        let orders = Orders::fund(orders, remaining_budget.dollars, self.shortest_run());
        let mut allowance = remaining_budget.now;
        for (index, decision) in decisions.iter().enumerate() {
            let now = self.driver.context.now();
            match decision {
                AcquisitionDecision::Rent { job, slots, .. } => {
                    let draft = self.order_for(decision)?.rental;
                    charge(&mut allowance, &draft)?;
                    self.check_assignment(&draft, *job, slots)?;
                    if let Some(lease) = orders.lease(index, now) {
                        let id = self.driver.rentals.provisioner.order(Rental { lease, ..draft });
                        self.driver.rentals.assign(self.driver.context, id, *job, slots);
                    }
                }
                AcquisitionDecision::Assign { rental, job, slots } => {
                    self.assign(*rental, *job, slots)?;
                }
                AcquisitionDecision::Release(id) => {
                    let provisioner = &mut self.driver.rentals.provisioner;
                    provisioner.get_live_or_ended(*id).ok_or_else(|| unknown_rental(*id))?;
                    let reason = "was released because it was no longer needed";
                    provisioner.release(*id, Cause::Released, reason.into());
                }
                AcquisitionDecision::Search(market) => {
                    let is_known = self.driver.rentals.provisioner.search(*market);
                    if !is_known {
                        return Err(AcquisitionError::UnknownId(format!("market {market}")));
                    }
                }
                AcquisitionDecision::Explain(id, why) => {
                    self.job(*id)?;
                    self.driver.rentals.explain(*id, why.clone());
                }
                AcquisitionDecision::Warn(id, text) => {
                    self.job(*id)?;
                    let note = EventKind::Note(Level::Warning, text.clone());
                    self.driver.context.outbox.add_event(*id, note);
                }
                AcquisitionDecision::GiveUp(id, why) => {
                    if self.job(*id)?.state() == State::Queued {
                        let ending = Ending::failure(now, Reason::Text(why.clone()));
                        self.driver.queue.end_job(self.driver.context, *id, ending);
                    }
                }
                AcquisitionDecision::WakeAt(due) => self.feed.wake_at(*due, now),
            }
        }
        for group in &orders.unaffordable {
            self.defer_orders(group);
        }
        Ok(())
    }

    fn provisioner(&self) -> &Provisioner {
        &self.driver.rentals.provisioner
    }

    fn job(&self, id: JobId) -> Result<&Job, AcquisitionError> {
        let job = self.driver.context.jobs.get(id);
        job.ok_or_else(|| AcquisitionError::UnknownId(format!("job {id}")))
    }

    /// Returns the least running time that the budget must cover after a machine's setup.
    fn shortest_run(&self) -> Duration {
        self.provisioner().shortest_rental() / 2
    }

    /// Assigns slots to an existing rental, if the budget can pay to set it up for them.
    fn assign(&mut self, id: RentalId, job: JobId, slots: &[u32]) -> Result<(), AcquisitionError> {
        let rental = self.provisioner().get(id).filter(|rental| rental.end.is_none());
        let rental = rental.ok_or_else(|| unknown_rental(id))?;
        self.check_assignment(rental, job, slots)?;
        let spec = &self.job(job)?.spec;
        let offer = rental.cloud_offer.offer.clone();
        let has_files = rental.expected_traffic.snapshot == spec.snapshot;
        let traffic = ExpectedTraffic::new(spec, slots.len(), &offer, has_files);
        let least = traffic.setup + (traffic.results - rental.expected_traffic.results).max(0.0);
        if least > self.provisioner().setup_money(id, self.shortest_run()) + EPSILON {
            let is_required = spec.requires_any(slots);
            self.defer(Shortfall { job, is_required, offer, setup: traffic.setup, least });
        } else {
            self.driver.rentals.assign(self.driver.context, id, job, slots);
            self.driver.rentals.provisioner.expect_traffic(id, traffic);
        }
        Ok(())
    }

    fn defer_orders(&mut self, group: &[Order]) {
        let Some(first) = group.first() else { return };
        let costs: Costs = group.iter().map(|order| order.costs).sum();
        self.defer(Shortfall {
            job: first.job,
            is_required: first.is_required,
            offer: first.rental.cloud_offer.offer.clone(),
            setup: costs.setup,
            least: costs.least(self.shortest_run()),
        });
    }

    /// Makes a job wait for money to set up its machines, or fails it if not enough can be freed.
    fn defer(&mut self, shortfall: Shortfall) {
        let Shortfall { job: id, is_required, offer, setup, least } = shortfall;
        let Ok(job) = self.job(id) else { return };
        let unspent = self.provisioner().unspent();
        let need = format!(
            "{} to start, with {} for the traffic of the image, packages and data, at {} a GB on \
             {offer}",
            dollars(least),
            dollars(setup),
            dollars(offer.inbound_price)
        );
        let missing = self.driver.rentals.unassigned_required(job);
        let ledger = &self.driver.context.cluster.ledger;
        let can_never_start = is_required
            && least > unspent
            && job.active_members().next().is_none()
            && !ledger.could_hold_slots(&job.spec, &missing, Devices::All);
        if can_never_start {
            let reason = Reason::SetupOverBudget { need, left: unspent.max(0.0) };
            return self.driver.fail_without_retry(id, reason);
        }
        self.feed.defer(id);
        self.driver.rentals.explain(id, format!("waits for the budget to free {need}"));
    }

    /// Builds the order that a `Rent` decision asks for.
    fn order_for(&self, decision: &AcquisitionDecision) -> Result<Order, AcquisitionError> {
        let AcquisitionDecision::Rent { cloud, offer, job, slots, bid } = decision else {
            return Err(AcquisitionError::UnknownId("no offer".into()));
        };
        let job = self.job(*job)?;
        let market = slots.first().and_then(|&slot| self.driver.rentals.market_of(job, slot));
        let market = market.ok_or_else(|| self.wrong_slots(job, slots))?;
        let mut listed = self.provisioner().offer_list(market).into_iter().flat_map(|(all, _)| all);
        let cloud_offer = listed.find(|it| it.cloud == *cloud && it.offer.id == *offer);
        let cloud_offer = cloud_offer
            .ok_or_else(|| AcquisitionError::UnknownId(format!("offer {offer} of {cloud}")))?;
        let Offer { price, takes_bids, .. } = cloud_offer.offer;
        // A free offer gets no lease, so nothing would bound what a bid on it cost.
        let bid = bid.filter(|bid| takes_bids && price > 0.0 && bid.is_finite());
        let price = bid.map_or(price, |bid| bid.max(price));
        let rules = self.provisioner().rules(cloud).unwrap_or_default();
        Ok(Order::new(job, slots, cloud_offer, price, rules))
    }

    fn check_assignment(
        &self,
        rental: &Rental,
        id: JobId,
        slots: &[u32],
    ) -> Result<(), AcquisitionError> {
        let job = self.job(id)?;
        let vacant = self.vacant_slots(job);
        let are_vacant = slots.iter().all_unique() && slots.iter().all(|it| vacant.contains(it));
        if slots.is_empty() || !are_vacant {
            return Err(self.wrong_slots(job, slots));
        }
        let Some(problem) = self.unsuitability(rental, job, slots) else { return Ok(()) };
        let machine = rental.cloud_offer.offer.to_string();
        Err(AcquisitionError::Unsuitable { job: id, machine, problem })
    }

    fn unsuitability(&self, rental: &Rental, job: &Job, slots: &[u32]) -> Option<Unsuitability> {
        let rentals = &self.driver.rentals;
        let suits = |slot: &u32| {
            let market = rentals.market_of(job, *slot);
            market.is_some_and(|market| self.provisioner().suits(rental, market))
        };
        if !slots.iter().all(suits) {
            return Some(Unsuitability::Requirements);
        }
        let mut machine = free_capacity(self.driver.context, rental);
        for role in slots.iter().filter_map(|&slot| job.spec.role_of(slot)) {
            let had_room = machine.try_claim(&role.needs);
            if !had_room {
                return Some(Unsuitability::TooLittleRoom);
            }
        }
        let cloud = &rental.cloud_offer.cloud;
        let reaches_peers = self.provisioner().rules(cloud).is_some_and(|rules| rules.peers)
            && rentals.assigned(job).all(|(_, other)| other.cloud_offer.cloud == *cloud);
        (job.spec.needs_peers && !reaches_peers).then_some(Unsuitability::UnreachableByPeers)
    }

    /// Returns the slots that the policy may assign.
    fn vacant_slots(&self, job: &Job) -> Vec<u32> {
        demand(&self.driver, job).map(|demand| demand.job.vacant).unwrap_or_default()
    }

    fn wrong_slots(&self, job: &Job, given: &[u32]) -> AcquisitionError {
        let vacant = self.vacant_slots(job);
        AcquisitionError::WrongSlots { job: job.id, given: given.to_vec(), vacant }
    }
}

/// Takes one more machine out of what the budget allows.
fn charge(allowance: &mut Allowance, rental: &Rental) -> Result<(), AcquisitionError> {
    let price = rental.price;
    if allowance.machines == 0 || price > allowance.per_hour + EPSILON {
        let what = format!("{} at {} an hour", rental.cloud_offer.offer, dollars(price));
        return Err(AcquisitionError::OverBudget(what));
    }
    allowance.machines -= 1;
    allowance.per_hour -= price;
    Ok(())
}

fn unknown_rental(id: RentalId) -> AcquisitionError {
    AcquisitionError::UnknownId(format!("rental {}", id.0))
}
