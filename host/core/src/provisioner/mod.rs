//! The rental state machine. It knows nothing of jobs but their numbers.
//!
//! `calls` works out what each cloud is to be asked, `answers` and `listings` take in what they
//! say and `attendance` what SSH shows, `budget` keeps the accounts, `leases` decides how long a
//! machine may be kept, and `markets` holds the offers.

mod answers;
mod attendance;
mod budget;
mod calls;
mod leases;
mod listings;
mod markets;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub use budget::Budget;
use markets::Markets;

use crate::{
    Cause, CloudRequest, CloudRules, End, JobId, Level, Rental, RentalId, RentalStage, RentalTimes,
    SlotAssignment, Timestamp, brief, dollars,
};

#[derive(Default)]
pub(crate) struct Provisioner {
    now: Timestamp,
    /// How the labels of this state folder's rentals begin.
    pub label_prefix: String,
    pub budget: Budget,
    accounts: BTreeMap<String, Account>,
    live: BTreeMap<RentalId, Tracked>,
    /// Kept to recognise what turns up late.
    ended: Vec<Rental>,
    /// What those cost.
    spent: f64,
    last_id: u64,
    pub markets: Markets,
    unsaved: BTreeSet<RentalId>,
    pub notices: Vec<(RentalId, RentalEvent)>,
    /// Records to store, and then calls to make.
    pub records: BTreeMap<RentalId, Rental>,
    pub requests: Vec<CloudRequest>,
}

/// Our standing with one cloud.
#[derive(Default)]
struct Account {
    rules: CloudRules,
    /// Why nothing more is rented here.
    halted: Option<String>,
    list_due: Option<Timestamp>,
    /// When the listing that is under way was asked for.
    listing: Option<Timestamp>,
    /// A listing is owed at or after this time, before the host may leave.
    owed: Option<Timestamp>,
    /// Why the last listings were not whole, and how many.
    unlisted: Option<(String, u32)>,
}

/// A rental's record, and what can be found out again after a restart.
#[derive(Default)]
struct Tracked {
    rental: Rental,
    rules: CloudRules,
    /// When the call that is under way was made.
    calling: Option<Timestamp>,
    due: Option<Timestamp>,
    /// Calls since the stage began. Each waits longer than the last.
    tries: u32,
    /// When its stage began, or this host did.
    since: Timestamp,
    /// Whether its order may have been heard, though no answer came.
    unanswered: bool,
    /// When the last whole listing that lacked that order was asked for.
    missed: Option<Timestamp>,
    /// Whether its provider has agreed to destroy it.
    destroyed: bool,
    logged_in: bool,
    /// Since when, and why, the host cannot log in.
    silence: Option<(Timestamp, String)>,
    /// The provider's last fault.
    complaint: Option<String>,
    /// When the last answered look at it was asked for.
    observed: Option<Timestamp>,
    /// Whether to look again as soon as the call under way is answered.
    look_again: bool,
    /// Calls in a row that have failed.
    faults: u32,
    /// Since when its members have worked without a download of their results.
    unsaved_since: Option<Timestamp>,
    /// The time that it gets to start beyond the cloud's `boot`, while it loads its image or waits
    /// for its GPUs.
    extra_boot: Duration,
    /// Whether the last call to start it is known to have done nothing.
    start_refused: bool,
    /// When it was last found parked. A host that was away does not destroy it for being late.
    parked_seen: Option<Timestamp>,
}

/// It follows a machine's name.
pub(crate) const TAKEN_BACK: &str = "was taken back by its provider";

/// What the scheduler must know of a rental.
pub(crate) enum RentalEvent {
    Say(Level, String),
    Ready,
    /// It is to go, and its members may still be stopped in good order.
    Draining,
    /// Its provider took it back as it drained, which is too late to be the cause of its end.
    Forestalled,
    /// Nothing more can be had from it.
    Lost,
    /// It came to nothing. With `true`, no other offer would do better.
    FalseStart(bool),
    /// Its provider has been asked about it.
    Observed,
    Ended,
}

impl Provisioner {
    /// Adds a cloud or changes its rules, and gives one that was halted another chance.
    pub fn open(&mut self, cloud: &str, rules: CloudRules) {
        let account = self.accounts.entry(cloud.to_owned()).or_default();
        (account.rules, account.halted) = (rules, None);
        let own =
            self.live.values_mut().filter(|tracked| tracked.rental.cloud_offer.cloud == cloud);
        for tracked in own {
            tracked.rules = rules;
            // A credential may have come with it.
            tracked.due = tracked.due.map(|_| self.now);
        }
        self.markets.forget(cloud);
    }

    /// Takes back a stored rental. Its cloud must be open.
    pub fn restore(&mut self, rental: Rental) {
        self.last_id = self.last_id.max(rental.id.0);
        let account = self.accounts.entry(rental.cloud_offer.cloud.clone()).or_default();
        account.list_due = Some(self.now);
        account.owed = account.owed.max(rental.unanswered_until.filter(|until| *until > self.now));
        if rental.stage == RentalStage::Ended {
            self.spent += rental.cost(self.now);
            return self.ended.push(rental);
        }
        let unanswered = rental.stage == RentalStage::Ordering;
        let id = rental.id;
        self.track(rental).unanswered = unanswered;
        if unanswered {
            self.doubt(id);
        }
    }

    /// Keeps the host looking, for a while, for whatever may come of an order.
    fn doubt(&mut self, id: RentalId) {
        let now = self.now;
        let Some(Tracked { rental, rules, .. }) = self.edit(id) else { return };
        rental.unanswered_until = Some(now + rules.settle);
        let (cloud, until) = (rental.cloud_offer.cloud.clone(), rental.unanswered_until);
        self.accounts.entry(cloud).and_modify(|account| account.owed = account.owed.max(until));
    }

    pub fn is_idle(&self) -> bool {
        self.accounts.is_empty()
    }

    /// Whether something may still be billed.
    pub fn has_work(&self) -> bool {
        !self.live.is_empty() || self.accounts.values().any(|account| account.owed.is_some())
    }

    pub fn is_checking(&self) -> bool {
        self.accounts.values().any(|account| {
            account.listing.is_some() || account.owed.is_some_and(|owed| owed <= self.now)
        })
    }

    /// Each cloud whose last listing was not whole, and why.
    pub fn unlisted(&self) -> impl Iterator<Item = String> {
        let accounts = self.accounts.iter();
        accounts
            .filter_map(|(name, account)| Some(format!("{name}: {}", account.unlisted.as_ref()?.0)))
    }

    pub fn rules(&self, cloud: &str) -> Option<CloudRules> {
        self.accounts.get(cloud).map(|account| account.rules)
    }

    pub fn halted(&self, cloud: &str) -> Option<&str> {
        self.accounts.get(cloud)?.halted.as_deref()
    }

    pub fn any_halted(&self) -> bool {
        self.accounts.values().any(|account| account.halted.is_some())
    }

    pub fn live(&self) -> impl Iterator<Item = &Rental> {
        self.live.values().map(|tracked| &tracked.rental)
    }

    pub fn get(&self, id: RentalId) -> Option<&Rental> {
        self.live.get(&id).map(|tracked| &tracked.rental)
    }

    /// One that is live or has ended.
    pub fn any(&self, id: RentalId) -> Option<&Rental> {
        self.get(id).or_else(|| self.ended.iter().rev().find(|rental| rental.id == id))
    }

    pub fn named(&self, machine: &str) -> Option<&Rental> {
        let id = RentalId(machine.rsplit_once('-')?.1.parse().ok()?);
        self.get(id).filter(|rental| rental.machine() == machine)
    }

    /// What is wrong with it, if anything is.
    pub fn trouble(&self, id: RentalId) -> Option<&str> {
        let Tracked { rental, complaint, silence, .. } = self.live.get(&id)?;
        let silence = silence.as_ref().filter(|_| rental.stage != RentalStage::Releasing);
        complaint.as_deref().or(silence.map(|(_, why)| why.as_str()))
    }

    /// Records the intent to rent. The order goes out once that is stored.
    pub fn order(&mut self, rental: Rental) -> RentalId {
        let id = self.next_id();
        // The time keeps a label unique even if the state folder is put back from a backup.
        let label = format!("{}{}-{:x}", self.label_prefix, id.0, self.now.0 / 1000 % (1 << 24));
        let times = RentalTimes { ordered: self.now, ..RentalTimes::default() };
        let life = rental.lease.map(|lease| brief(lease.wind_down.since(self.now)));
        let price = dollars(rental.price);
        let terms = life.map(|life| format!(" at {price} an hour, for at most {life}"));
        let text =
            format!("is being rented: {}{}", rental.cloud_offer.offer, terms.unwrap_or_default());
        self.track(Rental { id, label, times, ..rental });
        self.edit(id);
        self.say(id, Level::Info, text);
        id
    }

    pub fn house(&mut self, id: RentalId, job: JobId, slots: &[u32]) {
        let assignment = |&slot| SlotAssignment { job, slot, from: self.now, until: None };
        let assignments: Vec<_> = slots.iter().map(assignment).collect();
        self.edit(id)
            .into_iter()
            .for_each(|tracked| tracked.rental.assignments.extend(&assignments));
    }

    pub fn unhouse(&mut self, id: RentalId, leaves: impl Fn(&SlotAssignment) -> bool) {
        let now = self.now;
        let live = self.live.get_mut(&id).map(|tracked| &mut tracked.rental);
        let rental = live.or_else(|| self.ended.iter_mut().rev().find(|rental| rental.id == id));
        self.unsaved.insert(id);
        let assignments = rental.into_iter().flat_map(|rental| &mut rental.assignments);
        for assignment in
            assignments.filter(|assignment| assignment.until.is_none() && leaves(assignment))
        {
            assignment.until = Some(now);
        }
    }

    /// Keeps a rental for a while, for the sake of results that are still on it. Says whether that
    /// while lasts. With `begins` false it only says so.
    pub fn spare(&mut self, id: RentalId, begins: bool) -> bool {
        let Some(tracked) = self.live.get_mut(&id) else { return false };
        if begins && tracked.rental.kept_for_results_until.is_none() {
            let (span, name) = (tracked.rules.unattended, tracked.rental.machine());
            tracked.rental.kept_for_results_until = Some(self.now + span);
            self.edit(id);
            let text = format!("is kept for {}; `schedhost ssh {name}` reaches it", brief(span));
            self.say(id, Level::Warning, text);
            return true;
        }
        tracked.rental.kept_for_results_until.is_some_and(|until| until > self.now)
    }

    /// Gives a rental up in good order. The first reason stands.
    pub fn release(&mut self, id: RentalId, cause: Cause, reason: String) {
        if self.set_end(id, cause, reason) {
            // One that is being started for its results drains once it lets the host in.
            let is_due = |it: &Rental| it.stage != RentalStage::Ordering && !it.is_restarting();
            if self.get(id).is_some_and(is_due) {
                self.enter(id, RentalStage::Draining);
            }
            self.notices.push((id, RentalEvent::Draining));
        }
    }

    pub fn set_unsaved_since(&mut self, id: RentalId, since: Option<Timestamp>) {
        self.live.entry(id).and_modify(|tracked| tracked.unsaved_since = since);
    }

    /// Its members are gone.
    pub fn vacated(&mut self, id: RentalId) {
        if self.get(id).is_some_and(Rental::is_leaving) {
            self.destroy(id);
        }
    }

    fn next_id(&mut self) -> RentalId {
        self.last_id += 1;
        RentalId(self.last_id)
    }

    fn track(&mut self, rental: Rental) -> &mut Tracked {
        let account = self.accounts.entry(rental.cloud_offer.cloud.clone()).or_default();
        let next_listing = self.now + account.rules.poll * 3;
        account.list_due = Some(account.list_due.map_or(next_listing, |due| due.min(next_listing)));
        self.markets.restock(&rental.cloud_offer.cloud);
        let (rules, since, due) = (account.rules, self.now, Some(self.now));
        let id = rental.id;
        self.live.entry(id).or_insert(Tracked { rental, rules, since, due, ..Tracked::default() })
    }

    /// The rental, to change: it will be stored, and the policy told.
    fn edit(&mut self, id: RentalId) -> Option<&mut Tracked> {
        let tracked = self.live.get_mut(&id)?;
        self.unsaved.insert(id);
        Some(tracked)
    }

    /// The rentals that have changed since the last call.
    pub fn take_changed(&mut self) -> Vec<RentalId> {
        let ids = Vec::from_iter(std::mem::take(&mut self.unsaved));
        for id in &ids {
            self.records.extend(self.any(*id).map(|rental| (*id, rental.clone())));
        }
        ids
    }

    fn enter(&mut self, id: RentalId, stage: RentalStage) {
        let now = self.now;
        if let Some(tracked) = self.edit(id) {
            tracked.rental.stage = stage;
            (tracked.since, tracked.tries) = (now, 0);
            tracked.due = (stage != RentalStage::Ready).then_some(now);
        }
    }

    /// Says whether that is news.
    fn set_end(&mut self, id: RentalId, cause: Cause, reason: String) -> bool {
        let at = self.now;
        let Some(tracked) = self.edit(id).filter(|tracked| tracked.rental.end.is_none()) else {
            return false;
        };
        tracked.rental.end = Some(End { cause, reason: reason.clone(), at });
        let is_routine = matches!(cause, Cause::Released | Cause::Unavailable);
        self.say(id, if is_routine { Level::Info } else { Level::Warning }, reason);
        true
    }

    /// Gives a rental up with whatever is on it, and destroys the remains.
    fn lose(&mut self, id: RentalId, cause: Cause, reason: String) {
        self.set_end(id, cause, reason);
        self.count_unread_traffic(id);
        self.destroy(id);
    }

    /// The counters of a machine that is lost cannot be read again, and its setup may have come since
    /// they last were.
    fn count_unread_traffic(&mut self, id: RentalId) {
        if let Some(Tracked { rental, .. }) = self.edit(id)
            && rental.times.ready.is_some()
            && rental.stage != RentalStage::Releasing
        {
            rental.traffic_cost = rental.traffic_cost.max(rental.expected_traffic.setup);
        }
    }

    fn destroy(&mut self, id: RentalId) {
        if self.get(id).is_some_and(|rental| rental.stage != RentalStage::Releasing) {
            self.enter(id, RentalStage::Releasing);
            self.notices.push((id, RentalEvent::Lost));
        }
    }

    /// Nothing of it exists any longer.
    fn finish(&mut self, id: RentalId) {
        self.destroy(id);
        let Some(Tracked { mut rental, .. }) = self.live.remove(&id) else { return };
        (rental.stage, rental.times.gone) = (RentalStage::Ended, Some(self.now));
        self.spent += rental.cost(self.now);
        self.markets.restock(&rental.cloud_offer.cloud);
        let was_last = self.live().all(|other| other.cloud_offer.cloud != rental.cloud_offer.cloud);
        if let Some(account) = self.accounts.get_mut(&rental.cloud_offer.cloud).filter(|_| was_last)
        {
            // One more look, so that the host leaves nothing behind.
            account.owed = account.owed.max(Some(self.now));
            account.list_due = Some(self.now);
        }
        self.ended.push(rental);
        self.unsaved.insert(id);
        self.notices.push((id, RentalEvent::Ended));
    }

    /// `text` follows the machine's name.
    fn say(&mut self, id: RentalId, level: Level, text: String) {
        self.notices.push((id, RentalEvent::Say(level, text)));
    }
}
