//! Renting for a gang, whose machines do no work until it has them all.

use std::cmp::Ordering;

use super::{Allowance, HOUR, Job, Lot, MarketId, Marketplace, Order, brief};
use crate::Timestamp;

/// The state of a queued gang that has some of its rentals, but not all.
#[derive(Clone, Copy, Debug)]
pub(super) enum Stuck {
    Since(Timestamp),
    CoolsDownUntil(Timestamp),
}

impl Marketplace {
    /// Returns whether the offers of these slots' markets are all [fresh](Self::fresh_lots), and
    /// starts a search of each market whose offers are not.
    pub fn refresh(&mut self, job: &Job, slots: &[u32], max_age: u64) -> bool {
        let markets = job.markets_of(slots).into_iter();
        markets.filter(|&market| self.fresh_lots(market, max_age).is_none()).count() == 0
    }

    /// Returns whether a search for these slots would be wasted, because `allowance` prevents
    /// renting until a rental ends. Providers rate-limit searches, so call this before
    /// [`refresh`](Self::refresh).
    ///
    /// `orders` are the least that would do, chosen from the [last lots](Self::last_lots); pass
    /// `None` if those are not enough. Where a cheaper or larger machine would help, this still
    /// lets a search through after each rental's end and once an hour.
    pub fn is_blocked_by_limits(
        &mut self,
        job: &Job,
        slots: &[u32],
        orders: Option<&[Order]>,
        allowance: Allowance,
    ) -> bool {
        let stocked = job.markets_of(slots).into_iter().map(|market| self.stocked_at(market));
        let Some(oldest) = stocked.min().flatten() else { return false };
        if self.rentals.is_empty() {
            return false;
        }
        if allowance.machines == 0 {
            return true;
        }
        let is_recent = Some(oldest) >= self.last_end && self.now < oldest + HOUR;
        let is_blocked = is_recent && orders.is_some_and(|orders| !allowance.covers(orders));
        if is_blocked {
            self.wake_at(oldest + HOUR);
        }
        is_blocked
    }

    /// Chooses a machine for each slot: of the [cached offers](Self::last_lots) that `rank`
    /// accepts, the one that it ranks lowest. No unit is taken twice, and peers stay in one cloud.
    /// The error is a slot for which no offer is left.
    pub fn choose<K: PartialOrd>(
        &self,
        job: &Job,
        slots: &[u32],
        rank: impl Fn(u32, &Lot) -> Option<K>,
    ) -> Result<Vec<Order>, u32> {
        let Some(&first) = slots.first() else { return Ok(Vec::new()) };
        let ranked = |slot| {
            let lots = job.part(slot).and_then(|(_, market, _)| self.offer_caches.get(&market));
            let lots = lots.into_iter().flat_map(|cache| cache.lots.iter());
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
        if let Some(rental) = self.rentals_of(job.id).next() {
            return within(Some(&rental.lot.cloud));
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

    /// Releases the rentals of a gang that stays incomplete. Call this whenever a job lacks a
    /// machine that it needs in order to start. If the job has held other rentals in that state for
    /// the timeout `patience`, they are released, and for as long again this returns a reason to
    /// wait. A failed order does not restart the timeout.
    pub fn rest_if_stuck(&mut self, job: &Job, patience: u64) -> Option<String> {
        let now = self.now;
        let has_rentals = self.rentals_of(job.id).next().is_some();
        let messages = self.messages.entry(job.id).or_default();
        messages.stuck = match messages.stuck {
            _ if job.started.is_some() => None,
            Some(Stuck::CoolsDownUntil(until)) if now < until => messages.stuck,
            _ if !has_rentals => None,
            Some(Stuck::Since(since)) if now >= since + patience => {
                Some(Stuck::CoolsDownUntil(now + patience))
            }
            Some(Stuck::Since(_)) => messages.stuck,
            _ => Some(Stuck::Since(now)),
        };
        match messages.stuck? {
            Stuck::Since(since) => {
                self.wake_at(since + patience);
                None
            }
            Stuck::CoolsDownUntil(until) => {
                self.wake_at(until);
                self.release_where(|r| !r.is_idle() && r.tenants.iter().all(|t| t.job == job.id));
                let patience = brief(patience);
                Some(format!(
                    "gave its machines back after {patience} without the rest of them, and tries \
                     again {patience} later"
                ))
            }
        }
    }
}

impl Job {
    /// Returns the markets of these slots, without duplicates.
    pub fn markets_of(&self, slots: &[u32]) -> Vec<MarketId> {
        let used = self.parts().filter(|(.., own)| slots.iter().any(|slot| own.contains(slot)));
        let mut markets: Vec<_> = used.map(|(_, market, _)| market).collect();
        markets.sort_unstable();
        markets.dedup();
        markets
    }
}
