//! Holds the offers of each market. A cloud is searched only when a policy asks, and not too often.

mod rate_limiter;
mod search;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use itertools::Itertools;

use self::{
    rate_limiter::{Priority, RateLimiter},
    search::Search,
};
use super::Provisioner;
use crate::{
    Cause, CloudCall, CloudOffer, CloudRequest, Fault, MarketId, Needs, Offer, Query, Rental,
    RentalRequirements, Role, Subject, Timestamp, Traffic,
};

#[derive(Default)]
pub(crate) struct Markets {
    all: Vec<Market>,
    /// The rate limiter of each cloud that has been searched.
    rate_limiters: BTreeMap<String, RateLimiter>,
    /// Whether searches cost nothing, as in a simulation.
    pub are_searches_unlimited: bool,
    /// The offers and machines that have failed lately, by cloud, and until when each is hidden.
    cool_downs: BTreeMap<(String, Failed), Timestamp>,
    /// The markets whose latest offer list has not been sent to the policy.
    pub dirty: BTreeSet<MarketId>,
    /// The longest minimum billing time of any suitable offer so far.
    pub longest_minimum: Duration,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Failed {
    /// The offer with this id.
    Offer(String),
    /// The physical machine with this name, which may be offered both as spot and on demand.
    Unit(String),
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
            self.all.iter().position(|m| m.needs == *needs && m.requirements == *requirements);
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

    /// Hides an offer for `span`, and extends the cool-down of the cloud's other hidden offers to
    /// match. Otherwise a long run of failures would return to the first offers, and never try the
    /// rest.
    ///
    /// A machine that failed is hidden under all of its offers. One that was only unavailable is
    /// not, because it may still be rented on demand when a bid for it loses.
    pub(super) fn cool_down(
        &mut self,
        cloud_offer: &CloudOffer,
        cause: Cause,
        now: Timestamp,
        span: Duration,
    ) {
        let failed = match &cloud_offer.offer.unit {
            Some(unit) if cause == Cause::Failed => Failed::Unit(unit.clone()),
            _ => Failed::Offer(cloud_offer.offer.id.clone()),
        };
        self.cool_downs.retain(|_, until| *until > now);
        self.cool_downs.insert((cloud_offer.cloud.clone(), failed), now);
        for ((cloud, _), until) in &mut self.cool_downs {
            if *cloud == cloud_offer.cloud {
                *until = now + span;
            }
        }
        self.mark_cloud_dirty(&cloud_offer.cloud);
    }

    fn is_cooling_down(&self, cloud: &str, offer: &Offer, now: Timestamp) -> bool {
        let is_hidden = |failed| {
            self.cool_downs.get(&(cloud.to_owned(), failed)).is_some_and(|until| *until > now)
        };
        is_hidden(Failed::Offer(offer.id.clone()))
            || offer.unit.clone().map(Failed::Unit).is_some_and(is_hidden)
    }

    pub(super) fn next_search(&self) -> Option<Timestamp> {
        let searches = self.all.iter().flat_map(|market| &market.searches);
        let due =
            searches.filter_map(|(cloud, search)| search.next_wake(self.rate_limiters.get(cloud)?));
        due.chain(self.cool_downs.values().copied()).min()
    }

    /// Returns the searches to send now. Other requests that are due get the known offers.
    pub(super) fn due_searches(&mut self, now: Timestamp) -> Vec<CloudRequest> {
        // An offer is announced when its cool-down ends, because a policy that waits for a cheaper
        // offer may not search again for an hour.
        for ((cloud, _), _) in
            self.cool_downs.extract_if(.., |_, until| *until <= now).collect_vec()
        {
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
            let is_sent = self
                .rate_limiters
                .get_mut(cloud)
                .is_some_and(|limiter| search.send_if_due(limiter, now));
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
        let suitable = search.offers.iter().filter(|offer| search.query.objection(offer).is_none());
        let minimums = suitable.map(|offer| offer.minimum);
        self.longest_minimum = minimums.fold(self.longest_minimum, Duration::max);
        self.cool_downs.retain(|_, until| *until > now);
        self.dirty.insert(id);
    }
}

impl Provisioner {
    /// Requests a search of a market on each of its clouds, and returns whether the market exists.
    pub fn search(&mut self, id: MarketId) -> bool {
        let Some(market) = self.markets.all.get_mut(id as usize) else { return false };
        let priority = std::mem::take(&mut market.priority);
        let Market { needs, requirements, searches, traffic, slots, .. } = market;
        let accounts =
            requirements.clouds.iter().filter_map(|name| self.accounts.get_key_value(name));
        for (cloud, account) in accounts.filter(|(_, account)| account.halted.is_none()) {
            let search = searches.entry(cloud.clone()).or_default();
            search.query = Query::new(needs, requirements, &account.rules).with_traffic(*traffic);
            search.query.machines = *slots;
            let limiter = self.markets.rate_limiters.entry(cloud.clone()).or_default();
            limiter.poll = account.rules.poll;
            limiter.is_unlimited = self.markets.are_searches_unlimited;
            search.request(priority, limiter, self.now);
        }
        true
    }

    /// Returns a market's available offers and their time, once each searched cloud has answered.
    pub fn offer_list(&self, id: MarketId) -> Option<(Vec<CloudOffer>, Timestamp)> {
        let searches = &self.markets.all.get(id as usize)?.searches;
        let at = searches.values().map(|search| search.answered).min()??;
        let open = searches.iter().filter(|(cloud, _)| self.halted(cloud).is_none());
        let cloud_offers = open.flat_map(|(cloud, search)| {
            let offers = search.offers.iter().filter(|offer| {
                search.query.objection(offer).is_none() && self.is_available(cloud, offer)
            });
            offers.map(|offer| CloudOffer { cloud: cloud.clone(), offer: offer.clone() })
        });
        Some((cloud_offers.collect(), at))
    }

    /// Returns whether a rental meets a market's requirements.
    pub fn suits(&self, rental: &Rental, id: MarketId) -> bool {
        let Some(Market { needs, requirements, .. }) = self.markets.all.get(id as usize) else {
            return false;
        };
        let Some(rules) = self.rules(&rental.cloud_offer.cloud) else { return false };
        requirements.clouds.contains(&rental.cloud_offer.cloud)
            && requirements.image == rental.image
            && requirements.max_price.is_none_or(|cap| rental.price <= cap)
            && Query::new(needs, requirements, &rules)
                .objection(&rental.cloud_offer.offer)
                .is_none()
    }

    /// Returns an explanation if a market has been searched and has no available offer.
    pub fn why_no_offers(&self, id: MarketId) -> Option<String> {
        self.offer_list(id).filter(|(cloud_offers, _)| cloud_offers.is_empty())?;
        let describe = |(cloud, search): (&String, &Search)| {
            let why = (self.halted(cloud).map(str::to_owned))
                .or_else(|| self.markets.pause_of(cloud))
                .or_else(|| search.fault.as_ref().map(Fault::to_string))
                .unwrap_or_else(|| {
                    if search.is_undecided() {
                        "its search is delayed, to stay within the provider's quota".into()
                    } else {
                        search.query.explain(&search.offers)
                    }
                });
            format!("{cloud}: {why}")
        };
        Some(self.markets.all.get(id as usize)?.searches.iter().map(describe).join("; "))
    }

    /// Returns whether some offer meets a market's requirements, even if it is unavailable just
    /// now, or one of the market's clouds has yet to answer.
    pub fn has_match(&self, id: MarketId) -> bool {
        let mut searches = self.markets.all.get(id as usize).into_iter().flat_map(|m| &m.searches);
        searches.any(|(_, search)| {
            search.is_undecided()
                || search.offers.iter().any(|offer| search.query.objection(offer).is_none())
        })
    }

    fn is_available(&self, cloud: &str, offer: &Offer) -> bool {
        let uses_it_up = |Rental { cloud_offer, .. }: &Rental| {
            cloud_offer.cloud == cloud
                && offer.unit.is_some()
                && cloud_offer.offer.unit == offer.unit
        };
        !self.markets.is_cooling_down(cloud, offer, self.now) && !self.live().any(uses_it_up)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failed_offers_stay_hidden_while_their_cloud_goes_on_failing() {
        let at = |seconds| Timestamp(0) + Duration::from_secs(seconds);
        let cloud_offer = |cloud: &str, id: &str| CloudOffer {
            cloud: cloud.into(),
            offer: Offer { id: id.into(), ..Offer::default() },
        };
        let cloud_offers = [
            cloud_offer("other", "a"),
            cloud_offer("sky", "a"),
            cloud_offer("sky", "b"),
            cloud_offer("sky", "c"),
        ];
        let hidden = |markets: &Markets, seconds| {
            cloud_offers.each_ref().map(|cloud_offer| {
                markets.is_cooling_down(&cloud_offer.cloud, &cloud_offer.offer, at(seconds))
            })
        };

        let mut markets = Markets::default();
        let span = Duration::from_secs(10);
        for (cloud_offer, seconds) in cloud_offers.iter().zip([0, 0, 8, 16]) {
            markets.cool_down(cloud_offer, Cause::Failed, at(seconds), span);
        }
        assert_eq!(hidden(&markets, 25), [false, true, true, true]);
        assert_eq!(hidden(&markets, 26), [false; 4]);

        markets.cool_down(&cloud_offers[3], Cause::Failed, at(30), span);
        assert_eq!(hidden(&markets, 30), [false, false, false, true]);
    }

    #[test]
    fn a_machine_that_failed_as_spot_is_not_rented_again_on_demand() {
        let offer = |id: &str, unit: &str| Offer {
            id: id.into(),
            unit: Some(unit.into()),
            ..Offer::default()
        };
        let offers = [offer("7-spot", "7"), offer("7", "7"), offer("8", "8")];
        let hidden_after = |cause| {
            let mut markets = Markets::default();
            let cloud_offer = CloudOffer { cloud: "sky".into(), offer: offers[0].clone() };
            markets.cool_down(&cloud_offer, cause, Timestamp(0), Duration::from_secs(10));
            offers.each_ref().map(|offer| markets.is_cooling_down("sky", offer, Timestamp(1)))
        };
        assert_eq!(hidden_after(Cause::Failed), [true, true, false]);
        assert_eq!(hidden_after(Cause::Unavailable), [true, false, false]);
    }
}
