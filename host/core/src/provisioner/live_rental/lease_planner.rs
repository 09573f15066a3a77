//! Decides what becomes of a lease after the order: whether it is extended, replaced or ends.

use std::time::Duration;

use super::lifecycle::Lifecycle;
use crate::{
    Cause, CloudRules, Enforcer, Lease, Purpose, Rental, Timestamp, dollars, format_duration,
    lease::{download_lease, work_lease},
    provisioner::budget::{Balance, Budget, BudgetState, Funds},
    rental::hours,
};

/// Answers questions about one rental's lease at one time. It changes nothing.
pub struct LeasePlanner<'a> {
    rental: &'a Rental,
    rules: &'a CloudRules,
    now: Timestamp,
}

pub enum Verdict {
    Keep,
    Extend(Lease),
    End(Cause, String),
}

/// How the host has watched over a machine that is stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Supervision {
    /// The host has kept the machine parked, so the user has been warned.
    Parked,
    /// The machine has just been found stopped, or the host has been away.
    Unwatched,
}

impl<'a> LeasePlanner<'a> {
    pub fn new(lifecycle: &'a Lifecycle) -> Self {
        Self { rental: lifecycle.rental(), rules: lifecycle.rules(), now: lifecycle.now() }
    }

    /// Decides on the lease of a machine that is known to be running.
    pub fn review(&self, budget_state: BudgetState, funds: &dyn Funds) -> Verdict {
        let Rental { lease: Some(lease), end: None, .. } = self.rental else {
            return Verdict::Keep;
        };
        let end = |budget_state| {
            let (cause, reason) = self.expiry_end(budget_state, funds.budget());
            Verdict::End(cause, reason)
        };
        if budget_state == BudgetState::NearlySpent && lease.purpose == Purpose::Work {
            return end(BudgetState::NearlySpent);
        }
        if lease.wind_down > self.now {
            return Verdict::Keep;
        }
        // Money may have been freed or added since the lease was made.
        let balance = funds.balance(self.rental);
        let reserved = self.rental.reservation(self.now);
        let unspent_reserve = reserved - self.rental.cost(self.now);
        let has_more_money = balance.spending_limit(self.rental) - reserved > unspent_reserve * 2.0;
        if lease.cut_by_budget
            && has_more_money
            && let Some(longer) = self.extension(&balance)
        {
            return Verdict::Extend(longer);
        }
        end(BudgetState::Sufficient)
    }

    /// Returns why the rental ends at its expiry. Its jobs fail only if a user's limit was reached.
    pub fn expiry_end(&self, budget_state: BudgetState, budget: Budget) -> (Cause, String) {
        let Self { rental, rules, .. } = *self;
        let was_cut = rental.lease.is_some_and(|lease| lease.cut_by_budget);
        if budget_state == BudgetState::NearlySpent || was_cut {
            let reason = format!("expired, as the budget of {} ran out", dollars(budget.limit()));
            return (Cause::Expired, format!("{reason}; raise `total` in [budget]"));
        }
        let reason = format!("expired after {}", format_duration(rental.term_under(rules)));
        if rental.has_fitted_term(rules) {
            return (Cause::Released, format!("{reason}, which was to be enough for `max_run`"));
        }
        let cloud = &rental.cloud_offer.cloud;
        (Cause::Expired, format!("{reason}; `expiry` in [clouds.{cloud}] allows longer"))
    }

    /// Returns how late the rental's jobs could run, if they asked for the cloud's whole `expiry`.
    pub fn latest_wind_down(&self, balance: impl FnOnce() -> Balance) -> Option<Timestamp> {
        let Self { rental, rules, now } = *self;
        let lease = rental.lease?;
        if lease.purpose != Purpose::Work {
            return Some(now);
        }
        if !rental.has_fitted_term(rules) || !rental.can_be_extended() {
            return Some(lease.wind_down);
        }
        let longest = Rental { term: None, ..rental.clone() };
        let left = balance().left_for(rental);
        Some(work_lease(&longest, rules, left, now).wind_down.max(lease.wind_down))
    }

    /// Returns the cost of the running time that is left beyond the next `shortest`.
    pub fn spare_money(&self, shortest: Duration) -> f64 {
        let left = self.rental.lease.map(|lease| lease.wind_down.since(self.now));
        hours(left.unwrap_or_default().saturating_sub(shortest)) * self.rental.price
    }

    /// Returns the longest work lease that the money allows, if that outlasts the present one.
    pub fn extension(&self, balance: &Balance) -> Option<Lease> {
        let lease = self.extensible_lease()?;
        let longer = self.work_lease(balance.left_for(self.rental));
        (longer.wind_down > lease.expiry).then_some(longer)
    }

    /// Spends the restart's reserve on a download that is still under way just before the expiry.
    /// That is better than a stop, after which somebody else may have the GPUs.
    pub fn download_extension(&self, funds: &dyn Funds) -> Option<Lease> {
        let lease = self.extensible_lease()?;
        if self.now < lease.expiry.before(lease.expiry.since(lease.wind_down) / 2) {
            return None;
        }
        let longer = self.download_lease(funds.balance(self.rental).left_for(self.rental));
        (longer.expiry > lease.expiry).then_some(longer)
    }

    /// Returns a lease that fits the money which is left now that a pause has been corrected.
    pub fn refitted_lease(&self, balance: &Balance) -> Option<Lease> {
        let rental = self.rental;
        // A limit that the provider enforces cannot be changed while the machine runs.
        let old =
            rental.lease.filter(|_| rental.cloud_offer.offer.enforcer != Enforcer::Provider)?;
        // The machine may also have stopped later than the host assumed, and so have cost more.
        let overdraft = balance.unreserved().min(0.0);
        let left = balance.spending_limit(rental) + overdraft - rental.cost(self.now);
        match self.useful_work_lease(left, balance) {
            Some(lease) => Some(lease),
            None if old.purpose == Purpose::LateDownload => None,
            None => Some(self.download_lease(left)),
        }
    }

    /// Returns the lease on which a stopped machine is started, if `spending_limit` covers one.
    pub fn restart_lease(
        &self,
        spending_limit: f64,
        balance: &Balance,
        supervision: Supervision,
    ) -> Option<Lease> {
        let Self { rental, rules, now } = *self;
        let old = rental.lease?;
        let left = spending_limit - rental.cost(now);
        if let Some(lease) = self.useful_work_lease(left, balance) {
            return Some(lease);
        }
        let paid_lease = self.paid_download_lease(left);
        let is_paid_for = paid_lease.is_some() && old.end() >= now;
        // With so little of the reserve left, parking would give the user no time to act.
        let is_late = old.end() <= now + rules.stopped_poll();
        // Another late start needs another absence. A host that was here would have parked the
        // machine and warned the user, provided that its disk was kept long enough for that.
        let was_kept = old.end() > old.reserved_until + rules.stopped_poll() * 2;
        let may_pass_total = old.purpose != Purpose::LateDownload || was_kept;
        if is_late && !is_paid_for && may_pass_total && supervision == Supervision::Unwatched {
            let one_download = hours(rules.boot) * rental.price + rental.expected_traffic.results;
            let lease = self.download_lease(left.max(one_download));
            let disk_until = lease.reserved_until + rules.keep_disk;
            return Some(Lease { purpose: Purpose::LateDownload, disk_until, ..lease });
        }
        paid_lease
    }

    /// Returns a download lease paid from the dollars that are `left`, if it would be long enough.
    fn paid_download_lease(&self, left: f64) -> Option<Lease> {
        let rules = self.rules;
        // The first restart was reserved for. A later one must also pay for the time that the
        // watchdog waits after a boot, in case the host goes away again.
        let shortest = match self.rental.lease?.purpose {
            Purpose::Work => rules.poll.min(rules.boot / 6),
            Purpose::Download | Purpose::LateDownload => rules.boot / 6 + rules.boot_grace(),
        };
        let lease = self.download_lease(left);
        (lease.reserved_until.since(self.now) >= shortest).then_some(lease)
    }

    /// Returns a work lease paid from the dollars that are `left`, if it would be long enough.
    fn useful_work_lease(&self, left: f64, balance: &Balance) -> Option<Lease> {
        let lease = self.work_lease(left.min(balance.unspent()));
        let is_useful = lease.wind_down.since(self.now) >= self.rules.boot / 2;
        (is_useful && self.rental.end.is_none()).then_some(lease)
    }

    fn extensible_lease(&self) -> Option<Lease> {
        self.rental.lease.filter(|_| self.rental.can_be_extended())
    }

    fn work_lease(&self, dollars: f64) -> Lease {
        work_lease(self.rental, self.rules, dollars, self.now)
    }

    fn download_lease(&self, dollars: f64) -> Lease {
        download_lease(self.rental, self.rules, dollars, self.now)
    }
}
