//! The rental state machine. It knows nothing of jobs but their ids.
//!
//! `calls` decides which cloud calls to make, and `answers` and `listings` handle the replies.
//! `logins` handles what the host learns over SSH. `budget` keeps the accounts, `leases` decides
//! how long a machine may be kept, and `markets` holds the offers.

mod answers;
mod budget;
mod calls;
mod leases;
mod listings;
mod logins;
mod markets;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub use budget::Budget;
use markets::Markets;

use crate::{
    Cause, CloudRequest, CloudRules, End, JobId, Level, Rental, RentalId, RentalStage, RentalTimes,
    SlotAssignment, Timestamp, dollars, format_duration,
};

#[derive(Default)]
pub(crate) struct Provisioner {
    now: Timestamp,
    /// The prefix of the labels of this state folder's rentals.
    pub label_prefix: String,
    pub budget: Budget,
    accounts: BTreeMap<String, CloudAccount>,
    live: BTreeMap<RentalId, RentalEntry>,
    /// The ended rentals, which are kept to recognise a machine that turns up late.
    ended: Vec<Rental>,
    /// The total cost of the ended rentals.
    spent: f64,
    last_id: u64,
    pub markets: Markets,
    unsaved: BTreeSet<RentalId>,
    pub events: Vec<(RentalId, RentalEvent)>,
    /// Records to store, and then calls to make.
    pub records: BTreeMap<RentalId, Rental>,
    pub requests: Vec<CloudRequest>,
}

/// The state of our account with one cloud.
#[derive(Default)]
struct CloudAccount {
    rules: CloudRules,
    /// Why nothing more is rented on this cloud.
    halted: Option<String>,
    list_due: Option<Timestamp>,
    /// When the listing that is under way was asked for.
    listing_started: Option<Timestamp>,
    /// The host may not exit until it has made a listing at or after this time.
    required_listing: Option<Timestamp>,
    /// Why the last listing failed or was incomplete, and how many in a row have been.
    listing_error: Option<(String, u32)>,
}

/// A live rental's stored record, together with the state that can be rebuilt after a restart.
#[derive(Default)]
struct RentalEntry {
    rental: Rental,
    rules: CloudRules,
    /// When the call that is under way was made.
    call_started: Option<Timestamp>,
    /// When the next call is to be made.
    due: Option<Timestamp>,
    /// The number of calls since the stage began. The delay between calls grows with it.
    tries: u32,
    /// When the rental's stage began, or when this host started if that was later.
    since: Timestamp,
    /// Whether the provider may have received the order, though no answer came.
    unanswered: bool,
    /// When the last complete listing that lacked the unanswered order was asked for.
    last_missing_at: Option<Timestamp>,
    /// Whether the provider has agreed to destroy the machine.
    destroyed: bool,
    logged_in: bool,
    /// Since when, and why, the host cannot log in.
    login_failure: Option<(Timestamp, String)>,
    /// The provider's last error, or the reason why the machine is parked.
    provider_error: Option<String>,
    /// When the last call that was answered was made.
    observed: Option<Timestamp>,
    /// Whether to poll again as soon as the call under way is answered.
    poll_again: bool,
    /// The number of calls in a row that have failed.
    faults: u32,
    /// Since when the machine's members have worked without a download of their results.
    unsaved_since: Option<Timestamp>,
    /// The time that the machine gets to start beyond the cloud's `boot`, while it loads its image
    /// or waits for its GPUs.
    extra_boot: Duration,
    /// Whether the last call to start the machine is known to have done nothing.
    start_refused: bool,
    /// When the machine was last found parked. A long gap shows that the host was away, and the
    /// machine is then not destroyed just because its lease has run out.
    last_seen_stopped: Option<Timestamp>,
}

/// The reason given for a revocation. It follows the machine's name in a message.
pub(crate) const REVOKED_REASON: &str = "was taken back by its provider";

/// An event about a rental that the scheduler must handle.
pub(crate) enum RentalEvent {
    /// The rental's jobs are to be given this note, which follows the machine's name.
    Note(Level, String),
    Ready,
    /// The rental is ending, and its members can still be stopped gracefully.
    Draining,
    /// The provider revoked the rental while it drained, after its end already had another cause.
    RevokedWhileDraining,
    /// The machine is gone or is being destroyed, so nothing more can be downloaded from it.
    Lost,
    /// The machine failed to start. If `is_permanent`, no other offer would do better.
    FailedToStart {
        is_permanent: bool,
    },
    /// The provider has answered a call about the rental.
    Observed,
    Ended,
}

impl Provisioner {
    /// Adds a cloud or changes its rules, and resumes renting on it if that had halted.
    pub fn open(&mut self, cloud: &str, rules: CloudRules) {
        let account = self.accounts.entry(cloud.to_owned()).or_default();
        account.rules = rules;
        account.halted = None;
        let own = self.live.values_mut().filter(|entry| entry.rental.cloud_offer.cloud == cloud);
        for entry in own {
            entry.rules = rules;
            // The change may have brought a new credential, so a pending call is made at once.
            entry.due = entry.due.map(|_| self.now);
        }
        self.markets.retry_searches(cloud);
    }

    /// Restores a stored rental. Its cloud must be open.
    pub fn restore(&mut self, rental: Rental) {
        self.last_id = self.last_id.max(rental.id.0);
        let account = self.accounts.entry(rental.cloud_offer.cloud.clone()).or_default();
        account.list_due = Some(self.now);
        account.required_listing =
            account.required_listing.max(rental.unanswered_until.filter(|until| *until > self.now));
        if rental.stage == RentalStage::Ended {
            self.spent += rental.cost(self.now);
            return self.ended.push(rental);
        }
        let unanswered = rental.stage == RentalStage::Ordering;
        let id = rental.id;
        self.track(rental).unanswered = unanswered;
        if unanswered {
            self.watch_for_unanswered_order(id);
        }
    }

    /// Keeps the host listing the cloud for `settle`, in case an unanswered order made a machine.
    fn watch_for_unanswered_order(&mut self, id: RentalId) {
        let now = self.now;
        let Some(RentalEntry { rental, rules, .. }) = self.edit(id) else { return };
        rental.unanswered_until = Some(now + rules.settle);
        let cloud = rental.cloud_offer.cloud.clone();
        let until = rental.unanswered_until;
        self.accounts
            .entry(cloud)
            .and_modify(|account| account.required_listing = account.required_listing.max(until));
    }

    pub fn is_idle(&self) -> bool {
        self.accounts.is_empty()
    }

    /// Returns whether something may still be billed.
    pub fn has_work(&self) -> bool {
        !self.live.is_empty()
            || self.accounts.values().any(|account| account.required_listing.is_some())
    }

    pub fn is_checking(&self) -> bool {
        self.accounts.values().any(|account| {
            account.listing_started.is_some()
                || account
                    .required_listing
                    .is_some_and(|required_listing| required_listing <= self.now)
        })
    }

    /// Returns each cloud whose last listing failed or was incomplete, with the reason.
    pub fn unlisted(&self) -> impl Iterator<Item = String> {
        let accounts = self.accounts.iter();
        accounts.filter_map(|(name, account)| {
            Some(format!("{name}: {}", account.listing_error.as_ref()?.0))
        })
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
        self.live.values().map(|entry| &entry.rental)
    }

    pub fn get(&self, id: RentalId) -> Option<&Rental> {
        self.live.get(&id).map(|entry| &entry.rental)
    }

    /// Returns a rental, whether it is live or has ended.
    pub fn get_live_or_ended(&self, id: RentalId) -> Option<&Rental> {
        self.get(id).or_else(|| self.ended.iter().rev().find(|rental| rental.id == id))
    }

    pub fn named(&self, machine: &str) -> Option<&Rental> {
        let id = RentalId(machine.rsplit_once('-')?.1.parse().ok()?);
        self.get(id).filter(|rental| rental.machine() == machine)
    }

    /// Returns the rental's current provider error or login error, if it has one.
    pub fn current_error(&self, id: RentalId) -> Option<&str> {
        let RentalEntry { rental, provider_error, login_failure, .. } = self.live.get(&id)?;
        let login_failure =
            login_failure.as_ref().filter(|_| rental.stage != RentalStage::Releasing);
        provider_error.as_deref().or(login_failure.map(|(_, why)| why.as_str()))
    }

    /// Records the intent to rent. The order goes out once that is stored.
    pub fn order(&mut self, rental: Rental) -> RentalId {
        let id = self.next_id();
        // The time keeps a label unique even if the state folder is put back from a backup.
        let label = format!("{}{}-{:x}", self.label_prefix, id.0, self.now.0 / 1000 % (1 << 24));
        let times = RentalTimes { ordered: self.now, ..RentalTimes::default() };
        let life = rental.lease.map(|lease| format_duration(lease.wind_down.since(self.now)));
        let price = dollars(rental.price);
        let terms = life.map(|life| format!(" at {price} an hour, for at most {life}"));
        let text =
            format!("is being rented: {}{}", rental.cloud_offer.offer, terms.unwrap_or_default());
        self.track(Rental { id, label, times, ..rental });
        self.edit(id);
        self.note(id, Level::Info, text);
        id
    }

    pub fn assign(&mut self, id: RentalId, job: JobId, slots: &[u32]) {
        let assignment = |&slot| SlotAssignment { job, slot, from: self.now, until: None };
        let assignments: Vec<_> = slots.iter().map(assignment).collect();
        if let Some(entry) = self.edit(id) {
            entry.rental.assignments.extend(&assignments);
        }
    }

    pub fn unassign(&mut self, id: RentalId, leaves: impl Fn(&SlotAssignment) -> bool) {
        let now = self.now;
        let live = self.live.get_mut(&id).map(|entry| &mut entry.rental);
        let rental = live.or_else(|| self.ended.iter_mut().rev().find(|rental| rental.id == id));
        self.unsaved.insert(id);
        let assignments = rental.into_iter().flat_map(|rental| &mut rental.assignments);
        for assignment in
            assignments.filter(|assignment| assignment.until.is_none() && leaves(assignment))
        {
            assignment.until = Some(now);
        }
    }

    /// Returns whether the rental is in the grace period in which it is kept for the results on it.
    /// With `start`, this starts the period, unless the rental has had one already.
    pub fn keep_for_results(&mut self, id: RentalId, start: bool) -> bool {
        let Some(entry) = self.live.get_mut(&id) else { return false };
        if start && entry.rental.kept_for_results_until.is_none() {
            let span = entry.rules.unattended;
            let name = entry.rental.machine();
            entry.rental.kept_for_results_until = Some(self.now + span);
            self.edit(id);
            let text =
                format!("is kept for {}; `schedhost ssh {name}` reaches it", format_duration(span));
            self.note(id, Level::Warning, text);
            return true;
        }
        entry.rental.kept_for_results_until.is_some_and(|until| until > self.now)
    }

    /// Releases a rental gracefully. If it is ending already, the first reason is kept.
    pub fn release(&mut self, id: RentalId, cause: Cause, reason: String) {
        let is_newly_ending = self.set_end(id, cause, reason);
        if is_newly_ending {
            // A machine that is being restarted for its results drains once it accepts the login.
            let is_due =
                |it: &Rental| it.stage != RentalStage::Ordering && !it.has_stopped_since_login();
            if self.get(id).is_some_and(is_due) {
                self.set_stage(id, RentalStage::Draining);
            }
            self.events.push((id, RentalEvent::Draining));
        }
    }

    pub fn set_unsaved_since(&mut self, id: RentalId, since: Option<Timestamp>) {
        self.live.entry(id).and_modify(|entry| entry.unsaved_since = since);
    }

    /// Destroys a rental that is ending, now that its members are gone.
    pub fn destroy_if_leaving(&mut self, id: RentalId) {
        if self.get(id).is_some_and(Rental::is_leaving) {
            self.destroy(id);
        }
    }

    fn next_id(&mut self) -> RentalId {
        self.last_id += 1;
        RentalId(self.last_id)
    }

    fn track(&mut self, rental: Rental) -> &mut RentalEntry {
        let account = self.accounts.entry(rental.cloud_offer.cloud.clone()).or_default();
        let next_listing = self.now + account.rules.poll * 3;
        account.list_due = Some(account.list_due.map_or(next_listing, |due| due.min(next_listing)));
        self.markets.mark_cloud_dirty(&rental.cloud_offer.cloud);
        let id = rental.id;
        self.live.entry(id).or_insert(RentalEntry {
            rental,
            rules: account.rules,
            since: self.now,
            due: Some(self.now),
            ..RentalEntry::default()
        })
    }

    /// Returns the rental for changing, and marks it to be stored and sent to the policy.
    fn edit(&mut self, id: RentalId) -> Option<&mut RentalEntry> {
        let entry = self.live.get_mut(&id)?;
        self.unsaved.insert(id);
        Some(entry)
    }

    /// Returns the rentals that have changed since the last call, and queues their records.
    pub fn take_changed(&mut self) -> Vec<RentalId> {
        let ids = Vec::from_iter(std::mem::take(&mut self.unsaved));
        for id in &ids {
            self.records.extend(self.get_live_or_ended(*id).map(|rental| (*id, rental.clone())));
        }
        ids
    }

    fn set_stage(&mut self, id: RentalId, stage: RentalStage) {
        let now = self.now;
        if let Some(entry) = self.edit(id) {
            entry.rental.stage = stage;
            entry.since = now;
            entry.tries = 0;
            entry.due = (stage != RentalStage::Ready).then_some(now);
        }
    }

    /// Records why the rental ends. Returns false, and keeps the old reason, if it has one already.
    fn set_end(&mut self, id: RentalId, cause: Cause, reason: String) -> bool {
        let at = self.now;
        let Some(entry) = self.edit(id).filter(|entry| entry.rental.end.is_none()) else {
            return false;
        };
        entry.rental.end = Some(End { cause, reason: reason.clone(), at });
        let is_routine = matches!(cause, Cause::Released | Cause::Unavailable);
        self.note(id, if is_routine { Level::Info } else { Level::Warning }, reason);
        true
    }

    /// Gives a rental up with whatever is on it, and destroys the machine.
    fn lose(&mut self, id: RentalId, cause: Cause, reason: String) {
        self.set_end(id, cause, reason);
        self.count_unread_traffic(id);
        self.destroy(id);
    }

    /// Charges a lost machine at least the expected traffic of its setup. Its counters cannot be
    /// read again, and the setup may have happened since they were last read.
    fn count_unread_traffic(&mut self, id: RentalId) {
        if let Some(RentalEntry { rental, .. }) = self.edit(id)
            && rental.times.ready.is_some()
            && rental.stage != RentalStage::Releasing
        {
            rental.traffic_cost = rental.traffic_cost.max(rental.expected_traffic.setup);
        }
    }

    fn destroy(&mut self, id: RentalId) {
        if self.get(id).is_some_and(|rental| rental.stage != RentalStage::Releasing) {
            self.set_stage(id, RentalStage::Releasing);
            self.events.push((id, RentalEvent::Lost));
        }
    }

    /// Ends a rental whose machine no longer exists.
    fn finish(&mut self, id: RentalId) {
        self.destroy(id);
        let Some(RentalEntry { mut rental, .. }) = self.live.remove(&id) else { return };
        rental.stage = RentalStage::Ended;
        rental.times.gone = Some(self.now);
        self.spent += rental.cost(self.now);
        self.markets.mark_cloud_dirty(&rental.cloud_offer.cloud);
        let was_last = self.live().all(|other| other.cloud_offer.cloud != rental.cloud_offer.cloud);
        if let Some(account) = self.accounts.get_mut(&rental.cloud_offer.cloud).filter(|_| was_last)
        {
            // One more listing makes sure that the host leaves no machine behind.
            account.required_listing = account.required_listing.max(Some(self.now));
            account.list_due = Some(self.now);
        }
        self.ended.push(rental);
        self.unsaved.insert(id);
        self.events.push((id, RentalEvent::Ended));
    }

    /// Sends a note to the rental's jobs. `text` follows the machine's name.
    fn note(&mut self, id: RentalId, level: Level, text: String) {
        self.events.push((id, RentalEvent::Note(level, text)));
    }
}
