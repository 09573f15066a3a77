//! Our account with each cloud: its rules, whether renting has halted, and when it is listed.

use std::{collections::BTreeMap, time::Duration};

use crate::{CloudCall, CloudRequest, CloudRules, Fault, Listing, Subject, Timestamp};

/// After this many listings in a row have failed, the host may exit without its final listing.
const LISTING_TRIES: u32 = 5;

/// The intervals between listings, in the cloud's `poll` intervals.
const RETRY_INTERVAL: u32 = 1;
const RENTING_INTERVAL: u32 = 3;
const IDLE_INTERVAL: u32 = 60;

/// The accounts, by the name of their cloud.
#[derive(Default)]
pub struct CloudAccounts(BTreeMap<String, CloudAccount>);

impl CloudAccounts {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get_mut(&mut self, cloud: &str) -> Option<&mut CloudAccount> {
        self.0.get_mut(cloud)
    }

    pub fn get_or_add(&mut self, cloud: &str) -> &mut CloudAccount {
        self.0.entry(cloud.to_owned()).or_default()
    }

    pub fn rules(&self, cloud: &str) -> Option<CloudRules> {
        self.0.get(cloud).map(CloudAccount::rules)
    }

    /// Returns why nothing more is rented on a cloud, if renting has halted there.
    pub fn halt_reason(&self, cloud: &str) -> Option<&str> {
        self.0.get(cloud)?.halt_reason.as_deref()
    }

    pub fn any_halted(&self) -> bool {
        self.0.values().any(|account| account.halt_reason.is_some())
    }

    /// Returns the shortest time for which a machine is worth renting, by the clouds' rules.
    pub fn shortest_rental(&self) -> Duration {
        let rules = self.0.values().map(CloudAccount::rules);
        rules.map(|rules| rules.boot.min(rules.expiry) / 3).max().unwrap_or_default()
    }

    /// Returns whether the host must list some cloud before it exits.
    pub fn requires_listing(&self) -> bool {
        self.0.values().any(|account| account.required_listing.is_some())
    }

    /// Returns whether a listing is under way, or one that is required is due.
    pub fn is_listing(&self, now: Timestamp) -> bool {
        self.0.values().any(|account| {
            account.listing_started.is_some()
                || account.required_listing.is_some_and(|required| required <= now)
        })
    }

    /// Returns each cloud whose last listing failed or was incomplete.
    pub fn listing_errors(&self) -> impl Iterator<Item = (&String, &ListingError)> {
        let accounts = self.0.iter();
        accounts.filter_map(|(cloud, account)| Some((cloud, &account.failures.as_ref()?.last)))
    }

    pub fn next_listing(&self) -> Option<Timestamp> {
        self.0.values().filter_map(CloudAccount::next_listing).min()
    }

    /// Starts the listings that are due, and returns their calls.
    pub fn start_due_listings(&mut self, now: Timestamp) -> Vec<CloudRequest> {
        let mut requests = Vec::new();
        for (cloud, account) in &mut self.0 {
            if account.next_listing().is_some_and(|due| due <= now) {
                account.listing_due = None;
                account.listing_started = Some(now);
                requests.push(CloudRequest {
                    cloud: cloud.clone(),
                    subject: Subject::Account,
                    call: CloudCall::List,
                });
            }
        }
        requests
    }
}

#[derive(Default)]
pub struct CloudAccount {
    rules: CloudRules,
    halt_reason: Option<String>,
    /// When the next listing is to be made. It waits for the one that is under way.
    listing_due: Option<Timestamp>,
    /// When the listing that is under way was asked for.
    listing_started: Option<Timestamp>,
    /// The host may not exit until it has made a listing at or after this time.
    required_listing: Option<Timestamp>,
    failures: Option<ListingFailures>,
}

/// The listings in a row that have failed or were incomplete.
struct ListingFailures {
    count: u32,
    last: ListingError,
}

#[derive(Debug, thiserror::Error)]
pub enum ListingError {
    #[error("{} could not be listed", .0.join(", "))]
    Gaps(Vec<String>),
    #[error(transparent)]
    Fault(Fault),
}

/// What the host has on a cloud, which decides how often the cloud is listed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Idle,
    Renting,
    /// An order got no answer, and only a listing can resolve it.
    SeekingOrder,
}

impl CloudAccount {
    pub fn rules(&self) -> CloudRules {
        self.rules
    }

    /// Changes the rules, and resumes renting if that had halted.
    pub fn open(&mut self, rules: CloudRules) {
        self.rules = rules;
        self.halt_reason = None;
    }

    pub fn halt(&mut self, reason: String) {
        self.halt_reason = Some(reason);
    }

    pub fn list_now(&mut self, now: Timestamp) {
        self.listing_due = Some(now);
    }

    /// Makes sure of a listing within the interval for a cloud that has rentals.
    pub fn list_soon(&mut self, now: Timestamp) {
        self.list_by(now + self.rules.poll * RENTING_INTERVAL);
    }

    /// Keeps the host from exiting until it has made a listing at or after `time`.
    pub fn require_listing(&mut self, time: Timestamp) {
        self.required_listing = self.required_listing.max(Some(time));
    }

    /// Records the outcome of the listing that is under way, and returns when it was asked for.
    pub fn end_listing(&mut self, listing: &Result<Listing, Fault>) -> Option<Timestamp> {
        let asked = self.listing_started.take()?;
        let error = match listing {
            Ok(Listing { gaps, .. }) if gaps.is_empty() => None,
            Ok(Listing { gaps, .. }) => Some(ListingError::Gaps(gaps.clone())),
            Err(fault) => Some(ListingError::Fault(fault.clone())),
        };
        let count = self.failures.as_ref().map_or(1, |failures| failures.count + 1);
        self.failures = error.map(|last| ListingFailures { count, last });
        if self.failures.is_none() || count >= LISTING_TRIES {
            self.required_listing.take_if(|required| *required <= asked);
        }
        Some(asked)
    }

    /// Schedules the listing that follows the one which was asked for at `asked`.
    pub fn schedule_listing(&mut self, activity: Activity, asked: Timestamp, now: Timestamp) {
        let is_required = self.required_listing.is_some();
        let interval = match activity {
            Activity::SeekingOrder => RETRY_INTERVAL,
            _ if is_required && self.failures.is_some() => RETRY_INTERVAL,
            Activity::Idle if !is_required => IDLE_INTERVAL,
            Activity::Idle | Activity::Renting => RENTING_INTERVAL,
        };
        self.list_by(now + self.rules.poll * interval);
        if let Some(required) = self.required_listing.filter(|required| *required > asked) {
            self.list_by(required);
        }
    }

    fn list_by(&mut self, latest: Timestamp) {
        self.listing_due = Some(self.listing_due.map_or(latest, |due| due.min(latest)));
    }

    fn next_listing(&self) -> Option<Timestamp> {
        self.listing_due.filter(|_| self.listing_started.is_none())
    }
}
