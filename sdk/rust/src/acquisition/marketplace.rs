//! The mirror of what the host has told, and what can be read from it.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use super::{
    Allowance, Budget, Buyer, Cause, Change, Decision, Job, Lot, MINUTE, MarketId, Rental,
    RentalId, Stage, Stock, gangs::Stuck, lines::Lines,
};
use crate::{JobId, Machine, Timestamp};

/// The jobs, owned machines, stocks and rentals, with this call's own moves and spending already
/// counted.
#[derive(Debug, Default)]
pub struct Marketplace {
    pub(super) now: Timestamp,
    pub(super) budget: Budget,
    pub(super) jobs: BTreeMap<JobId, Rc<Job>>,
    pub(super) lines: Lines,
    pub(super) machines: BTreeMap<String, Machine>,
    pub(super) shelves: BTreeMap<MarketId, Shelf>,
    pub(super) rentals: BTreeMap<RentalId, Rental>,
    pub(super) told: BTreeMap<JobId, Told>,
    /// When a rental last ended.
    pub(super) last_end: Option<Timestamp>,
    pub(super) call: Call,
}

/// What holds for one call only.
#[derive(Debug, Default)]
pub(super) struct Call {
    pub decisions: Vec<Decision>,
    pub wake: Option<Timestamp>,
    pub ended: Vec<(Rental, Cause)>,
    /// Stand-ins for the rentals that it has ordered, which have no ids yet.
    pub ordered: Vec<RentalId>,
    /// Slots that stay vacant, but have room waiting for them.
    pub earmarked: BTreeMap<JobId, Vec<u32>>,
    /// Copies of the owned machines in which room is earmarked.
    pub claimed: BTreeMap<String, Machine>,
}

/// What a job's user has been told, so that it is not said again, and how long it has been stuck.
#[derive(Debug, Default)]
pub(super) struct Told {
    pub reason: Option<String>,
    pub stuck: Option<Stuck>,
    pub warnings: BTreeSet<&'static str>,
}

#[derive(Debug, Default)]
pub(super) struct Shelf {
    pub lots: Rc<[Lot]>,
    /// When a search was last answered, by the host's account.
    at: Option<Timestamp>,
    /// When the lots were last new.
    filled: Option<Timestamp>,
    /// When a search that is still unanswered was first asked for, and when last.
    asked: Option<(Timestamp, Timestamp)>,
}

impl Marketplace {
    /// One call from the host: takes in the changes, runs the policy and gives its decisions.
    pub fn decide(
        &mut self,
        buyer: &mut impl Buyer,
        now: Timestamp,
        budget: Budget,
        changes: Vec<Change>,
    ) -> Vec<Decision> {
        (self.now, self.budget) = (now, budget);
        changes.into_iter().for_each(|change| self.take_in(change));
        buyer.acquire(self);
        let Call { mut decisions, wake, ordered, .. } = std::mem::take(&mut self.call);
        ordered.iter().for_each(|id| drop(self.rentals.remove(id)));
        decisions.extend(wake.map(Decision::WakeAt));
        decisions
    }

    /// The host's time.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// What the budget allows, less what this call has rented.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// A job as it is now; later moves do not change the copy.
    pub fn job(&self, id: JobId) -> Option<Rc<Job>> {
        self.jobs.get(&id).cloned()
    }

    /// Every job, in the order of submission. [`serve`](Self::serve) is cheaper for a long queue.
    pub fn jobs(&self) -> impl Iterator<Item = &Rc<Job>> {
        self.jobs.values()
    }

    /// The owned machines that can be reached, by name.
    pub fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.machines.values()
    }

    /// The rentals that are not leaving, oldest first. Those that this call has ordered are among
    /// them, under ids that last until it returns.
    pub fn rentals(&self) -> impl Iterator<Item = &Rental> {
        self.rentals.values().filter(|rental| rental.stage != Stage::Leaving)
    }

    /// Those of them that a slot of this job has.
    pub fn rentals_of(&self, job: JobId) -> impl Iterator<Item = &Rental> {
        self.rentals().filter(move |rental| rental.houses(job))
    }

    /// The rentals that are being given back, and still count against the budget.
    pub fn leaving(&self) -> impl Iterator<Item = &Rental> {
        self.rentals.values().filter(|rental| rental.stage == Stage::Leaving)
    }

    /// The rentals that have ended since the last call, as they were last seen.
    pub fn ended(&self) -> &[(Rental, Cause)] {
        &self.call.ended
    }

    /// A market's lots, if they are less than `max_age` old. Otherwise it searches, and the policy
    /// is called when they come.
    pub fn fresh_lots(&mut self, market: MarketId, max_age: u64) -> Option<Rc<[Lot]>> {
        let now = self.now;
        let shelf = self.shelves.entry(market).or_default();
        let stale_at = shelf.filled.map(|filled| filled.saturating_add(max_age.max(1)));
        if let Some(stale_at) = stale_at.filter(|&stale_at| now < stale_at) {
            let lots = shelf.lots.clone();
            self.wake_at(stale_at);
            return Some(lots);
        }
        let (first, mut last) = shelf.asked.unwrap_or((now, now));
        if shelf.asked.is_none() || now >= last + MINUTE {
            self.call.decisions.push(Decision::Search(market));
            last = now;
        }
        shelf.asked = Some((first, last));
        self.wake_at(last + MINUTE);
        None
    }

    /// A market's lots, however old; none if it has never been searched.
    pub fn last_lots(&self, market: MarketId) -> Option<Rc<[Lot]>> {
        let shelf = self.shelves.get(&market)?;
        shelf.filled.map(|_| shelf.lots.clone())
    }

    /// When a market's lots were last new.
    pub fn stocked_at(&self, market: MarketId) -> Option<Timestamp> {
        self.shelves.get(&market)?.filled
    }

    /// Since when a search of this market has been unanswered.
    pub fn searching_since(&self, market: MarketId) -> Option<Timestamp> {
        Some(self.shelves.get(&market)?.asked?.0)
    }

    fn take_in(&mut self, change: Change) {
        match change {
            Change::Job(job) => {
                // The host drops an explanation when its job starts.
                let old = self.remove(job.id);
                if old.is_some_and(|old| old.started != job.started)
                    && let Some(told) = self.told.get_mut(&job.id)
                {
                    (told.reason, told.stuck) = (None, None);
                }
                self.insert(Rc::new(job));
            }
            Change::JobGone(id) => drop((self.remove(id), self.told.remove(&id))),
            Change::Machine(machine) => drop(self.machines.insert(machine.name.clone(), machine)),
            Change::MachineGone(name) => drop(self.machines.remove(&name)),
            Change::Stock(Stock { market, lots, at }) => {
                let shelf = self.shelves.entry(market).or_default();
                // A stock also comes when an offer is hidden, which answers no search. But a cloud
                // that has been halted keeps the time from moving, so a second try takes what comes.
                let is_newer = shelf.at.replace(at) < Some(at);
                let answered = shelf.asked.take_if(|(first, last)| is_newer || first < last);
                // An answer is as new as can be had, however long it took.
                shelf.filled = shelf.filled.max(Some(answered.map_or(at, |_| self.now)));
                shelf.lots = lots.into();
            }
            Change::Rental(rental) => drop(self.rentals.insert(rental.id, rental)),
            Change::RentalGone(end) => {
                self.last_end = Some(self.now);
                let rental = self.rentals.remove(&end.rental);
                self.call.ended.extend(rental.map(|rental| (rental, end.cause)));
            }
        }
    }

    pub(super) fn insert(&mut self, job: Rc<Job>) {
        self.lines.join(&job);
        self.jobs.insert(job.id, job);
    }

    pub(super) fn remove(&mut self, id: JobId) -> Option<Rc<Job>> {
        self.jobs.remove(&id).inspect(|job| self.lines.leave(job))
    }
}

impl Default for Budget {
    /// No limits.
    fn default() -> Self {
        let unlimited = Allowance { per_hour: f64::INFINITY, machines: u32::MAX };
        Self { dollars: f64::INFINITY, now: unlimited, at_best: unlimited }
    }
}
