//! The plugin's copy of the host's state, and the queries on it.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use super::{
    Allowance, Budget, Buyer, Cause, Change, Decision, Job, Lot, MINUTE, MarketId, Rental,
    RentalId, Stage, Stock, gangs::Stuck, lines::JobQueues,
};
use crate::{JobId, Machine, Timestamp};

/// The jobs, owned machines, offer lists and rentals, with the current call's decisions and
/// spending already applied.
#[derive(Debug, Default)]
pub struct Marketplace {
    pub(super) now: Timestamp,
    pub(super) budget: Budget,
    pub(super) jobs: BTreeMap<JobId, Rc<Job>>,
    pub(super) queues: JobQueues,
    pub(super) machines: BTreeMap<String, Machine>,
    pub(super) offer_caches: BTreeMap<MarketId, OfferCache>,
    pub(super) rentals: BTreeMap<RentalId, Rental>,
    pub(super) messages: BTreeMap<JobId, JobMessages>,
    /// When a rental last ended.
    pub(super) last_end: Option<Timestamp>,
    pub(super) call: Call,
}

/// State that lasts for one call from the host.
#[derive(Debug, Default)]
pub(super) struct Call {
    pub decisions: Vec<Decision>,
    pub wake: Option<Timestamp>,
    pub ended: Vec<(Rental, Cause)>,
    /// The temporary ids of the rentals that this call has ordered.
    pub ordered: Vec<RentalId>,
    /// Slots that stay vacant, but have capacity reserved for them.
    pub reserved_slots: BTreeMap<JobId, Vec<u32>>,
    /// Copies of the owned machines on which capacity is reserved.
    pub claimed: BTreeMap<String, Machine>,
}

/// The messages sent to a job's user, kept to avoid repeats, and how long the job has been stuck.
#[derive(Debug, Default)]
pub(super) struct JobMessages {
    pub reason: Option<String>,
    pub stuck: Option<Stuck>,
    pub warnings: BTreeSet<&'static str>,
}

/// One market's cached offers, and the state of its search.
#[derive(Debug, Default)]
pub(super) struct OfferCache {
    pub lots: Rc<[Lot]>,
    /// When a search was last answered, as the host reports it.
    at: Option<Timestamp>,
    /// When the offers were last refreshed.
    refreshed_at: Option<Timestamp>,
    /// The times of the first and the latest request for a search that is still unanswered.
    asked: Option<(Timestamp, Timestamp)>,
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
        let Call { mut decisions, wake, ordered, .. } = std::mem::take(&mut self.call);
        for id in &ordered {
            self.rentals.remove(id);
        }
        decisions.extend(wake.map(Decision::WakeAt));
        decisions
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
        self.jobs.get(&id).cloned()
    }

    /// Returns every job, in the order of submission. [`serve`](Self::serve) is cheaper for a long
    /// queue.
    pub fn jobs(&self) -> impl Iterator<Item = &Rc<Job>> {
        self.jobs.values()
    }

    /// Returns the owned machines that can be reached, sorted by name.
    pub fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.machines.values()
    }

    /// Returns the rentals that are not being released, oldest first. Rentals that this call has
    /// ordered are included, under temporary ids that last until the call returns.
    pub fn rentals(&self) -> impl Iterator<Item = &Rental> {
        self.rentals.values().filter(|rental| rental.stage != Stage::Leaving)
    }

    /// Returns those of the [`rentals`](Self::rentals) to which a slot of this job is assigned.
    pub fn rentals_of(&self, job: JobId) -> impl Iterator<Item = &Rental> {
        self.rentals().filter(move |rental| rental.houses(job))
    }

    /// Returns the rentals that are being released, which still count against the budget.
    pub fn leaving(&self) -> impl Iterator<Item = &Rental> {
        self.rentals.values().filter(|rental| rental.stage == Stage::Leaving)
    }

    /// Returns the rentals that have ended since the last call, as they were last seen.
    pub fn ended(&self) -> &[(Rental, Cause)] {
        &self.call.ended
    }

    /// Returns a market's offers if they are less than `max_age` old. Otherwise this starts a
    /// search and returns `None`, and the host calls the policy when the offers arrive.
    pub fn fresh_lots(&mut self, market: MarketId, max_age: u64) -> Option<Rc<[Lot]>> {
        let now = self.now;
        let cache = self.offer_caches.entry(market).or_default();
        let stale_at =
            cache.refreshed_at.map(|refreshed_at| refreshed_at.saturating_add(max_age.max(1)));
        if let Some(stale_at) = stale_at.filter(|&stale_at| now < stale_at) {
            let lots = cache.lots.clone();
            self.wake_at(stale_at);
            return Some(lots);
        }
        let (first, mut last) = cache.asked.unwrap_or((now, now));
        if cache.asked.is_none() || now >= last + MINUTE {
            self.call.decisions.push(Decision::Search(market));
            last = now;
        }
        cache.asked = Some((first, last));
        self.wake_at(last + MINUTE);
        None
    }

    /// Returns a market's cached offers, however old, or `None` if none have arrived yet.
    pub fn last_lots(&self, market: MarketId) -> Option<Rc<[Lot]>> {
        let cache = self.offer_caches.get(&market)?;
        cache.refreshed_at.map(|_| cache.lots.clone())
    }

    /// Returns when a market's offers were last refreshed.
    pub fn stocked_at(&self, market: MarketId) -> Option<Timestamp> {
        self.offer_caches.get(&market)?.refreshed_at
    }

    /// Returns when the unanswered search of this market began, if there is one.
    pub fn searching_since(&self, market: MarketId) -> Option<Timestamp> {
        Some(self.offer_caches.get(&market)?.asked?.0)
    }

    fn apply_change(&mut self, change: Change) {
        match change {
            Change::Job(job) => {
                // The host drops an explanation when its job starts.
                let old = self.remove(job.id);
                if old.is_some_and(|old| old.started != job.started)
                    && let Some(messages) = self.messages.get_mut(&job.id)
                {
                    messages.reason = None;
                    messages.stuck = None;
                }
                self.insert(Rc::new(job));
            }
            Change::JobGone(id) => {
                self.remove(id);
                self.messages.remove(&id);
            }
            Change::Machine(machine) => {
                self.machines.insert(machine.name.clone(), machine);
            }
            Change::MachineGone(name) => {
                self.machines.remove(&name);
            }
            Change::Stock(Stock { market, lots, at }) => {
                let cache = self.offer_caches.entry(market).or_default();
                // The host also sends an offer list when it hides an offer, which answers no
                // search. But a halted cloud keeps `at` from advancing, so a repeated search
                // accepts any list.
                let is_newer = cache.at < Some(at);
                cache.at = Some(at);
                let answered = cache.asked.take_if(|(first, last)| is_newer || first < last);
                // An answer counts as fresh from now, however long it took, since nothing newer is
                // available.
                cache.refreshed_at =
                    cache.refreshed_at.max(Some(answered.map_or(at, |_| self.now)));
                cache.lots = lots.into();
            }
            Change::Rental(rental) => {
                self.rentals.insert(rental.id, rental);
            }
            Change::RentalGone(end) => {
                self.last_end = Some(self.now);
                let rental = self.rentals.remove(&end.rental);
                self.call.ended.extend(rental.map(|rental| (rental, end.cause)));
            }
        }
    }

    pub(super) fn insert(&mut self, job: Rc<Job>) {
        self.queues.join(&job);
        self.jobs.insert(job.id, job);
    }

    pub(super) fn remove(&mut self, id: JobId) -> Option<Rc<Job>> {
        self.jobs.remove(&id).inspect(|job| self.queues.leave(job))
    }
}

impl Default for Budget {
    /// Returns a budget with no limits.
    fn default() -> Self {
        let unlimited = Allowance { per_hour: f64::INFINITY, machines: u32::MAX };
        Self { dollars: f64::INFINITY, now: unlimited, at_best: unlimited }
    }
}
