//! Housing a gang, whose machines do no work until it has them all.

use std::cmp::Ordering;

use super::{Allowance, HOUR, Job, Lot, MarketId, Marketplace, Order, brief};
use crate::Timestamp;

/// Where a queued gang stands that has been found with some of its rentals, but not all.
#[derive(Clone, Copy, Debug)]
pub(super) enum Stuck {
    Since(Timestamp),
    RestsUntil(Timestamp),
}

impl Marketplace {
    /// Whether the lots of these slots' markets are all [fresh](Self::fresh_lots). Those that are
    /// not are searched.
    pub fn refresh(&mut self, job: &Job, slots: &[u32], max_age: u64) -> bool {
        let markets = job.markets_of(slots).into_iter();
        markets.filter(|&market| self.fresh_lots(market, max_age).is_none()).count() == 0
    }

    /// Whether a search for these slots would be wasted, because only `allowance` stands in the
    /// way until a rental ends. Providers ration searches, so ask this before you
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

    /// A machine for each slot: of the [last lots](Self::last_lots) that `rank` accepts, the one
    /// that it ranks lowest. No unit is taken twice, and peers stay in one cloud. The error is a
    /// slot that nothing is left for.
    pub fn choose<K: PartialOrd>(
        &self,
        job: &Job,
        slots: &[u32],
        rank: impl Fn(u32, &Lot) -> Option<K>,
    ) -> Result<Vec<Order>, u32> {
        let Some(&first) = slots.first() else { return Ok(Vec::new()) };
        let ranked = |slot| {
            let lots = job.part(slot).and_then(|(_, market, _)| self.shelves.get(&market));
            let lots = lots.into_iter().flat_map(|shelf| shelf.lots.iter());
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
        let (mut tried, mut outcome) = (Vec::new(), Err(first));
        for cloud in ranked(first).map(|lot| lot.cloud.as_str()) {
            if outcome.is_err() && !tried.contains(&cloud) {
                tried.push(cloud);
                outcome = within(Some(cloud));
            }
        }
        outcome
    }

    /// To be called whenever a job lacks a machine that it cannot start without. If it has held
    /// others and gone on lacking for `patience`, they are given back, and for as long again this
    /// gives a reason to wait. An order that fails does not start the clock again.
    pub fn rest_if_stuck(&mut self, job: &Job, patience: u64) -> Option<String> {
        let (now, holds) = (self.now, self.rentals_of(job.id).next().is_some());
        let told = self.told.entry(job.id).or_default();
        told.stuck = match told.stuck {
            _ if job.started.is_some() => None,
            Some(Stuck::RestsUntil(until)) if now < until => told.stuck,
            _ if !holds => None,
            Some(Stuck::Since(since)) if now >= since + patience => {
                Some(Stuck::RestsUntil(now + patience))
            }
            Some(Stuck::Since(_)) => told.stuck,
            _ => Some(Stuck::Since(now)),
        };
        match told.stuck? {
            Stuck::Since(since) => {
                self.wake_at(since + patience);
                None
            }
            Stuck::RestsUntil(until) => {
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
    /// The markets of these slots, each once.
    pub fn markets_of(&self, slots: &[u32]) -> Vec<MarketId> {
        let used = self.parts().filter(|(.., own)| slots.iter().any(|slot| own.contains(slot)));
        let mut markets: Vec<_> = used.map(|(_, market, _)| market).collect();
        markets.sort_unstable();
        markets.dedup();
        markets
    }
}
