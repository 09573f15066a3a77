//! The decisions that a policy can make. Each one updates the [`Marketplace`] at once.

use std::rc::Rc;

use super::{Allowance, Assign, Decision, Lot, Marketplace, Rent, Rental, RentalId, Stage, Tenant};
use crate::{JobId, Remark, Timestamp};

/// Rentals ordered in the current call get temporary ids from here up, far above the host's ids.
const FIRST_TEMPORARY_ID: RentalId = 1 << 63;

/// A machine to rent for some of a job's slots.
#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    /// The cloud offer, which must be in the offer list of the first slot's market.
    pub lot: Lot,
    /// The slots to assign to the machine, of which there must be at least one.
    pub slots: Vec<u32>,
    /// A bid in dollars per hour, above the offer's price, if the offer takes bids.
    pub bid: Option<f64>,
}

impl Order {
    /// Creates an order at the offer's own price.
    pub fn new(lot: &Lot, slots: impl Into<Vec<u32>>) -> Self {
        Self { lot: lot.clone(), slots: slots.into(), bid: None }
    }

    /// Returns the price in dollars per hour: the bid, or else the offer's price.
    pub fn price(&self) -> f64 {
        self.bid.unwrap_or(self.lot.offer.price)
    }
}

impl Allowance {
    /// Returns whether these orders together are within the limits.
    pub fn covers(&self, orders: &[Order]) -> bool {
        orders.iter().try_fold(*self, Self::subtract).is_some()
    }

    fn subtract(self, order: &Order) -> Option<Self> {
        // The tolerance lets three machines at $0.10 fit in $0.30, despite floating-point rounding.
        let per_hour = Some(self.per_hour - order.price()).filter(|&left| left > -1e-12)?;
        Some(Self { per_hour, machines: self.machines.checked_sub(1)? })
    }
}

impl Marketplace {
    /// Rents all of these machines for a job and returns true, or rents none and returns false if
    /// the budget does not allow them all now.
    pub fn rent(&mut self, job: JobId, orders: Vec<Order>) -> bool {
        let Some(left) = orders.iter().try_fold(self.budget.now, Allowance::subtract) else {
            return false;
        };
        self.budget.now = Allowance { per_hour: left.per_hour.max(0.0), ..left };
        orders.into_iter().for_each(|order| self.order(job, order));
        true
    }

    /// Assigns vacant slots to a rental that [takes](Rental::takes) them. If this call ordered the
    /// rental, the capacity is only reserved: assign the slots again in the next call, which
    /// follows at once.
    pub fn assign(&mut self, rental: RentalId, job: JobId, slots: Vec<u32>) {
        self.assign_slots(rental, job, &slots);
        if rental >= FIRST_TEMPORARY_ID {
            return self.call.reserved_slots.entry(job).or_default().extend(slots);
        }
        self.mark_assigned(job, &slots);
        self.call.decisions.push(Decision::Assign(Assign { rental, job, slots }));
    }

    /// Releases a rental. Its members are first stopped, with time to save a checkpoint. Its share
    /// of the budget and its slots become free only in a later call.
    pub fn release(&mut self, id: RentalId) {
        let rental = self.rentals.get_mut(&id).filter(|_| id < FIRST_TEMPORARY_ID);
        if let Some(rental) = rental.filter(|rental| rental.stage != Stage::Leaving) {
            rental.stage = Stage::Leaving;
            self.call.decisions.push(Decision::Release(id));
        }
    }

    /// Releases every rental for which `is_done` returns true, unless it is being released already.
    pub fn release_where(&mut self, mut is_done: impl FnMut(&Rental) -> bool) {
        let done: Vec<_> = self.rentals().filter(|rental| is_done(rental)).map(|r| r.id).collect();
        done.into_iter().for_each(|id| self.release(id));
    }

    /// Tells the user why a job waits, in a phrase such as "waits for a spot machine". An unchanged
    /// reason is not sent again.
    pub fn explain(&mut self, job: JobId, reason: impl AsRef<str>) {
        let messages = self.messages.entry(job).or_default();
        let reason = reason.as_ref();
        if messages.reason.as_deref() != Some(reason) {
            messages.reason = Some(reason.into());
            self.call.decisions.push(Decision::Explain(Remark { job, text: reason.into() }));
        }
    }

    /// Adds a warning to a job's history, unless it has had one on this `topic`.
    pub fn warn(&mut self, job: JobId, topic: &'static str, text: impl Into<String>) {
        let is_new = self.messages.entry(job).or_default().warnings.insert(topic);
        if is_new {
            self.call.decisions.push(Decision::Warn(Remark { job, text: text.into() }));
        }
    }

    /// Fails a queued job, since waiting cannot help it.
    pub fn give_up(&mut self, job: JobId, reason: impl Into<String>) {
        self.remove(job);
        self.call.decisions.push(Decision::GiveUp(Remark { job, text: reason.into() }));
    }

    /// Asks to be called at `time` even if nothing changes. The earliest request of a call wins,
    /// and a time that has come already is ignored.
    pub fn wake_at(&mut self, time: Timestamp) {
        if time > self.now {
            self.call.wake = Some(self.call.wake.map_or(time, |earlier| earlier.min(time)));
        }
    }

    fn order(&mut self, job: JobId, order: Order) {
        let price = order.price();
        let Order { lot, slots, bid } = order;
        let mut markets = Vec::new();
        for (&market, cache) in &mut self.offer_caches {
            if cache.lots.iter().any(|l| l.offer.id == lot.offer.id && l.cloud == lot.cloud) {
                markets.push(market);
            }
            if cache.lots.iter().any(|other| lot.excludes(other)) {
                cache.lots = cache.lots.iter().filter(|l| !lot.excludes(l)).cloned().collect();
            }
        }
        let cloud = lot.cloud.clone();
        let offer = lot.offer.id.clone();
        let id = FIRST_TEMPORARY_ID + self.call.ordered.len() as u64;
        self.rentals.insert(id, Rental::ordered(id, lot, price, markets, self.now));
        self.call.ordered.push(id);
        self.assign_slots(id, job, &slots);
        self.mark_assigned(job, &slots);
        self.call.decisions.push(Decision::Rent(Rent { cloud, offer, job, slots, bid }));
    }

    fn assign_slots(&mut self, rental: RentalId, id: JobId, slots: &[u32]) {
        let (Some(rental), Some(job)) = (self.rentals.get_mut(&rental), self.jobs.get(&id)) else {
            return;
        };
        for (role, ..) in slots.iter().filter_map(|&slot| job.part(slot)) {
            rental.room.admit(&role.needs);
        }
        rental.tenants.extend(slots.iter().map(|&slot| Tenant { job: id, slot }));
        rental.idle_since = None;
    }

    fn mark_assigned(&mut self, id: JobId, slots: &[u32]) {
        // The host drops an explanation when its job is given a machine.
        self.messages.entry(id).or_default().reason = None;
        if let Some(mut job) = self.remove(id) {
            Rc::make_mut(&mut job).vacant.retain(|slot| !slots.contains(slot));
            self.insert(job);
        }
    }
}
