//! What is on offer. A cloud is searched only when a policy asks, and not too often.

mod pacer;
mod search;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use itertools::Itertools;

use self::{
    pacer::{Pacer, Priority},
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
    /// By cloud, from the first time that it is searched.
    pacers: BTreeMap<String, Pacer>,
    /// Whether searches cost nothing, as in a simulation.
    pub are_searches_unlimited: bool,
    /// What has failed lately, by cloud, and until when its offers are hidden.
    shunned: BTreeMap<(String, Failed), Timestamp>,
    /// The markets whose stock the policy has not been told.
    pub untold: BTreeSet<MarketId>,
    /// The most that any offer has billed at least.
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
    /// By cloud, from the first time that it is searched.
    searches: BTreeMap<String, Search>,
    /// The most that any of its jobs has been expected to receive, and to send.
    traffic: Traffic,
    /// The most slots that any of its roles has had.
    slots: u32,
    /// The priority of the policy's next request.
    priority: Priority,
}

impl Markets {
    /// The market of a role, whose job is expected to have this traffic.
    pub fn of(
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

    /// Has the policy told again of each market in which `cloud` has been searched.
    pub(super) fn restock(&mut self, cloud: &str) {
        let markets = self.ids().zip(&self.all);
        let searched = markets.filter(|(_, market)| market.searches.contains_key(cloud));
        self.untold.extend(searched.map(|(id, _)| id));
    }

    /// Lets a cloud's next search go out at once, since its rules or key may have changed.
    pub(super) fn forget(&mut self, cloud: &str) {
        let searches = self.all.iter_mut().filter_map(|market| market.searches.get_mut(cloud));
        searches.for_each(Search::retry);
        self.pacers.get_mut(cloud).into_iter().for_each(Pacer::retry_now);
    }

    /// Exempts the next search of these markets from every limit but the shortest gap.
    pub fn expedite(&mut self, ids: &[MarketId]) {
        self.each_of(ids, |market| market.priority = Priority::Immediate);
    }

    /// An order has failed, so the known offers of these markets may be out of date.
    pub fn record_failed_order(&mut self, ids: &[MarketId]) {
        self.each_of(ids, |market| market.priority = market.priority.max(Priority::Urgent));
    }

    /// Ends the backoff of these markets, since a job of theirs has been given a machine.
    pub fn record_order(&mut self, ids: &[MarketId]) {
        self.each_of(ids, |market| market.searches.values_mut().for_each(Search::record_order));
    }

    fn each_of(&mut self, ids: &[MarketId], change: impl Fn(&mut Market)) {
        for &id in ids {
            self.all.get_mut(id as usize).into_iter().for_each(&change);
        }
    }

    /// What a user should know if one of a market's clouds refuses to be searched for now.
    pub fn why_paused(&self, id: MarketId) -> Option<String> {
        let mut clouds = self.all.get(id as usize)?.searches.keys();
        clouds.find_map(|cloud| Some(format!("{cloud}: {}", self.pause_of(cloud)?)))
    }

    fn pause_of(&self, cloud: &str) -> Option<String> {
        Some(format!("searches are paused: {}", self.pacers.get(cloud)?.pause_reason()?))
    }

    /// Hides an offer for `span`, and with it those of its cloud that are hidden already.
    /// Otherwise a long run of failures would come back to its start, and never try the rest.
    ///
    /// A machine that failed is hidden under all of its offers. One that was only unavailable is
    /// not, because it may still be rented on demand when a bid for it loses.
    pub(super) fn shun(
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
        self.shunned.retain(|_, until| *until > now);
        self.shunned.insert((cloud_offer.cloud.clone(), failed), now);
        let of_cloud =
            self.shunned.iter_mut().filter(|((cloud, _), _)| *cloud == cloud_offer.cloud);
        of_cloud.for_each(|(_, until)| *until = now + span);
        self.restock(&cloud_offer.cloud);
    }

    fn is_shunned(&self, cloud: &str, offer: &Offer, now: Timestamp) -> bool {
        let is_hidden = |failed| {
            self.shunned.get(&(cloud.to_owned(), failed)).is_some_and(|until| *until > now)
        };
        is_hidden(Failed::Offer(offer.id.clone()))
            || offer.unit.clone().map(Failed::Unit).is_some_and(is_hidden)
    }

    pub(super) fn next_search(&self) -> Option<Timestamp> {
        let searches = self.all.iter().flat_map(|market| &market.searches);
        let due = searches.filter_map(|(cloud, search)| search.next_wake(self.pacers.get(cloud)?));
        due.chain(self.shunned.values().copied()).min()
    }

    /// The searches to send now. Other requests that are due are answered with the known offers.
    pub(super) fn due_searches(&mut self, now: Timestamp) -> Vec<CloudRequest> {
        // A policy that waits for a cheaper offer may not search again for an hour.
        for ((cloud, _), _) in self.shunned.extract_if(.., |_, until| *until <= now).collect_vec() {
            self.restock(&cloud);
        }
        let mut searches = Vec::new();
        for (id, market) in self.ids().zip(&mut self.all) {
            searches.extend(market.searches.iter_mut().map(|(cloud, search)| (id, cloud, search)));
        }
        // Among equals the market that has waited longest goes first, so that none is starved.
        searches.sort_by_key(|(_, _, search)| (Reverse(search.priority()), search.replied));
        let mut requests = Vec::new();
        for (id, cloud, search) in searches {
            if self.pacers.get_mut(cloud).is_some_and(|pacer| search.send_if_due(pacer, now)) {
                let (cloud, call) = (cloud.clone(), CloudCall::Offers(search.query.clone()));
                requests.push(CloudRequest { cloud, subject: Subject::Market(id), call });
            } else if search.answer_if_due(now) {
                self.untold.insert(id);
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
        let Some(pacer) = self.pacers.get_mut(cloud) else { return };
        pacer.record_reply(offers.as_ref().err(), now);
        search.record_reply(offers, pacer, now);
        let suitable = search.offers.iter().filter(|offer| search.query.objection(offer).is_none());
        let minimums = suitable.map(|offer| offer.minimum);
        self.longest_minimum = minimums.fold(self.longest_minimum, Duration::max);
        self.shunned.retain(|_, until| *until > now);
        self.untold.insert(id);
    }
}

impl Provisioner {
    /// Says whether there is such a market.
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
            let pacer = self.markets.pacers.entry(cloud.clone()).or_default();
            pacer.poll = account.rules.poll;
            pacer.is_unlimited = self.markets.are_searches_unlimited;
            search.request(priority, pacer, self.now);
        }
        true
    }

    /// A market's lots and their time, once each cloud that is being searched has answered.
    pub fn stock(&self, id: MarketId) -> Option<(Vec<CloudOffer>, Timestamp)> {
        let searches = &self.markets.all.get(id as usize)?.searches;
        let at = searches.values().map(|search| search.answered).min()??;
        let open = searches.iter().filter(|(cloud, _)| self.halted(cloud).is_none());
        let cloud_offers = open.flat_map(|(cloud, search)| {
            let offers = search.offers.iter().filter(|offer| {
                search.query.objection(offer).is_none() && self.is_to_be_had(cloud, offer)
            });
            offers.map(|offer| CloudOffer { cloud: cloud.clone(), offer: offer.clone() })
        });
        Some((cloud_offers.collect(), at))
    }

    /// Whether a rental meets a market's terms.
    pub fn suits(&self, rental: &Rental, id: MarketId) -> bool {
        let (Some(Market { needs, requirements, .. }), Some(rules)) =
            (self.markets.all.get(id as usize), self.rules(&rental.cloud_offer.cloud))
        else {
            return false;
        };
        requirements.clouds.contains(&rental.cloud_offer.cloud)
            && requirements.image == rental.image
            && requirements.max_price.is_none_or(|cap| rental.price <= cap)
            && Query::new(needs, requirements, &rules)
                .objection(&rental.cloud_offer.offer)
                .is_none()
    }

    /// Why a market that has been searched has no lots, if it has none.
    pub fn why_no_offers(&self, id: MarketId) -> Option<String> {
        self.stock(id).filter(|(cloud_offers, _)| cloud_offers.is_empty())?;
        let describe = |(cloud, search): (&String, &Search)| {
            let why = (self.halted(cloud).map(str::to_owned))
                .or_else(|| self.markets.pause_of(cloud))
                .or_else(|| search.fault.as_ref().map(Fault::to_string))
                .unwrap_or_else(|| match search.is_undecided() {
                    true => "its search waits its turn, to spare the provider's quota".into(),
                    false => search.query.explain(&search.offers),
                });
            format!("{cloud}: {why}")
        };
        Some(self.markets.all.get(id as usize)?.searches.iter().map(describe).join("; "))
    }

    /// Whether some offer meets a market's terms, even if it cannot be had just now, or one of its
    /// clouds has yet to say.
    pub fn has_match(&self, id: MarketId) -> bool {
        let mut searches = self.markets.all.get(id as usize).into_iter().flat_map(|m| &m.searches);
        searches.any(|(_, search)| {
            search.is_undecided()
                || search.offers.iter().any(|offer| search.query.objection(offer).is_none())
        })
    }

    fn is_to_be_had(&self, cloud: &str, offer: &Offer) -> bool {
        let uses_it_up = |Rental { cloud_offer, .. }: &Rental| {
            cloud_offer.cloud == cloud
                && offer.unit.is_some()
                && cloud_offer.offer.unit == offer.unit
        };
        !self.markets.is_shunned(cloud, offer, self.now) && !self.live().any(uses_it_up)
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
                markets.is_shunned(&cloud_offer.cloud, &cloud_offer.offer, at(seconds))
            })
        };

        let (mut markets, span) = (Markets::default(), Duration::from_secs(10));
        for (cloud_offer, seconds) in cloud_offers.iter().zip([0, 0, 8, 16]) {
            markets.shun(cloud_offer, Cause::Failed, at(seconds), span);
        }
        assert_eq!(hidden(&markets, 25), [false, true, true, true]);
        assert_eq!(hidden(&markets, 26), [false; 4]);

        markets.shun(&cloud_offers[3], Cause::Failed, at(30), span);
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
            markets.shun(&cloud_offer, cause, Timestamp(0), Duration::from_secs(10));
            offers.each_ref().map(|offer| markets.is_shunned("sky", offer, Timestamp(1)))
        };
        assert_eq!(hidden_after(Cause::Failed), [true, true, false]);
        assert_eq!(hidden_after(Cause::Unavailable), [true, false, false]);
    }
}
