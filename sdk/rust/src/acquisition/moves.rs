//! What a policy can do. Each move is counted in the mirror at once.

use std::rc::Rc;

use super::{Allowance, Assign, Decision, Lot, Marketplace, Rent, Rental, RentalId, Stage, Tenant};
use crate::{JobId, Remark, Timestamp};

/// Stand-in ids count up from here, far above the host's.
const FIRST_STAND_IN: RentalId = 1 << 63;

/// A machine to rent for some of a job's slots.
#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    /// From the stock of the first slot's market.
    pub lot: Lot,
    /// At least one.
    pub slots: Vec<u32>,
    /// Dollars an hour, above the offer's price, if it takes bids.
    pub bid: Option<f64>,
}

impl Order {
    /// An order at the offer's own price.
    pub fn new(lot: &Lot, slots: impl Into<Vec<u32>>) -> Self {
        Self { lot: lot.clone(), slots: slots.into(), bid: None }
    }

    /// What an hour of it costs.
    pub fn price(&self) -> f64 {
        self.bid.unwrap_or(self.lot.offer.price)
    }
}

impl Allowance {
    /// Whether all of these orders are within it.
    pub fn covers(&self, orders: &[Order]) -> bool {
        orders.iter().try_fold(*self, Self::less).is_some()
    }

    fn less(self, order: &Order) -> Option<Self> {
        // Three machines at $0.10 fit in $0.30, though in binary they are a hair over.
        let per_hour = Some(self.per_hour - order.price()).filter(|&left| left > -1e-12)?;
        Some(Self { per_hour, machines: self.machines.checked_sub(1)? })
    }
}

impl Marketplace {
    /// Rents all of these for a job, or none if the budget does not allow them all now.
    pub fn rent(&mut self, job: JobId, orders: Vec<Order>) -> bool {
        let Some(left) = orders.iter().try_fold(self.budget.now, Allowance::less) else {
            return false;
        };
        self.budget.now = Allowance { per_hour: left.per_hour.max(0.0), ..left };
        orders.into_iter().for_each(|order| self.order(job, order));
        true
    }

    /// Puts vacant slots on a rental that [takes](Rental::takes) them. On one that this call has
    /// ordered it only keeps their room: assign them again in the next call, which follows at once.
    pub fn assign(&mut self, rental: RentalId, job: JobId, slots: Vec<u32>) {
        self.move_in(rental, job, &slots);
        if rental >= FIRST_STAND_IN {
            return self.call.earmarked.entry(job).or_default().extend(slots);
        }
        self.fill(job, &slots);
        self.call.decisions.push(Decision::Assign(Assign { rental, job, slots }));
    }

    /// Gives a rental back. Its members are first stopped, with time to save a checkpoint. Its
    /// price and its slots are free again only in a later call.
    pub fn release(&mut self, id: RentalId) {
        let rental = self.rentals.get_mut(&id).filter(|_| id < FIRST_STAND_IN);
        if let Some(rental) = rental.filter(|rental| rental.stage != Stage::Leaving) {
            rental.stage = Stage::Leaving;
            self.call.decisions.push(Decision::Release(id));
        }
    }

    /// Gives back every rental that is not leaving and that `is_done` holds for.
    pub fn release_where(&mut self, mut is_done: impl FnMut(&Rental) -> bool) {
        let done: Vec<_> = self.rentals().filter(|rental| is_done(rental)).map(|r| r.id).collect();
        done.into_iter().for_each(|id| self.release(id));
    }

    /// Tells the user why a job waits, in a phrase such as "waits for a spot machine". Saying the
    /// same again costs nothing.
    pub fn explain(&mut self, job: JobId, reason: impl AsRef<str>) {
        let (told, reason) = (self.told.entry(job).or_default(), reason.as_ref());
        if told.reason.as_deref() != Some(reason) {
            told.reason = Some(reason.into());
            self.call.decisions.push(Decision::Explain(Remark { job, text: reason.into() }));
        }
    }

    /// Adds a warning to a job's history, unless it has had one on this `topic`.
    pub fn warn(&mut self, job: JobId, topic: &'static str, text: impl Into<String>) {
        if self.told.entry(job).or_default().warnings.insert(topic) {
            self.call.decisions.push(Decision::Warn(Remark { job, text: text.into() }));
        }
    }

    /// Fails a queued job, since waiting cannot help it.
    pub fn give_up(&mut self, job: JobId, reason: impl Into<String>) {
        self.remove(job);
        self.call.decisions.push(Decision::GiveUp(Remark { job, text: reason.into() }));
    }

    /// Asks to be called at `time` even if nothing changes. The earliest wish of a call stands, and
    /// a time that has come already is ignored.
    pub fn wake_at(&mut self, time: Timestamp) {
        if time > self.now {
            self.call.wake = Some(self.call.wake.map_or(time, |earlier| earlier.min(time)));
        }
    }

    fn order(&mut self, job: JobId, order: Order) {
        let (price, Order { lot, slots, bid }) = (order.price(), order);
        let mut markets = Vec::new();
        for (&market, shelf) in &mut self.shelves {
            if shelf.lots.iter().any(|l| l.offer.id == lot.offer.id && l.cloud == lot.cloud) {
                markets.push(market);
            }
            if shelf.lots.iter().any(|other| lot.excludes(other)) {
                shelf.lots = shelf.lots.iter().filter(|l| !lot.excludes(l)).cloned().collect();
            }
        }
        let (cloud, offer) = (lot.cloud.clone(), lot.offer.id.clone());
        let id = FIRST_STAND_IN + self.call.ordered.len() as u64;
        self.rentals.insert(id, Rental::ordered(id, lot, price, markets, self.now));
        self.call.ordered.push(id);
        self.move_in(id, job, &slots);
        self.fill(job, &slots);
        self.call.decisions.push(Decision::Rent(Rent { cloud, offer, job, slots, bid }));
    }

    fn move_in(&mut self, rental: RentalId, id: JobId, slots: &[u32]) {
        let (Some(rental), Some(job)) = (self.rentals.get_mut(&rental), self.jobs.get(&id)) else {
            return;
        };
        for (role, ..) in slots.iter().filter_map(|&slot| job.part(slot)) {
            rental.room.admit(&role.needs);
        }
        rental.tenants.extend(slots.iter().map(|&slot| Tenant { job: id, slot }));
        rental.idle_since = None;
    }

    fn fill(&mut self, id: JobId, slots: &[u32]) {
        // The host drops an explanation when its job is given a machine.
        self.told.entry(id).or_default().reason = None;
        if let Some(mut job) = self.remove(id) {
            Rc::make_mut(&mut job).vacant.retain(|slot| !slots.contains(slot));
            self.insert(job);
        }
    }
}
