//! Holds the offers of each market. A cloud is searched only when a policy asks, and not too often.

mod cool_downs;
mod rate_limiter;
mod search;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use itertools::Itertools;

use self::{
    cool_downs::CoolDowns,
    rate_limiter::{Priority, RateLimiter},
    search::Search,
};
use super::{accounts::CloudAccounts, rentals::Rentals};
use crate::{
    Cause, CloudCall, CloudOffer, CloudRequest, CloudRules, Fault, MarketId, Needs, Offer, Query,
    Rental, RentalRequirements, Role, Subject, Timestamp, Traffic,
};

#[derive(Default)]
pub(crate) struct Markets {
    all: Vec<Market>,
    /// The rate limiter of each cloud that has been searched.
    rate_limiters: BTreeMap<String, RateLimiter>,
    /// Whether searches cost nothing, as in a simulation.
    are_searches_unlimited: bool,
    cool_downs: CoolDowns,
    /// The markets whose latest offer list has not been sent to the policy.
    dirty: BTreeSet<MarketId>,
    /// The longest minimum billing time of any suitable offer so far.
    longest_minimum: Duration,
}

#[derive(Default)]
struct Market {
    needs: Needs,
    requirements: RentalRequirements,
    /// The search on each cloud that has been asked for this market.
    searches: BTreeMap<String, Search>,
    /// The most that any job in this market has been expected to receive, and to send.
    traffic: Traffic,
    /// The most slots that any role in this market has had.
    slots: u32,
    /// The priority of the policy's next request.
    priority: Priority,
}

impl Markets {
    /// Returns the market of a role whose job is expected to have this traffic, and creates the
    /// market if it is new.
    pub fn register_role(
        &mut self,
        Role { needs, requirements, slots, .. }: &Role,
        traffic: Traffic,
    ) -> MarketId {
        let known =
            self.all.iter().position(|it| it.needs == *needs && it.requirements == *requirements);
        let index = known.unwrap_or_else(|| {
            self.all.push(Market {
                needs: needs.clone(),
                requirements: requirements.clone(),
                ..Market::default()
            });
            self.all.len() - 1
        });
        let market = &mut self.all[index];
        market.slots = market.slots.max(*slots);
        let most = &mut market.traffic;
        most.inbound = most.inbound.max(traffic.inbound);
        most.outbound = most.outbound.max(traffic.outbound);
        index as MarketId
    }

    pub fn ids(&self) -> impl Iterator<Item = MarketId> + use<> {
        0..self.all.len() as MarketId
    }

    /// Lifts the limits on searches, for a simulation whose clouds have no quota.
    pub fn allow_unlimited_searches(&mut self) {
        self.are_searches_unlimited = true;
    }

    /// Takes the markets whose latest offer list has not been sent to the policy.
    pub fn take_dirty(&mut self) -> BTreeSet<MarketId> {
        std::mem::take(&mut self.dirty)
    }

    pub fn mark_all_dirty(&mut self) {
        self.dirty = self.ids().collect();
    }

    /// Marks each market in which `cloud` has been searched to be sent to the policy again.
    pub(super) fn mark_cloud_dirty(&mut self, cloud: &str) {
        let markets = self.ids().zip(&self.all);
        let searched = markets.filter(|(_, market)| market.searches.contains_key(cloud));
        self.dirty.extend(searched.map(|(id, _)| id));
    }

    /// Lets a cloud's next search go out at once, since its rules or key may have changed.
    pub(super) fn retry_searches(&mut self, cloud: &str) {
        for search in self.all.iter_mut().filter_map(|market| market.searches.get_mut(cloud)) {
            search.retry();
        }
        if let Some(limiter) = self.rate_limiters.get_mut(cloud) {
            limiter.retry_now();
        }
    }

    /// Exempts the next search of these markets from every limit but the shortest gap.
    pub fn expedite(&mut self, ids: &[MarketId]) {
        self.update_each(ids, |market| market.priority = Priority::Immediate);
    }

    /// Makes the next search of these markets urgent, as a failed order suggests stale offers.
    pub fn record_failed_order(&mut self, ids: &[MarketId]) {
        self.update_each(ids, |market| market.priority = market.priority.max(Priority::Urgent));
    }

    /// Ends the backoff of these markets, since a job of theirs has been given a machine.
    pub fn record_order(&mut self, ids: &[MarketId]) {
        self.update_each(ids, |market| market.searches.values_mut().for_each(Search::record_order));
    }

    fn update_each(&mut self, ids: &[MarketId], change: impl Fn(&mut Market)) {
        for &id in ids {
            if let Some(market) = self.all.get_mut(id as usize) {
                change(market);
            }
        }
    }

    /// Returns a message for the user if one of a market's clouds refuses searches for now.
    pub fn why_paused(&self, id: MarketId) -> Option<String> {
        let mut clouds = self.all.get(id as usize)?.searches.keys();
        clouds.find_map(|cloud| Some(format!("{cloud}: {}", self.pause_of(cloud)?)))
    }

    fn pause_of(&self, cloud: &str) -> Option<String> {
        Some(format!("searches are paused: {}", self.rate_limiters.get(cloud)?.pause_reason()?))
    }

    /// Hides an offer that has failed for `span`.
    pub(super) fn hide_offer(
        &mut self,
        cloud_offer: &CloudOffer,
        cause: Cause,
        now: Timestamp,
        span: Duration,
    ) {
        self.cool_downs.start(cloud_offer, cause, now, span);
        self.mark_cloud_dirty(&cloud_offer.cloud);
    }

    pub(super) fn longest_minimum(&self) -> Duration {
        self.longest_minimum
    }

    pub(super) fn next_wake(&self) -> Option<Timestamp> {
        let searches = self.all.iter().flat_map(|market| &market.searches);
        let due =
            searches.filter_map(|(cloud, search)| search.next_wake(self.rate_limiters.get(cloud)?));
        due.chain(self.cool_downs.next_end()).min()
    }

    /// Returns the searches to send now. Other requests that are due get the known offers.
    pub(super) fn start_due_searches(&mut self, now: Timestamp) -> Vec<CloudRequest> {
        // An offer is announced when its cool-down ends, because a policy that waits for a cheaper
        // offer may not search again for an hour.
        for cloud in self.cool_downs.remove_ended(now) {
            self.mark_cloud_dirty(&cloud);
        }
        let mut searches = Vec::new();
        for (id, market) in self.ids().zip(&mut self.all) {
            searches.extend(market.searches.iter_mut().map(|(cloud, search)| (id, cloud, search)));
        }
        // Among equals the market that has waited longest goes first, so that none is starved.
        searches.sort_by_key(|(_, _, search)| (Reverse(search.priority()), search.replied));
        let mut requests = Vec::new();
        for (id, cloud, search) in searches {
            let Some(limiter) = self.rate_limiters.get_mut(cloud) else { continue };
            let is_sent = search.send_if_due(limiter, now);
            if is_sent {
                requests.push(CloudRequest {
                    cloud: cloud.clone(),
                    subject: Subject::Market(id),
                    call: CloudCall::Offers(search.query.clone()),
                });
                continue;
            }
            let is_answered = search.answer_if_due(now);
            if is_answered {
                self.dirty.insert(id);
            }
        }
        requests
    }

    pub(super) fn searched(
        &mut self,
        id: MarketId,
        cloud: &str,
        offers: Result<Vec<Offer>, Fault>,
        now: Timestamp,
    ) {
        let market = self.all.get_mut(id as usize);
        let Some(search) = market.and_then(|market| market.searches.get_mut(cloud)) else { return };
        let Some(limiter) = self.rate_limiters.get_mut(cloud) else { return };
        limiter.record_reply(offers.as_ref().err(), now);
        search.record_reply(offers, limiter, now);
        let minimums = search.suitable_offers().map(|offer| offer.minimum);
        self.longest_minimum = minimums.fold(self.longest_minimum, Duration::max);
        self.cool_downs.remove_ended(now);
        self.dirty.insert(id);
    }

    /// Requests a search of a market on each of its clouds, and returns whether the market exists.
    pub(super) fn request_search(
        &mut self,
        id: MarketId,
        accounts: &CloudAccounts,
        now: Timestamp,
    ) -> bool {
        let Some(market) = self.all.get_mut(id as usize) else { return false };
        let priority = std::mem::take(&mut market.priority);
        let Market { needs, requirements, searches, traffic, slots, .. } = market;
        let open = requirements.clouds.iter().filter(|cloud| accounts.halt_reason(cloud).is_none());
        for cloud in open {
            let Some(rules) = accounts.rules(cloud) else { continue };
            let search = searches.entry(cloud.clone()).or_default();
            search.query = Query::new(needs, requirements, &rules).with_traffic(*traffic);
            search.query.machines = *slots;
            let limiter = self.rate_limiters.entry(cloud.clone()).or_default();
            limiter.poll = rules.poll;
            limiter.is_unlimited = self.are_searches_unlimited;
            search.request(priority, limiter, now);
        }
        true
    }

    /// Returns a market's available offers and their time, once each searched cloud has answered.
    pub(super) fn offer_list(
        &self,
        id: MarketId,
        accounts: &CloudAccounts,
        rentals: &Rentals,
        now: Timestamp,
    ) -> Option<(Vec<CloudOffer>, Timestamp)> {
        let searches = &self.all.get(id as usize)?.searches;
        let at = searches.values().map(|search| search.answered).min()??;
        let open = searches.iter().filter(|(cloud, _)| accounts.halt_reason(cloud).is_none());
        let cloud_offers = open.flat_map(|(cloud, search)| {
            let available = search.suitable_offers().filter(move |offer| {
                !self.cool_downs.hides(cloud, offer, now) && !is_rented(rentals, cloud, offer)
            });
            available.map(|offer| CloudOffer { cloud: cloud.clone(), offer: offer.clone() })
        });
        Some((cloud_offers.collect(), at))
    }

    /// Returns whether a rental on a cloud with these rules meets a market's requirements.
    pub(super) fn suits(&self, id: MarketId, rental: &Rental, rules: &CloudRules) -> bool {
        let Some(Market { needs, requirements, .. }) = self.all.get(id as usize) else {
            return false;
        };
        requirements.clouds.contains(&rental.cloud_offer.cloud)
            && requirements.image == rental.image
            && requirements.max_price.is_none_or(|cap| rental.price <= cap)
            && Query::new(needs, requirements, rules).objection(&rental.cloud_offer.offer).is_none()
    }

    /// Explains for each of a market's clouds why it has no available offer.
    pub(super) fn explain_lack_of_offers(
        &self,
        id: MarketId,
        accounts: &CloudAccounts,
    ) -> Option<String> {
        let describe = |(cloud, search): (&String, &Search)| {
            let halt = accounts.halt_reason(cloud).map(str::to_owned);
            let why = halt.or_else(|| self.pause_of(cloud)).unwrap_or_else(|| search.explain());
            format!("{cloud}: {why}")
        };
        Some(self.all.get(id as usize)?.searches.iter().map(describe).join("; "))
    }

    /// Returns whether some offer meets a market's requirements, even if it is unavailable just
    /// now, or one of the market's clouds has yet to answer.
    pub(super) fn has_match(&self, id: MarketId) -> bool {
        let Some(market) = self.all.get(id as usize) else { return false };
        let mut searches = market.searches.values();
        searches.any(|search| search.is_undecided() || search.suitable_offers().next().is_some())
    }
}

/// Returns whether an offer is of one particular machine, which a live rental has already.
fn is_rented(rentals: &Rentals, cloud: &str, offer: &Offer) -> bool {
    let has_unit = |rental: &Rental| rental.cloud_offer.offer.unit == offer.unit;
    offer.unit.is_some() && rentals.live_records_on(cloud).any(has_unit)
}
