//! Rents machines, and manages each until it is destroyed. It knows nothing of jobs but their ids.
//!
//! [`Provisioner`] routes between parts that own their state. `rentals` holds a state machine for
//! each live rental, and the records of the ended ones. `accounts` holds each cloud's rules and
//! schedules its listings, and `markets` holds the offers. `budget` and `listings` have no state:
//! they work out what is left to spend, and whose a listed machine is.

mod accounts;
mod budget;
mod ended_rentals;
mod listings;
mod live_rental;
mod markets;
mod outputs;
mod rentals;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
    time::Duration,
};

use itertools::Itertools;

pub use self::budget::Budget;
pub(crate) use self::outputs::{REVOKED_REASON, RentalEvent};
use self::{
    accounts::CloudAccounts,
    budget::{Balance, BudgetState, Funds},
    listings::{Identity, InstanceMatcher},
    live_rental::LiveRental,
    markets::Markets,
    outputs::Output,
    rentals::Rentals,
};
use crate::{
    Cause, CloudOffer, CloudReply, CloudRequest, CloudRules, Contact, Defect, ExpectedTraffic,
    Fault, InstanceStatus, JobId, Level, Listing, MarketId, Offer, RemainingBudget, Rental,
    RentalId, RentalStage, RentalTimes, Role, SlotAssignment, Subject, Timestamp, Traffic,
};

#[derive(Default)]
pub(crate) struct Provisioner {
    now: Timestamp,
    /// The prefix of the labels of this state folder's rentals.
    label_prefix: String,
    budget: Budget,
    accounts: CloudAccounts,
    rentals: Rentals,
    markets: Markets,
    events: Vec<(RentalId, RentalEvent)>,
    /// The records to store. They must be durable before `requests` are sent.
    records: BTreeMap<RentalId, Rental>,
    requests: Vec<CloudRequest>,
}

/// Settings, time and effects.
impl Provisioner {
    pub fn set_label_prefix(&mut self, prefix: String) {
        self.label_prefix = prefix;
    }

    pub fn budget(&self) -> Budget {
        self.budget
    }

    pub fn set_budget(&mut self, budget: Budget) {
        self.budget = budget;
    }

    pub fn set_time(&mut self, now: Timestamp) {
        let lateness = self.next_wake().map_or(Duration::ZERO, |due| now.since(due.max(self.now)));
        self.rentals.set_time(now, lateness);
        self.now = now;
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        let wakes =
            [self.accounts.next_listing(), self.rentals.next_wake(), self.markets.next_wake()];
        wakes.into_iter().flatten().min()
    }

    /// Acts on every limit that has passed, and makes the calls that are due.
    pub fn advance(&mut self) {
        let mut balance = self.balance();
        if let Some(overrun) = balance.overrun() {
            self.rentals.recover_overrun(overrun);
            balance = self.balance();
        }
        for id in self.live().map(|rental| rental.id).collect_vec() {
            self.update(id, |live, funds| live.advance(balance.state(), funds));
        }
        self.requests.extend(self.accounts.start_due_listings(self.now));
        self.requests.extend(self.markets.start_due_searches(self.now));
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn take_events(&mut self) -> Vec<(RentalId, RentalEvent)> {
        take(&mut self.events)
    }

    pub fn take_records(&mut self) -> Vec<Rental> {
        take(&mut self.records).into_values().collect()
    }

    pub fn take_requests(&mut self) -> Vec<CloudRequest> {
        take(&mut self.requests)
    }
}

/// Clouds and their answers.
impl Provisioner {
    /// Adds a cloud or changes its rules, and resumes renting on it if that had halted.
    pub fn open(&mut self, cloud: &str, rules: CloudRules) {
        self.accounts.get_or_add(cloud).open(rules);
        self.rentals.set_rules(cloud, rules);
        self.markets.retry_searches(cloud);
    }

    pub fn is_idle(&self) -> bool {
        self.accounts.is_empty()
    }

    /// Returns whether something may still be billed.
    pub fn has_work(&self) -> bool {
        self.live().next().is_some() || self.accounts.requires_listing()
    }

    pub fn is_checking(&self) -> bool {
        self.accounts.is_listing(self.now)
    }

    /// Returns each cloud whose last listing failed or was incomplete, with the reason.
    pub fn unlisted(&self) -> impl Iterator<Item = String> {
        self.accounts.listing_errors().map(|(cloud, error)| format!("{cloud}: {error}"))
    }

    pub fn rules(&self, cloud: &str) -> Option<CloudRules> {
        self.accounts.rules(cloud)
    }

    pub fn halted(&self, cloud: &str) -> Option<&str> {
        self.accounts.halt_reason(cloud)
    }

    pub fn any_halted(&self) -> bool {
        self.accounts.any_halted()
    }

    pub fn answered(&mut self, cloud: &str, subject: Subject, answer: Result<CloudReply, Fault>) {
        match subject {
            Subject::Rental(id) => self.update(id, |live, funds| live.answered(answer, funds)),
            Subject::Account => self.listed(cloud, answer.and_then(CloudReply::into_listing)),
            Subject::Market(id) => {
                self.searched(id, cloud, answer.and_then(CloudReply::into_offers));
            }
        }
    }

    fn searched(&mut self, id: MarketId, cloud: &str, offers: Result<Vec<Offer>, Fault>) {
        if let Err(Fault::Denied(why) | Fault::Invalid(why)) = &offers
            && let Some(account) = self.accounts.get_mut(cloud)
        {
            account.halt(why.clone());
            self.markets.mark_cloud_dirty(cloud);
        }
        self.markets.searched(id, cloud, offers, self.now);
    }

    fn listed(&mut self, cloud: &str, listing: Result<Listing, Fault>) {
        let Some(account) = self.accounts.get_mut(cloud) else { return };
        let Some(asked) = account.end_listing(&listing) else { return };
        if let Ok(listing) = listing {
            let label_prefix = self.label_prefix.clone();
            let settle = account.rules().settle;
            let matcher = InstanceMatcher { cloud, label_prefix, settle, asked, now: self.now };
            self.reconcile(&matcher, listing);
        }
        let activity = self.rentals.activity_on(cloud);
        self.accounts.get_or_add(cloud).schedule_listing(activity, asked, self.now);
    }

    fn reconcile(&mut self, matcher: &InstanceMatcher, Listing { mut instances, gaps }: Listing) {
        instances.retain(|instance| instance.status != InstanceStatus::Gone);
        for instance in &instances {
            match matcher.identify(instance, &self.rentals) {
                Identity::Known(id) => self.update(id, |live, _| live.listed(&instance.status)),
                Identity::Ordered(id) => {
                    self.update(id, |live, funds| live.found_by_label(instance, funds));
                }
                Identity::Stray { rental, reason } => self.add(*rental, Level::Warning, reason),
                Identity::Ignored => {}
            }
        }
        let complete_at = gaps.is_empty().then_some(matcher.asked);
        for id in matcher.missing(&instances, &self.rentals) {
            self.update(id, |live, _| live.missing_from_listing(complete_at));
        }
    }
}

/// Markets and money. [`Markets`] explains the methods that only pass a call on.
impl Provisioner {
    pub fn register_role(&mut self, role: &Role, traffic: Traffic) -> MarketId {
        self.markets.register_role(role, traffic)
    }

    pub fn market_ids(&self) -> impl Iterator<Item = MarketId> + use<> {
        self.markets.ids()
    }

    pub fn mark_all_markets_dirty(&mut self) {
        self.markets.mark_all_dirty();
    }

    pub fn take_dirty_markets(&mut self) -> BTreeSet<MarketId> {
        self.markets.take_dirty()
    }

    pub fn allow_unlimited_searches(&mut self) {
        self.markets.allow_unlimited_searches();
    }

    pub fn expedite_searches(&mut self, ids: &[MarketId]) {
        self.markets.expedite(ids);
    }

    pub fn record_order(&mut self, ids: &[MarketId]) {
        self.markets.record_order(ids);
    }

    pub fn record_failed_order(&mut self, ids: &[MarketId]) {
        self.markets.record_failed_order(ids);
    }

    pub fn why_searches_paused(&self, id: MarketId) -> Option<String> {
        self.markets.why_paused(id)
    }

    /// Requests a search of a market on each of its clouds, and returns whether the market exists.
    pub fn search(&mut self, id: MarketId) -> bool {
        self.markets.request_search(id, &self.accounts, self.now)
    }

    pub fn offer_list(&self, id: MarketId) -> Option<(Vec<CloudOffer>, Timestamp)> {
        self.markets.offer_list(id, &self.accounts, &self.rentals, self.now)
    }

    /// Returns an explanation if a market has been searched and has no available offer.
    pub fn why_no_offers(&self, id: MarketId) -> Option<String> {
        self.offer_list(id).filter(|(cloud_offers, _)| cloud_offers.is_empty())?;
        self.markets.explain_lack_of_offers(id, &self.accounts)
    }

    pub fn has_match(&self, id: MarketId) -> bool {
        self.markets.has_match(id)
    }

    pub fn suits(&self, rental: &Rental, id: MarketId) -> bool {
        let rules = self.rules(&rental.cloud_offer.cloud);
        rules.is_some_and(|rules| self.markets.suits(id, rental, &rules))
    }

    pub fn spent(&self) -> f64 {
        self.balance().spent()
    }

    pub fn unspent(&self) -> f64 {
        self.balance().unspent()
    }

    /// Returns the shortest time for which a machine is worth renting.
    pub fn shortest_rental(&self) -> Duration {
        self.accounts.shortest_rental().max(self.markets.longest_minimum())
    }

    pub fn remaining_budget(&self) -> RemainingBudget {
        self.balance().remaining(self.shortest_rental(), self.rentals.money_being_freed(self.now))
    }

    /// Returns the dollars that a rental could spend on setting up another job, and still run for
    /// `shortest`.
    pub fn setup_money(&self, id: RentalId, shortest: Duration) -> f64 {
        let own = self.rentals.get(id).map_or(0.0, |live| live.spare_money(shortest));
        self.balance().unreserved().max(0.0) + own
    }

    fn balance(&self) -> Balance {
        self.rentals.balance(self.budget, self.now)
    }
}

/// Rentals. [`LiveRental`] explains the methods that only pass an input on.
impl Provisioner {
    pub fn live(&self) -> impl Iterator<Item = &Rental> {
        self.rentals.live_records()
    }

    pub fn get(&self, id: RentalId) -> Option<&Rental> {
        self.rentals.get(id).map(LiveRental::rental)
    }

    pub fn get_live_or_ended(&self, id: RentalId) -> Option<&Rental> {
        self.rentals.record(id)
    }

    pub fn named(&self, machine: &str) -> Option<&Rental> {
        let id = RentalId(machine.rsplit_once('-')?.1.parse().ok()?);
        self.get(id).filter(|rental| rental.machine() == machine)
    }

    pub fn current_error(&self, id: RentalId) -> Option<&str> {
        self.rentals.get(id)?.current_error()
    }

    pub fn has_stale_status(&self, id: RentalId, time: Timestamp) -> bool {
        self.rentals.get(id).is_some_and(|live| live.has_stale_status(time))
    }

    pub fn latest_wind_down(&self, id: RentalId) -> Option<Timestamp> {
        self.rentals.get(id)?.latest_wind_down(|| self.balance())
    }

    /// Returns the rentals that have changed since the last call, and queues their records.
    pub fn take_changed(&mut self) -> Vec<RentalId> {
        let ids = self.rentals.take_changed();
        for &id in &ids {
            self.records.extend(self.rentals.record(id).map(|rental| (id, rental.clone())));
        }
        ids.into_iter().collect()
    }

    /// Restores a stored rental. Its cloud must be open.
    pub fn restore(&mut self, rental: Rental) {
        let id = rental.id;
        let account = self.accounts.get_or_add(&rental.cloud_offer.cloud);
        account.list_now(self.now);
        if let Some(until) = rental.unanswered_until.filter(|until| *until > self.now) {
            account.require_listing(until);
        }
        if rental.stage != RentalStage::Ended {
            self.markets.mark_cloud_dirty(&rental.cloud_offer.cloud);
        }
        self.rentals.add(rental, account.rules(), self.now);
        self.update(id, |live, _| live.resume());
    }

    /// Records the intent to rent. The order goes out once that is stored.
    pub fn order(&mut self, rental: Rental) -> RentalId {
        let id = self.rentals.next_id();
        // The time keeps a label unique even if the state folder is put back from a backup.
        let label = format!("{}{}-{:x}", self.label_prefix, id.0, self.now.0 / 1000 % (1 << 24));
        let times = RentalTimes { ordered: self.now, ..RentalTimes::default() };
        let rental = Rental { id, label, times, ..rental };
        let note = format!("is being rented: {}", rental.describe_order());
        self.add(rental, Level::Info, note);
        id
    }

    pub fn assign(&mut self, id: RentalId, job: JobId, slots: &[u32]) {
        self.update(id, |live, _| live.assign(job, slots));
    }

    pub fn unassign(&mut self, id: RentalId, leaves: impl Fn(&SlotAssignment) -> bool) {
        self.rentals.unassign(id, leaves, self.now);
    }

    /// Starts the grace period in which a rental is kept for the results on it, unless the rental
    /// has had one already.
    pub fn keep_for_results(&mut self, id: RentalId) {
        if self.get(id).is_some_and(|rental| rental.kept_for_results_until.is_none()) {
            self.update(id, |live, _| live.keep_for_results());
        }
    }

    pub fn is_kept_for_results(&self, id: RentalId) -> bool {
        let until = self.get(id).and_then(|rental| rental.kept_for_results_until);
        until.is_some_and(|until| until > self.now)
    }

    pub fn set_unsaved_since(&mut self, id: RentalId, since: Option<Timestamp>) {
        self.update(id, |live, _| live.set_unsaved_since(since));
    }

    pub fn expect_traffic(&mut self, id: RentalId, more: ExpectedTraffic) {
        self.update(id, |live, funds| live.expect_traffic(more, funds));
    }

    pub fn lengthen_term(&mut self, id: RentalId, term: Duration) {
        self.update(id, |live, funds| live.lengthen_term(term, funds));
    }

    /// Ends a rental's lease early, for a reason other than the budget.
    pub fn expire(&mut self, id: RentalId) {
        self.update(id, |live, funds| live.expire(BudgetState::Sufficient, funds));
    }

    pub fn release(&mut self, id: RentalId, cause: Cause, reason: String) {
        self.update(id, |live, _| live.release(cause, reason));
    }

    pub fn destroy_if_leaving(&mut self, id: RentalId) {
        self.update(id, |live, _| live.destroy_if_leaving());
    }

    pub fn poll_now(&mut self, id: RentalId) {
        self.update(id, |live, _| live.poll_now());
    }

    pub fn logged_in(&mut self, id: RentalId) {
        self.update(id, |live, _| live.logged_in());
    }

    pub fn logged_out(&mut self, id: RentalId, why: String) {
        self.update(id, |live, _| live.logged_out(why));
    }

    pub fn record_contact(&mut self, id: RentalId, contact: Contact) {
        self.update(id, |live, funds| live.record_contact(contact, funds));
    }

    pub fn reject(&mut self, id: RentalId, defect: &Defect) {
        self.update(id, |live, _| live.reject(defect));
    }

    pub fn correct_offer(&mut self, id: RentalId, cuda: Option<f64>, gpu_defect: Option<Defect>) {
        self.update(id, |live, _| live.correct_offer(cuda, gpu_defect));
    }

    /// Adds a rental that has not been stored yet, with a first note for its jobs.
    fn add(&mut self, rental: Rental, level: Level, note: String) {
        let id = rental.id;
        let account = self.accounts.get_or_add(&rental.cloud_offer.cloud);
        account.list_soon(self.now);
        self.markets.mark_cloud_dirty(&rental.cloud_offer.cloud);
        self.rentals.add(rental, account.rules(), self.now);
        self.update(id, |live, _| live.announce(level, note));
    }

    /// Gives an input to a live rental, and passes each of its outputs to the part that it is for.
    fn update(&mut self, id: RentalId, input: impl FnOnce(&mut LiveRental, &dyn Funds)) {
        for output in self.rentals.update(id, self.budget, self.now, input) {
            self.route(id, output);
        }
    }

    fn route(&mut self, id: RentalId, output: Output) {
        let Some(Rental { cloud_offer, .. }) = self.rentals.record(id) else { return };
        let cloud = &cloud_offer.cloud;
        let account = self.accounts.get_or_add(cloud);
        match output {
            Output::Event(RentalEvent::Ended) => {
                self.markets.mark_cloud_dirty(cloud);
                if self.rentals.live_records_on(cloud).next().is_none() {
                    // One more listing makes sure that the host leaves no machine behind.
                    account.require_listing(self.now);
                    account.list_now(self.now);
                }
                self.events.push((id, RentalEvent::Ended));
            }
            Output::Event(event) => self.events.push((id, event)),
            Output::Call(call) => {
                let subject = Subject::Rental(id);
                self.requests.push(CloudRequest { cloud: cloud.clone(), subject, call });
            }
            Output::HaltCloud(reason) => {
                account.halt(reason);
                self.markets.mark_cloud_dirty(cloud);
            }
            Output::HideOffer { cause, span } => {
                self.markets.hide_offer(cloud_offer, cause, self.now, span);
            }
            Output::ListNow => account.list_now(self.now),
            Output::RequireListing(time) => account.require_listing(time),
        }
    }
}
