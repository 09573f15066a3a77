//! The conversation with the acquisition policy: it proposes, and this module checks.

use std::{collections::BTreeSet, time::Duration};

use itertools::Itertools;

use super::{
    Entry, Scheduler,
    orders::{EPSILON, Order, Orders},
};
use crate::{
    AcquisitionChange, AcquisitionDecision, AcquisitionError, Cause, CloudOffer, Demand, Ending,
    ExpectedTraffic, Job, JobId, JobView, Level, Link, MachineView, MarketId, Offer,
    RemainingBudget, Rental, RentalId, RentalStage, RentalView, State, Timestamp, dollars,
    lease::Costs, ledger::Devices,
};

/// What the acquisition policy has not been told, apart from jobs and machines.
#[derive(Default)]
pub(super) struct PendingChanges {
    pub rentals: BTreeSet<RentalId>,
    pub funds: bool,
    /// The jobs for which it ordered machines that the budget could not pay to set up. It is told
    /// of them again when money may have been freed.
    deferred: BTreeSet<JobId>,
    /// The jobs that it knows of.
    known: BTreeSet<JobId>,
    /// How many markets there were when it was last told of rentals.
    markets: usize,
    pub wake: Option<Timestamp>,
}

/// Machines that the budget cannot pay to set up for a job just now.
struct Shortfall {
    job: JobId,
    /// Whether the job cannot start without them.
    is_required: bool,
    offer: Offer,
    /// The dollars for the traffic of their setup, and the least that they would cost in all.
    setup: f64,
    least: f64,
}

impl Scheduler {
    /// What the acquisition policy has not been told, or `None` if there is no reason to call it.
    pub fn take_acquisition_changes(
        &mut self,
    ) -> Option<(RemainingBudget, Vec<AcquisitionChange>)> {
        self.tend_rentals();
        if self.unheard.funds || !self.unheard.rentals.is_empty() {
            self.untold.extend(std::mem::take(&mut self.unheard.deferred));
        }
        let mut tidings = Vec::new();
        for name in self.ledger.changed.take_for_acquisition() {
            let machine = self.ledger.usable(&name).filter(|machine| !machine.reserved).cloned();
            tidings.push(
                machine.map_or(AcquisitionChange::MachineGone(name), AcquisitionChange::Machine),
            );
        }
        for id in self.untold.take_for_acquisition() {
            if let Some(demand) = self.jobs.get(&id).and_then(|entry| self.demand(entry)) {
                self.unheard.known.insert(id);
                tidings.push(AcquisitionChange::Job(demand));
            } else if self.unheard.known.remove(&id) {
                tidings.push(AcquisitionChange::JobGone(id));
            }
        }
        for market in std::mem::take(&mut self.provisioner.markets.untold) {
            let stock = self.provisioner.stock(market);
            tidings.extend(stock.map(|(cloud_offers, at)| AcquisitionChange::Stock {
                market,
                cloud_offers: self.with_affordable_images(cloud_offers).into(),
                at,
            }));
        }
        let markets = self.provisioner.markets.ids().count();
        if std::mem::replace(&mut self.unheard.markets, markets) != markets {
            self.unheard.rentals.extend(self.provisioner.live().map(|rental| rental.id));
        }
        for id in std::mem::take(&mut self.unheard.rentals) {
            tidings.extend(self.provisioner.any(id).map(|rental| self.tidings_of(rental)));
        }
        let woken = self.unheard.wake.take_if(|due| *due <= self.now).is_some();
        (std::mem::take(&mut self.unheard.funds) || woken || !tidings.is_empty())
            .then(|| (self.provisioner.funds(), tidings))
    }

    /// Makes the next tidings describe everything, for a policy that knows nothing.
    pub fn resync_acquisition(&mut self) {
        self.untold.acquisition = Some(self.jobs.keys().copied().collect());
        self.ledger.changed.acquisition = Some(self.machines().map(|m| m.name.clone()).collect());
        let rentals = self.rentals().map(|rental| rental.id).collect();
        self.unheard = PendingChanges { rentals, ..PendingChanges::default() };
        let markets = &mut self.provisioner.markets;
        markets.untold = markets.ids().collect();
    }

    /// Whether an acquisition policy has anything to decide about.
    pub fn needs_acquisition_policy(&self) -> bool {
        !self.provisioner.is_idle()
            && (self.provisioner.live().next().is_some()
                || self.jobs().any(|job| job.ending.is_none() && job.spec.may_rent()))
    }

    /// Acts on one of the policy's answers, up to the first move that is not sound.
    pub fn acquire(&mut self, moves: Vec<AcquisitionDecision>) -> Result<(), AcquisitionError> {
        let funds = self.provisioner.funds();
        let orders = moves.iter().enumerate();
        let orders = orders.filter_map(|(index, step)| Some((index, self.order_for(step).ok()?)));
        let orders = Orders::fund(orders.collect(), funds.dollars, self.shortest_run());
        let mut allowance = funds.now;
        for (index, step) in moves.into_iter().enumerate() {
            match &step {
                AcquisitionDecision::Rent { job, slots, .. } => {
                    let draft = self.order_for(&step)?.rental;
                    let price = draft.price;
                    if allowance.machines == 0 || price > allowance.per_hour + EPSILON {
                        let what =
                            format!("{} at {} an hour", draft.cloud_offer.offer, dollars(price));
                        return Err(AcquisitionError::OverBudget(what));
                    }
                    allowance.machines -= 1;
                    allowance.per_hour -= price;
                    self.check_housing(&draft, *job, slots)?;
                    if let Some(lease) = orders.lease(index, self.now) {
                        let id = self.provisioner.order(Rental { lease, ..draft });
                        self.house(id, *job, slots);
                    }
                }
                AcquisitionDecision::Assign { rental, job, slots } => {
                    let known = self.provisioner.get(*rental).filter(|rental| rental.end.is_none());
                    self.check_housing(known.ok_or_else(|| unknown_rental(*rental))?, *job, slots)?;
                    self.assign(*rental, *job, slots);
                }
                AcquisitionDecision::Release(id) => {
                    self.provisioner.any(*id).ok_or_else(|| unknown_rental(*id))?;
                    self.provisioner.release(*id, Cause::Released, "is given back".into());
                }
                AcquisitionDecision::Search(market) => {
                    if !self.provisioner.search(*market) {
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
                // Never the present instant, or a policy could keep the scheduler to itself.
                AcquisitionDecision::WakeAt(due) => {
                    self.unheard.wake = Some((*due).max(self.now + Duration::from_millis(1)));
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

    /// The least time that is left for running, once a machine's setup has been paid for.
    fn shortest_run(&self) -> Duration {
        self.provisioner.shortest_rental() / 2
    }

    /// Has a job wait for money to set its machines up, or fails it if none can be freed.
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
        let missing = self.unhoused(job, job.spec.required_slots().collect());
        let is_hopeless = is_required
            && least > unspent
            && job.active_members().next().is_none()
            && !self.ledger.could_hold_slots(&job.spec, &missing, Devices::All);
        if is_hopeless {
            let left = dollars(unspent.max(0.0));
            let reason = format!("needs {need}, and the budget has {left} left; raise `total`");
            return self.fail_for_good(id, reason);
        }
        self.unheard.deferred.insert(id);
        if let Some(entry) = self.jobs.get_mut(&id) {
            entry.renting.explanation = Some(format!("waits for the budget to free {need}"));
        }
    }

    /// Leaves out the lots whose image alone would break the budget, for the sake of a policy that
    /// ignores traffic. If all would, they stay, so that the job is told why it cannot rent.
    pub(super) fn with_affordable_images(&self, cloud_offers: Vec<CloudOffer>) -> Vec<CloudOffer> {
        let unspent = self.provisioner.unspent();
        let is_affordable = |cloud_offer: &CloudOffer| cloud_offer.offer.image_cost() < unspent;
        if !cloud_offers.iter().any(is_affordable) {
            return cloud_offers;
        }
        cloud_offers.into_iter().filter(is_affordable).collect()
    }

    /// Puts slots on a machine that is rented already, if the budget can pay to set it up for them.
    fn assign(&mut self, id: RentalId, job: JobId, slots: &[u32]) {
        let (Some(rental), Some(Job { spec, .. })) = (self.provisioner.get(id), self.job(job))
        else {
            return;
        };
        let offer = rental.cloud_offer.offer.clone();
        let has_files = rental.expected_traffic.snapshot == spec.snapshot;
        let traffic = ExpectedTraffic::new(spec, slots.len(), &offer, has_files);
        let least = traffic.setup + (traffic.results - rental.expected_traffic.results).max(0.0);
        if least > self.provisioner.setup_money(id, self.shortest_run()) + EPSILON {
            let is_required = spec.requires_any(slots);
            return self.defer(Shortfall { job, is_required, offer, setup: traffic.setup, least });
        }
        self.house(id, job, slots);
        self.provisioner.expect_traffic(id, traffic);
    }

    /// The order that a `Rent` stands for.
    fn order_for(&self, step: &AcquisitionDecision) -> Result<Order, AcquisitionError> {
        let AcquisitionDecision::Rent { cloud, offer, job, slots, bid } = step else {
            return Err(AcquisitionError::UnknownId("no offer".into()));
        };
        let entry = self.jobs.get(job).ok_or_else(|| unknown_job(*job))?;
        let market = slots.first().and_then(|&slot| entry.market_of(slot));
        let market = market.ok_or_else(|| self.wrong_slots(entry, slots))?;
        let cloud_offers =
            self.provisioner.stock(market).into_iter().flat_map(|(cloud_offers, _)| cloud_offers);
        let cloud_offer = { cloud_offers }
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

    fn check_housing(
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
        let (spec, mut room) = (&entry.job.spec, self.room(rental));
        let suits = |slot: &u32| {
            entry.market_of(*slot).is_some_and(|market| self.provisioner.suits(rental, market))
        };
        let has_peers =
            self.provisioner.rules(&rental.cloud_offer.cloud).is_some_and(|rules| rules.peers);
        let mut fellows = self.homes(&entry.job).map(|(_, other)| &other.cloud_offer.cloud);
        let problem = if !slots.iter().all(suits) {
            "does not meet its terms"
        } else if !slots.iter().filter_map(|&s| spec.role_of(s)).all(|role| room.take(&role.needs))
        {
            "has too little room"
        } else if spec.needs_peers
            && !(has_peers && fellows.all(|c| *c == rental.cloud_offer.cloud))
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

    fn wrong_slots(&self, entry: &Entry, given: &[u32]) -> AcquisitionError {
        let vacant = self.demand(entry).map(|demand| demand.job.vacant).unwrap_or_default();
        AcquisitionError::WrongSlots { job: entry.job.id, given: given.to_vec(), vacant }
    }

    fn demand(&self, entry: &Entry) -> Option<Demand> {
        let view = entry.view().filter(|_| entry.job.spec.may_rent())?;
        let owned = self.ledger.candidates(&entry.job.spec).filter(|m| m.link == Link::Up);
        Some(Demand {
            job: JobView { vacant: self.unhoused(&entry.job, view.vacant.clone()), ..view },
            markets: entry.renting.markets.clone(),
            machines: owned.map(|machine| machine.name.clone()).collect(),
        })
    }

    fn tidings_of(&self, rental: &Rental) -> AcquisitionChange {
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
            room: self.room(&rental),
            rental,
            markets,
        }))
    }

    fn room(&self, rental: &Rental) -> MachineView {
        let (name, capacity) = (rental.machine(), rental.cloud_offer.offer.capacity());
        let mut room = MachineView { name, capacity, reserved: true, ..MachineView::default() };
        for role in rental
            .current_assignments()
            .filter_map(|assignment| self.job(assignment.job)?.spec.role_of(assignment.slot))
        {
            room.take(&role.needs);
        }
        room
    }
}

impl Entry {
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
