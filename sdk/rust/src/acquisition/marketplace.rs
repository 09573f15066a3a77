//! The plugin's copy of the host's state, with the queries and decisions that a policy can make.

use std::rc::Rc;

use serde::de::DeserializeOwned;

use super::{
    Allowance, Assign, Budget, Cause, Change, Decision, HOUR, Job, Lot, MarketId, Order, Rent,
    Rental, RentalId, Stage, Turn, brief,
    gangs::{GangState, GangTimers},
    job_queues::JobQueues,
    offer_lists::OfferLists,
    owned::OwnedMachines,
    rentals::{self, Rentals},
    reply::Reply,
};
use crate::{JobId, Machine, Remark, Timestamp};

/// An acquisition policy, which decides what to rent and release. Export it with
/// [`export_acquisition!`](crate::export_acquisition).
pub trait Buyer: DeserializeOwned {
    /// Makes the policy's decisions. The host calls this whenever something has changed, including
    /// as a result of earlier decisions.
    fn acquire(&mut self, market: &mut Marketplace);
}

/// The jobs, owned machines, offer lists and rentals, with the current call's decisions and
/// spending already applied.
#[derive(Debug, Default)]
pub struct Marketplace {
    now: Timestamp,
    budget: Budget,
    jobs: JobQueues,
    owned: OwnedMachines,
    offers: OfferLists,
    rentals: Rentals,
    gang_timers: GangTimers,
    reply: Reply,
}

impl Marketplace {
    /// Handles one call from the host: applies the changes, runs the policy and returns its
    /// decisions.
    pub fn decide(
        &mut self,
        buyer: &mut impl Buyer,
        now: Timestamp,
        budget: Budget,
        changes: Vec<Change>,
    ) -> Vec<Decision> {
        self.now = now;
        self.budget = budget;
        changes.into_iter().for_each(|change| self.apply_change(change));
        buyer.acquire(self);
        self.rentals.end_call();
        self.owned.end_call();
        self.reply.take_decisions()
    }

    /// Returns the host's time.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// Returns the remaining budget. Its `now` limits exclude what this call has rented.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Returns a snapshot of a job, which later decisions do not change.
    pub fn job(&self, id: JobId) -> Option<Rc<Job>> {
        self.jobs.get(id).cloned()
    }

    /// Returns every job, in the order of submission. [`serve`](Self::serve) is cheaper for a long
    /// queue.
    pub fn jobs(&self) -> impl Iterator<Item = &Rc<Job>> {
        self.jobs.all()
    }

    /// Returns the owned machines that can be reached, sorted by name.
    pub fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.owned.all()
    }

    /// Returns the rentals that are not being released, oldest first. Rentals that this call has
    /// ordered are included, under temporary ids that last until the call returns.
    pub fn rentals(&self) -> impl Iterator<Item = &Rental> {
        self.rentals.all().filter(|rental| rental.stage != Stage::Leaving)
    }

    /// Returns those of the [`rentals`](Self::rentals) to which a slot of this job is assigned.
    pub fn rentals_of(&self, job: JobId) -> impl Iterator<Item = &Rental> {
        self.rentals().filter(move |rental| rental.houses(job))
    }

    /// Returns the rentals that are being released, which still count against the budget.
    pub fn leaving(&self) -> impl Iterator<Item = &Rental> {
        self.rentals.all().filter(|rental| rental.stage == Stage::Leaving)
    }

    /// Returns the rentals that have ended since the last call, as they were last seen.
    pub fn ended(&self) -> &[(Rental, Cause)] {
        self.rentals.ended()
    }

    /// Gives each job with vacant slots a turn, by priority and then in the order of submission.
    /// Once one must wait, the later ones with the same roles, markets, vacant slots, owned
    /// machines, estimate and params are passed over.
    pub fn serve(&mut self, mut turn: impl FnMut(&mut Self, &Job) -> Turn) {
        let mut heads = self.jobs.heads();
        while let Some(position) = heads.pop() {
            let id = position.job();
            match self.job(id).map_or(Turn::Served, |job| turn(self, &job)) {
                Turn::Served => self.jobs.advance(&mut heads, position),
                Turn::Pass => {}
                Turn::Wait(reason) => {
                    let behind = self.jobs.record_reason(&position, &reason);
                    behind.into_iter().chain([id]).for_each(|id| self.explain(id, &reason));
                }
            }
        }
    }

    /// Returns the vacant slots that need a rental, since they do not fit in the free capacity of
    /// the job's owned machines. Capacity for the other slots is reserved, so that jobs that ask
    /// later in this call cannot count on it.
    pub fn shortfall(&mut self, id: JobId) -> Vec<u32> {
        let Some(job) = self.jobs.get(id) else { return Vec::new() };
        self.owned.reserve(job, &self.offers)
    }

    /// Returns the required slots that would need a rental even if the job had its owned machines
    /// to itself. The result is empty while one of those machines is unreachable, since the answer
    /// is then unknown.
    pub fn least_shortfall(&self, job: &Job) -> Vec<u32> {
        self.owned.shortfall_when_idle(job, &self.offers).unwrap_or_default()
    }

    /// Returns a market's offers if they are less than `max_age` old. Otherwise this starts a
    /// search and returns `None`, and the host calls the policy when the offers arrive.
    pub fn fresh_lots(&mut self, market: MarketId, max_age: u64) -> Option<Rc<[Lot]>> {
        let stale_at = self.stocked_at(market).map(|at| at.saturating_add(max_age.max(1)));
        if let Some(stale_at) = stale_at.filter(|&stale_at| self.now < stale_at) {
            self.wake_at(stale_at);
            return self.last_lots(market);
        }
        let step = self.offers.search(market, self.now);
        if step.must_request {
            self.reply.push(Decision::Search(market));
        }
        self.wake_at(step.retry_at);
        None
    }

    /// Returns a market's cached offers, however old, or `None` if none have arrived yet.
    pub fn last_lots(&self, market: MarketId) -> Option<Rc<[Lot]>> {
        self.offers.lots(market)
    }

    /// Returns when a market's offers were last refreshed.
    pub fn stocked_at(&self, market: MarketId) -> Option<Timestamp> {
        self.offers.refreshed_at(market)
    }

    /// Returns when the unanswered search of this market began, if there is one.
    pub fn searching_since(&self, market: MarketId) -> Option<Timestamp> {
        self.offers.searching_since(market)
    }

    /// Returns whether the offers of these slots' markets are all [fresh](Self::fresh_lots), and
    /// starts a search of each market whose offers are not.
    pub fn refresh(&mut self, job: &Job, slots: &[u32], max_age: u64) -> bool {
        let mut are_fresh = true;
        for market in job.markets_of(slots) {
            are_fresh &= self.fresh_lots(market, max_age).is_some();
        }
        are_fresh
    }

    /// Returns whether a search for these slots would be wasted, because `allowance` prevents
    /// renting until a rental ends. Providers rate-limit searches, so call this before
    /// [`refresh`](Self::refresh).
    ///
    /// `orders` are the least that would do, chosen from the [last lots](Self::last_lots); pass
    /// `None` if those are not enough. Where a cheaper or larger machine would help, this still
    /// lets a search through after each rental's end and once an hour.
    pub fn is_blocked_by_limits(
        &mut self,
        job: &Job,
        slots: &[u32],
        orders: Option<&[Order]>,
        allowance: Allowance,
    ) -> bool {
        let stocked = job.markets_of(slots).into_iter().map(|market| self.stocked_at(market));
        let Some(oldest) = stocked.min().flatten() else { return false };
        if self.rentals.is_empty() {
            return false;
        }
        if allowance.machines == 0 {
            return true;
        }
        let is_recent = Some(oldest) >= self.rentals.last_ended_at() && self.now < oldest + HOUR;
        let is_blocked = is_recent && orders.is_some_and(|orders| !allowance.covers(orders));
        if is_blocked {
            self.wake_at(oldest + HOUR);
        }
        is_blocked
    }

    /// Chooses a machine for each slot: of the [cached offers](Self::last_lots) that `rank`
    /// accepts, the one that it ranks lowest. No unit is taken twice, and peers stay in one cloud.
    /// The error is a slot for which no offer is left.
    pub fn choose<K: PartialOrd>(
        &self,
        job: &Job,
        slots: &[u32],
        rank: impl Fn(u32, &Lot) -> Option<K>,
    ) -> Result<Vec<Order>, u32> {
        let rental = if job.needs_peers() { self.rentals_of(job.id).next() } else { None };
        self.offers.choose(job, slots, rental.map(|rental| rental.lot.cloud.as_str()), rank)
    }

    /// Rents all of these machines for a job and returns true, or rents none and returns false if
    /// the budget does not allow them all now.
    pub fn rent(&mut self, job: JobId, orders: Vec<Order>) -> bool {
        let Some(left) = self.budget.now.after(&orders) else { return false };
        self.budget.now = left;
        orders.into_iter().for_each(|order| self.order(job, order));
        true
    }

    /// Assigns vacant slots to a rental that [takes](Rental::takes) them. If this call ordered the
    /// rental, the capacity is only reserved: assign the slots again in the next call, which
    /// follows at once.
    pub fn assign(&mut self, rental: RentalId, job: JobId, slots: Vec<u32>) {
        self.claim_room(rental, job, &slots);
        if rentals::is_temporary(rental) {
            return self.owned.mark_reserved(job, slots);
        }
        self.mark_assigned(job, &slots);
        self.reply.push(Decision::Assign(Assign { rental, job, slots }));
    }

    /// Releases a rental. Its members are first stopped, with time to save a checkpoint. Its share
    /// of the budget and its slots become free only in a later call.
    pub fn release(&mut self, id: RentalId) {
        if self.rentals.can_release(id) {
            self.rentals.mark_leaving(id);
            self.reply.push(Decision::Release(id));
        }
    }

    /// Releases every rental for which `is_done` returns true, unless it is being released already.
    pub fn release_where(&mut self, mut is_done: impl FnMut(&Rental) -> bool) {
        let done: Vec<_> = self.rentals().filter(|rental| is_done(rental)).map(|r| r.id).collect();
        done.into_iter().for_each(|id| self.release(id));
    }

    /// Releases the rentals of a gang that stays incomplete. Call this whenever a job lacks a
    /// machine that it needs in order to start. If the job has held other rentals in that state for
    /// the timeout `patience`, they are released, and for as long again this returns a reason to
    /// wait. A failed order does not restart the timeout.
    pub fn rest_if_stuck(&mut self, job: &Job, patience: u64) -> Option<String> {
        let is_timed = self.rentals_of(job.id).next().is_some()
            || self.gang_timers.is_cooling_down(job.id, self.now);
        if job.started.is_some() || !is_timed {
            self.gang_timers.reset(job.id);
            return None;
        }
        match self.gang_timers.advance(job.id, self.now, patience) {
            GangState::IncompleteSince(since) => {
                self.wake_at(since + patience);
                None
            }
            GangState::CoolsDownUntil(until) => {
                self.wake_at(until);
                self.release_where(|r| !r.is_idle() && r.tenants.iter().all(|t| t.job == job.id));
                let patience = brief(patience);
                Some(format!(
                    "gave its machines back after {patience} without the rest of them, and tries \
                     again {patience} later"
                ))
            }
        }
    }

    /// Tells the user why a job waits, in a phrase such as "waits for a spot machine". An unchanged
    /// reason is not sent again.
    pub fn explain(&mut self, job: JobId, reason: impl AsRef<str>) {
        self.reply.explain(job, reason.as_ref());
    }

    /// Adds a warning to a job's history, unless it has had one on this `topic`.
    pub fn warn(&mut self, job: JobId, topic: &'static str, text: impl Into<String>) {
        self.reply.warn(job, topic, text.into());
    }

    /// Fails a queued job, since waiting cannot help it.
    pub fn give_up(&mut self, job: JobId, reason: impl Into<String>) {
        self.jobs.remove(job);
        self.reply.push(Decision::GiveUp(Remark { job, text: reason.into() }));
    }

    /// Asks to be called at `time` even if nothing changes. The earliest request of a call wins,
    /// and a time that has come already is ignored.
    pub fn wake_at(&mut self, time: Timestamp) {
        if time > self.now {
            self.reply.wake_at(time);
        }
    }

    fn apply_change(&mut self, change: Change) {
        match change {
            Change::Job(job) => {
                let old = self.jobs.remove(job.id);
                if old.is_some_and(|old| old.started != job.started) {
                    // The host drops an explanation when its job starts.
                    self.reply.forget_explanation(job.id);
                    self.gang_timers.reset(job.id);
                }
                self.jobs.insert(Rc::new(job));
            }
            Change::JobGone(id) => {
                self.jobs.remove(id);
                self.reply.forget_job(id);
                self.gang_timers.reset(id);
            }
            Change::Machine(machine) => self.owned.insert(machine),
            Change::MachineGone(name) => self.owned.remove(&name),
            Change::Stock(stock) => self.offers.update(stock, self.now),
            Change::Rental(rental) => self.rentals.insert(rental),
            Change::RentalGone(outcome) => self.rentals.record_end(outcome, self.now),
        }
    }

    fn order(&mut self, job: JobId, order: Order) {
        let price = order.price();
        let Order { lot, slots, bid } = order;
        let markets = self.offers.markets_with(&lot);
        self.offers.remove_excluded_by(&lot);
        let cloud = lot.cloud.clone();
        let offer = lot.offer.id.clone();
        let id = self.rentals.next_temporary_id();
        self.rentals.insert(Rental::ordered(id, lot, price, markets, self.now));
        self.claim_room(id, job, &slots);
        self.mark_assigned(job, &slots);
        self.reply.push(Decision::Rent(Rent { cloud, offer, job, slots, bid }));
    }

    fn claim_room(&mut self, rental: RentalId, job: JobId, slots: &[u32]) {
        if let Some(job) = self.jobs.get(job) {
            self.rentals.assign(rental, job, slots);
        }
    }

    fn mark_assigned(&mut self, job: JobId, slots: &[u32]) {
        // The host drops an explanation when its job is given a machine.
        self.reply.forget_explanation(job);
        self.jobs.fill_slots(job, slots);
    }
}
