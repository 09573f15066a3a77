//! Caches each market's offers, tracks its searches, and chooses among the offers.

use std::{cmp::Ordering, collections::BTreeMap, rc::Rc};

use super::{Job, Lot, MINUTE, MarketId, Order, Stock};
use crate::Timestamp;

/// A search that has had no answer for this long is requested again.
const SEARCH_RETRY: u64 = MINUTE;

#[derive(Debug, Default)]
pub(super) struct OfferLists(BTreeMap<MarketId, OfferList>);

#[derive(Debug, Default)]
struct OfferList {
    lots: Rc<[Lot]>,
    /// When a search was last answered, as the host reports it.
    answered_at: Option<Timestamp>,
    /// When the offers were last refreshed.
    refreshed_at: Option<Timestamp>,
    search: Option<Search>,
}

/// A search that has not been answered yet.
#[derive(Debug)]
struct Search {
    first_request: Timestamp,
    last_request: Timestamp,
}

/// What the caller must do for a search.
pub(super) struct SearchStep {
    pub must_request: bool,
    pub retry_at: Timestamp,
}

impl OfferLists {
    pub fn lots(&self, market: MarketId) -> Option<Rc<[Lot]>> {
        let list = self.0.get(&market)?;
        list.refreshed_at.map(|_| list.lots.clone())
    }

    pub fn refreshed_at(&self, market: MarketId) -> Option<Timestamp> {
        self.0.get(&market)?.refreshed_at
    }

    pub fn searching_since(&self, market: MarketId) -> Option<Timestamp> {
        Some(self.0.get(&market)?.search.as_ref()?.first_request)
    }

    /// Begins a search of a market, or continues the one that is unanswered.
    pub fn search(&mut self, market: MarketId, now: Timestamp) -> SearchStep {
        let search = &mut self.0.entry(market).or_default().search;
        let must_request =
            search.as_ref().is_none_or(|search| now >= search.last_request + SEARCH_RETRY);
        let search = search.get_or_insert(Search { first_request: now, last_request: now });
        if must_request {
            search.last_request = now;
        }
        SearchStep { must_request, retry_at: search.last_request + SEARCH_RETRY }
    }

    /// Stores an offer list that the host has sent.
    pub fn update(&mut self, Stock { market, lots, at }: Stock, now: Timestamp) {
        let list = self.0.entry(market).or_default();
        // The host also sends an offer list when it hides an offer, which answers no search. But a
        // halted cloud keeps `at` from advancing, so a repeated search accepts any list.
        let is_newer = list.answered_at < Some(at);
        list.answered_at = Some(at);
        let answered =
            list.search.take_if(|search| is_newer || search.first_request < search.last_request);
        // An answer counts as fresh from now, however long it took, since nothing newer is
        // available.
        list.refreshed_at = list.refreshed_at.max(Some(answered.map_or(at, |_| now)));
        list.lots = lots.into();
    }

    /// Returns the markets whose lists have this offer.
    pub fn markets_with(&self, lot: &Lot) -> Vec<MarketId> {
        let is_same = |other: &Lot| other.offer.id == lot.offer.id && other.cloud == lot.cloud;
        let lists = self.0.iter().filter(|(_, list)| list.lots.iter().any(is_same));
        lists.map(|(&market, _)| market).collect()
    }

    /// Removes the offers that renting `lot` makes unavailable.
    pub fn remove_excluded_by(&mut self, lot: &Lot) {
        for list in self.0.values_mut() {
            if list.lots.iter().any(|other| lot.excludes(other)) {
                list.lots =
                    list.lots.iter().filter(|other| !lot.excludes(other)).cloned().collect();
            }
        }
    }

    /// Implements [`Marketplace::choose`](super::Marketplace::choose). `rented_in` is the cloud of
    /// the rentals that the job has already.
    pub fn choose<K: PartialOrd>(
        &self,
        job: &Job,
        slots: &[u32],
        rented_in: Option<&str>,
        rank: impl Fn(u32, &Lot) -> Option<K>,
    ) -> Result<Vec<Order>, u32> {
        let Some(&first) = slots.first() else { return Ok(Vec::new()) };
        let ranked = |slot| {
            let lots = job.part(slot).and_then(|(_, market, _)| self.0.get(&market));
            let lots = lots.into_iter().flat_map(|list| list.lots.iter());
            let mut lots: Vec<_> = lots.filter_map(|lot| Some((rank(slot, lot)?, lot))).collect();
            lots.sort_by(|a, b| a.0.partial_cmp(&b.0).unwrap_or(Ordering::Equal));
            lots.into_iter().map(|(_, lot)| lot)
        };
        let within = |cloud: Option<&str>| {
            slots.iter().try_fold(Vec::<Order>::new(), |mut orders, &slot| {
                let lot = ranked(slot).find(|lot| {
                    cloud.is_none_or(|cloud| cloud == lot.cloud)
                        && !orders.iter().any(|order| order.lot.excludes(lot))
                });
                orders.push(Order::new(lot.ok_or(slot)?, [slot]));
                Ok(orders)
            })
        };
        if !job.needs_peers() {
            return within(None);
        }
        if rented_in.is_some() {
            return within(rented_in);
        }
        let mut tried = Vec::new();
        let mut outcome = Err(first);
        for cloud in ranked(first).map(|lot| lot.cloud.as_str()) {
            if outcome.is_err() && !tried.contains(&cloud) {
                tried.push(cloud);
                outcome = within(Some(cloud));
            }
        }
        outcome
    }
}
