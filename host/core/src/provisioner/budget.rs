//! Money. Each rental's cost is reserved up to its expiry, which something other than the host
//! enforces; so the total holds even if the host never comes back.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Provisioner, Tracked};
use crate::{
    Allowance, Cause, Enforcer, Funds, Lease, Level, Lot, Pause, Rental, RentalId, RentalStage,
    Timestamp, brief, dollars, rental::hours,
};

/// The time that jobs get to save and to send their results home, if a quarter of the lease is more.
const WIND_DOWN: Duration = Duration::from_secs(5 * 60);
/// Paid for beyond the expiry, if an eighth of the money is more: for an expiry that comes late,
/// and for one start to fetch results from a machine that stopped just before it.
const SLACK: Duration = Duration::from_secs(7 * 60);

/// Limits on all that one state folder rents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    /// Dollars.
    pub total: Option<f64>,
    pub per_hour: Option<f64>,
    pub machines: Option<u32>,
}

impl Provisioner {
    /// Dollars so far.
    pub fn spent(&self) -> f64 {
        self.spent + self.live().map(|rental| rental.cost(self.now)).sum::<f64>()
    }

    /// Dollars that are neither spent nor reserved. It is negative after an overrun.
    fn unreserved(&self) -> f64 {
        let reserved: f64 = self.live().map(|rental| self.reservation(rental)).sum();
        self.total() - self.spent - reserved
    }

    pub fn funds(&self) -> Funds {
        // A machine is not worth renting for less time than this.
        let rules = self.accounts.values().map(|account| account.rules);
        let shortest = rules.map(|rules| rules.boot.min(rules.expiry) / 3).max();
        let shortest = shortest.max(Some(self.markets.longest_minimum)).unwrap_or_default();
        let allowance = |dollars: f64, rate: f64, count: usize| Allowance {
            per_hour: (self.budget.per_hour.unwrap_or(f64::INFINITY) - rate)
                .min(dollars / hours(shortest).max(1e-9))
                .max(0.0),
            machines: self.budget.machines.map_or(u32::MAX, |n| n.saturating_sub(count as u32)),
        };
        let dollars = self.unreserved().max(0.0);
        // Most of the money is about to be freed, and a lease made without it would be short.
        let leaving =
            self.live.values().filter(|t| t.rental.end.is_some() && t.complaint.is_none());
        let coming: f64 =
            leaving.map(|t| self.reservation(&t.rental) - t.rental.cost(self.now)).sum();
        Funds {
            dollars,
            now: allowance(
                if coming > dollars { 0.0 } else { dollars },
                self.rate(),
                self.live.len(),
            ),
            at_best: allowance(self.total() - self.spent(), 0.0, 0),
        }
    }

    /// The lease of one of several machines that share `dollars` and cost `rate` an hour together.
    pub fn lease(&self, lot: &Lot, dollars: f64, rate: f64) -> Option<Lease> {
        self.lease_within(lot, dollars / rate, self.longest(lot))
    }

    fn longest(&self, lot: &Lot) -> Duration {
        let rules = self.rules(&lot.cloud).unwrap_or_default();
        rules.expiry.min(lot.offer.lasts.unwrap_or(Duration::MAX))
    }

    fn lease_within(&self, lot: &Lot, paid_hours: f64, longest: Duration) -> Option<Lease> {
        let seconds = (paid_hours * 3600.0).max(0.0);
        let affordable = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        let slack = SLACK.min(affordable / 8);
        let life = longest.min(affordable - slack);
        let expiry = self.now + life;
        (lot.offer.price > 0.0).then(|| Lease {
            wind_down: expiry.before(WIND_DOWN.min(life / 4)),
            expiry,
            reserved_until: expiry + slack,
            cut_by_budget: life < longest,
        })
    }

    /// Whether what is left would only just see the machines through their wind-down. Leases see to
    /// it that this is never so, but for traffic, strays and a budget that has been lowered.
    pub(super) fn is_nearly_broke(&self) -> bool {
        let wound_down = |rental: &Rental| {
            let margin = rental.lease.map(|lease| lease.expiry.since(lease.wind_down));
            rental.cost(self.now + margin.unwrap_or_default())
        };
        self.spent + self.live().map(wound_down).sum::<f64>() > self.total()
    }

    /// For a machine that is known to be running.
    pub(super) fn enforce_lease(&mut self, id: RentalId, is_broke: bool) {
        let Some(rental @ Rental { lease: Some(lease), end: None, .. }) = self.get(id) else {
            return;
        };
        if !is_broke && lease.wind_down > self.now {
            return;
        }
        // Money may have been freed since, or added. A provider's limit cannot be moved.
        let unspent = self.reservation(rental) - rental.cost(self.now);
        let may_grow = lease.cut_by_budget && rental.lot.offer.enforcer != Enforcer::Provider;
        if !is_broke && may_grow && self.stake(id) - self.reservation(rental) > unspent * 2.0 {
            let longer = self.renewed(id, self.stake(id), 0.0);
            if longer.is_some_and(|longer| longer.wind_down > lease.expiry) {
                return self.set_lease(id, longer);
            }
        }
        self.release(id, Cause::Expired, self.expiry_reason(id, is_broke));
    }

    pub(super) fn expiry_reason(&self, id: RentalId, is_broke: bool) -> String {
        let Some(Tracked { rental, .. }) = self.live.get(&id) else { return String::new() };
        if is_broke || rental.lease.is_some_and(|lease| lease.cut_by_budget) {
            let total = dollars(self.total());
            return format!("expired, as the budget of {total} ran out; raise `total` in [budget]");
        }
        let expiry = rental.lease.map_or(self.now, |lease| lease.expiry);
        let (life, cloud) = (brief(expiry.since(rental.times.ordered)), &rental.lot.cloud);
        format!("expired after {life}; `expiry` in [clouds.{cloud}] allows longer")
    }

    /// Has a machine that stopped itself started again, on what is left of its money.
    pub(super) fn wake(&mut self, id: RentalId) {
        let (now, stake) = (self.now, self.stake(id));
        let Some(tracked) = self.edit(id) else { return };
        (tracked.logged_in, tracked.silence) = (false, None);
        let Tracked { rental, rules, .. } = tracked;
        let is_news = rental.stage == RentalStage::Ready;
        let attended = rental.times.attended.max(rental.pauses.last().and_then(|last| last.until));
        let attended = attended.unwrap_or(rental.times.ordered);
        let latest = rental.lease.map_or(now, |lease| lease.expiry.min(now)).max(attended);
        let told = rental.instance.as_ref().and_then(|instance| instance.stopped_at);
        let from = told.map_or(latest, |time| time.clamp(attended, latest));
        rental.pauses.push(Pause { from, until: Some(now) });
        // Until the machine says when it stopped, this much of its cost is in doubt.
        // It gets the benefit only if its lease can be shortened again, which a provider's cannot.
        let may_doubt = told.is_none() && rental.lot.offer.enforcer != Enforcer::Provider;
        let doubtful = may_doubt.then(|| from.since(attended + rules.unattended));
        let saving = rental.price - rental.lot.offer.stopped_price;
        let benefit = hours(doubtful.unwrap_or_default()) * saving;
        let lease = self.renewed(id, stake, benefit);
        if lease.is_some_and(|lease| lease.wind_down <= now) {
            return self.lose(id, Cause::Expired, self.expiry_reason(id, true));
        }
        self.set_lease(id, lease);
        self.enter(id, RentalStage::Stopped);
        if is_news {
            let text = "stopped itself while the host was away, and is being started again";
            self.say(id, Level::Info, text.into());
        }
    }

    /// Takes the machine's own word for when it stopped, and gives it the time that this frees.
    pub(super) fn correct_pause(&mut self, id: RentalId, stopped_at: Timestamp) {
        let stake = self.stake(id);
        let Some(Tracked { rental, .. }) = self.edit(id) else { return };
        let Some(pause) = rental.pauses.last_mut().filter(|p| stopped_at < p.from) else { return };
        pause.from = stopped_at;
        // A provider's limit cannot be moved under a running machine.
        if rental.lot.offer.enforcer != Enforcer::Provider {
            self.set_lease(id, self.renewed(id, stake, 0.0));
        }
    }

    /// All that a rental may cost: its reservation, and its share of what nobody has reserved.
    fn stake(&self, id: RentalId) -> f64 {
        let Some(rental) = self.get(id).filter(|rental| rental.price > 0.0) else { return 0.0 };
        self.reservation(rental) + self.unreserved() * rental.price / self.rate()
    }

    /// A lease on what is left of a rental's `stake` and of its time. It has time enough to send its
    /// results home, and may spend `benefit` more for that alone.
    fn renewed(&self, id: RentalId, stake: f64, benefit: f64) -> Option<Lease> {
        let Tracked { rental, rules, .. } = self.live.get(&id)?;
        let homecoming = rules.boot.min(SLACK);
        let left = (stake - rental.cost(self.now)).min(self.total() - self.spent());
        let dollars = left.max((left + benefit).min(hours(homecoming) * rental.price));
        let time_left = self.longest(&rental.lot).saturating_sub(rental.running_time(self.now));
        self.lease_within(&rental.lot, dollars / rental.price, time_left.max(homecoming))
    }

    fn set_lease(&mut self, id: RentalId, lease: Option<Lease>) {
        self.edit(id).into_iter().for_each(|tracked| tracked.rental.lease = lease);
    }

    fn reservation(&self, rental: &Rental) -> f64 {
        rental.cost(rental.lease.map_or(self.now, |lease| lease.reserved_until.max(self.now)))
    }

    /// Dollars an hour.
    pub fn rate(&self) -> f64 {
        self.live().map(|rental| rental.price).sum()
    }

    fn total(&self) -> f64 {
        self.budget.total.unwrap_or(f64::INFINITY)
    }
}
