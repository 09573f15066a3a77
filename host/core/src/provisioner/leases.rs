//! Manages a lease after the order. A lease is extended, shortened and enforced, and it is renewed
//! when a machine that stopped itself is started for its results.

use std::time::Duration;

use itertools::Itertools;

use super::{Provisioner, RentalEntry};
use crate::{
    Cause, Enforcer, ExpectedTraffic, Lease, Level, Pause, Purpose, Rental, RentalId, RentalStage,
    Timestamp, dollars, format_duration, lease::time_for, rental::hours,
};

/// An overrun of less than this many dollars is rounding.
const ROUNDING: f64 = 1e-6;

impl Provisioner {
    /// Extends or ends the lease of a machine that is known to be running, when that is due.
    pub(super) fn enforce_lease(&mut self, id: RentalId, is_budget_spent: bool) {
        let Some(rental @ Rental { lease: Some(lease), end: None, .. }) = self.get(id) else {
            return;
        };
        let is_budget_spent = is_budget_spent && lease.purpose == Purpose::Work;
        if !is_budget_spent && lease.wind_down > self.now {
            return;
        }
        // Money may have been freed or added since the lease was made.
        let reserved = rental.reservation(self.now);
        let has_more_money =
            self.spending_limit(id) - reserved > (reserved - rental.cost(self.now)) * 2.0;
        if !is_budget_spent && lease.cut_by_budget && has_more_money {
            let is_extended = self.try_extend_lease(id);
            if is_extended {
                return;
            }
        }
        self.expire(id, is_budget_spent);
    }

    /// Gives up a rental whose time or money has run out.
    pub fn expire(&mut self, id: RentalId, is_budget_spent: bool) {
        let (cause, reason) = self.expiry_end(id, is_budget_spent);
        self.release(id, cause, reason);
    }

    /// Returns why a rental ends at its expiry. Its jobs fail only if a user's limit was reached.
    pub(super) fn expiry_end(&self, id: RentalId, is_budget_spent: bool) -> (Cause, String) {
        let Some(RentalEntry { rental, rules, .. }) = self.live.get(&id) else {
            return (Cause::Expired, String::new());
        };
        if is_budget_spent || rental.lease.is_some_and(|lease| lease.cut_by_budget) {
            let total = dollars(self.total());
            let reason = format!("expired, as the budget of {total} ran out");
            return (Cause::Expired, format!("{reason}; raise `total` in [budget]"));
        }
        let reason = format!("expired after {}", format_duration(rental.term_under(rules)));
        if rental.has_fitted_term(rules) {
            return (Cause::Released, format!("{reason}, which was to be enough for `max_run`"));
        }
        let cloud = &rental.cloud_offer.cloud;
        (Cause::Expired, format!("{reason}; `expiry` in [clouds.{cloud}] allows longer"))
    }

    /// Lets a rental run for `term` in all, as far as the money allows.
    pub fn lengthen_term(&mut self, id: RentalId, term: Duration) {
        if let Some(entry) = self.edit(id) {
            entry.rental.term = Some(term);
        }
        let is_extended = self.try_extend_lease(id);
        if !is_extended && let Some(RentalEntry { rental, rules, .. }) = self.live.get_mut(&id) {
            let is_short = rental.term_under(rules) == term;
            if let Some(lease) = &mut rental.lease {
                lease.cut_by_budget |= is_short;
            }
        }
    }

    /// Returns how late a rental's jobs could run, if they asked for the cloud's whole `expiry`.
    pub fn latest_wind_down(&self, id: RentalId) -> Option<Timestamp> {
        let RentalEntry { rental, rules, .. } = self.live.get(&id)?;
        let lease = rental.lease?;
        if lease.purpose != Purpose::Work {
            return Some(self.now);
        }
        if !rental.has_fitted_term(rules) || !rental.can_be_extended() {
            return Some(lease.wind_down);
        }
        let longest = Rental { term: None, ..rental.clone() };
        let left = self.spending_limit(id) - rental.cost(self.now);
        Some(longest.work_lease(rules, left, self.now).wind_down.max(lease.wind_down))
    }

    /// Returns the dollars that a rental could spend on setting up another job, and still run for
    /// `shortest`.
    pub fn setup_money(&self, id: RentalId, shortest: Duration) -> f64 {
        let unreserved = self.unreserved().max(0.0);
        let Some(entry) = self.live.get(&id).filter(|it| it.is_in_contact(self.now)) else {
            return unreserved;
        };
        let left = entry.rental.lease.map(|lease| lease.wind_down.since(self.now));
        unreserved + hours(left.unwrap_or_default().saturating_sub(shortest)) * entry.rental.price
    }

    /// Reserves money for the traffic of another job. The setup is reserved in full, and the rest
    /// gets at most a quarter of the unreserved money.
    pub fn expect_traffic(&mut self, id: RentalId, more: ExpectedTraffic) {
        let available = (self.unreserved() - more.setup).max(0.0) / 4.0;
        let Some(RentalEntry { rental, .. }) = self.edit(id) else { return };
        let counted = rental.traffic_cost;
        let expected = &mut rental.expected_traffic;
        if more.setup > 0.0 {
            expected.setup = expected.setup.max(counted) + more.setup;
        }
        expected.before_results =
            expected.before_results.max(counted + more.before_results).max(expected.setup);
        expected.results = expected.results.max(more.results);
        expected.snapshot = more.snapshot;
        if let Some(lease) = &mut rental.lease {
            let reserved = lease.traffic.max(counted) + more.setup;
            lease.traffic = expected.before_results.min(reserved + available).max(reserved);
        }
    }

    /// Extends the lease as far as the money allows, and returns whether it got a later expiry.
    fn try_extend_lease(&mut self, id: RentalId) -> bool {
        let Some(RentalEntry { rental, rules, .. }) = self.live.get(&id) else { return false };
        let Some(lease) = rental.lease.filter(|_| rental.can_be_extended()) else { return false };
        let longer =
            rental.work_lease(rules, self.spending_limit(id) - rental.cost(self.now), self.now);
        let is_longer = longer.wind_down > lease.expiry;
        if is_longer {
            self.replace_running_lease(id, longer);
        }
        is_longer
    }

    /// Spends the restart's reserve on a download that is still under way just before the expiry.
    /// That is better than a stop, after which somebody else may have the GPUs.
    pub(super) fn extend_for_download(&mut self, id: RentalId) {
        let Some(RentalEntry { rental, rules, .. }) = self.live.get(&id) else { return };
        let Some(lease) = rental.lease.filter(|_| rental.can_be_extended()) else { return };
        if self.now < lease.expiry.before(lease.expiry.since(lease.wind_down) / 2) {
            return;
        }
        let longer =
            rental.download_lease(rules, self.spending_limit(id) - rental.cost(self.now), self.now);
        if longer.expiry > lease.expiry {
            self.replace_running_lease(id, longer);
        }
    }

    /// Recovers an overrun by shortening the leases of the machines that the host can reach.
    /// Otherwise the total would not hold if the host went away now.
    pub(super) fn recover_overrun(&mut self) {
        let overrun = -self.unreserved();
        if overrun < ROUNDING {
            return;
        }
        let now = self.now;
        let adjustable = self.live.values().filter_map(|entry| {
            let rental = &entry.rental;
            let lease = rental.lease.filter(|lease| lease.purpose == Purpose::Work)?;
            let is_adjustable = entry.is_in_contact(now) && lease.wind_down > now;
            is_adjustable.then_some((rental.id, lease, rental.price))
        });
        let adjustable = adjustable.collect_vec();
        let rate = adjustable.iter().map(|(.., price)| price).sum();
        let cut = time_for(overrun, rate).saturating_add(Duration::from_millis(1));
        for (id, lease, _) in adjustable {
            self.set_lease(id, lease.shortened(cut.min(lease.wind_down.since(now))));
        }
    }

    /// Restarts a machine that stopped itself. If there is no money for that, the machine is
    /// parked: it stays stopped, with its results, for as long as its disk is paid for.
    pub(super) fn restart(&mut self, id: RentalId) {
        let now = self.now;
        let spending_limit = self.spending_limit(id);
        let Some(entry) = self.live.get_mut(&id) else { return };
        let was_parked = entry.rental.awaits_restart_money();
        let was_running = matches!(entry.rental.stage, RentalStage::Ready | RentalStage::Draining);
        // The boot deadline keeps running, however often the machine has to be told to start.
        let starting_since = (entry.rental.stage == RentalStage::Starting).then_some(entry.since);
        entry.logged_in = false;
        entry.login_failure = None;
        entry.start_refused = false;
        if !was_parked {
            entry.record_pause(now);
        }
        if entry.rental.lease.is_some() {
            let Some(lease) = self.restart_lease(id, spending_limit) else {
                return self.park(id, was_parked);
            };
            self.set_lease(id, lease);
        }
        if let Some(pause) = self.edit(id).and_then(|entry| entry.rental.pauses.last_mut()) {
            pause.until = Some(now);
        }
        self.set_stage(id, RentalStage::Stopped);
        if let Some(entry) = self.live.get_mut(&id) {
            entry.since = starting_since.unwrap_or(now);
        }
        if was_running || was_parked {
            let text = "stopped itself, and is being started again for its results";
            self.note(id, Level::Info, text.into());
        }
    }

    /// Returns the lease on which a stopped machine is started, if `spending_limit` covers one.
    fn restart_lease(&self, id: RentalId, spending_limit: f64) -> Option<Lease> {
        let entry @ RentalEntry { rental, rules, .. } = self.live.get(&id)?;
        let old = rental.lease?;
        let left = spending_limit - rental.cost(self.now);
        if let Some(lease) = self.useful_work_lease(id, left) {
            return Some(lease);
        }
        let one_download = hours(rules.boot) * rental.price + rental.expected_traffic.results;
        let is_watched = rental.awaits_restart_money()
            && entry
                .last_seen_stopped
                .is_some_and(|seen| self.now.since(seen) <= entry.parked_poll_interval() * 2);
        // With so little of the reserve left, parking would give the user no time to act.
        let is_late = old.end() <= self.now + entry.parked_poll_interval();
        let is_paid_for = self.paid_download_lease(id, left).is_some() && old.end() >= self.now;
        // Another late start needs another absence. A host that was here would have parked the
        // machine and warned the user, provided that its disk was kept long enough for that.
        let was_kept = old.end() > old.reserved_until + entry.parked_poll_interval() * 2;
        let may_pass_total = old.purpose != Purpose::LateDownload || was_kept;
        if is_late && !is_paid_for && may_pass_total && !is_watched {
            let lease = rental.download_lease(rules, left.max(one_download), self.now);
            let disk_until = lease.reserved_until + rules.keep_disk;
            return Some(Lease { purpose: Purpose::LateDownload, disk_until, ..lease });
        }
        self.paid_download_lease(id, left)
    }

    /// Returns a download lease paid from the dollars that are `left`, if it would be long enough.
    fn paid_download_lease(&self, id: RentalId, left: f64) -> Option<Lease> {
        let RentalEntry { rental, rules, .. } = self.live.get(&id)?;
        // The first restart was reserved for. A later one must also pay for the time that the
        // watchdog waits after a boot, in case the host goes away again.
        let lease = rental.download_lease(rules, left, self.now);
        let shortest = match rental.lease?.purpose {
            Purpose::Work => rules.poll.min(rules.boot / 6),
            Purpose::Download | Purpose::LateDownload => rules.boot / 6 + rules.boot_grace(),
        };
        (lease.reserved_until.since(self.now) >= shortest).then_some(lease)
    }

    /// Returns a work lease paid from the dollars that are `left`, if it would be long enough.
    fn useful_work_lease(&self, id: RentalId, left: f64) -> Option<Lease> {
        let RentalEntry { rental, rules, .. } = self.live.get(&id)?;
        let lease = rental.work_lease(rules, left.min(self.unspent()), self.now);
        let is_useful = lease.wind_down.since(self.now) >= rules.boot / 2;
        (is_useful && rental.end.is_none()).then_some(lease)
    }

    fn park(&mut self, id: RentalId, was_parked: bool) {
        let now = self.now;
        let total = dollars(self.total());
        let Some(entry) = self.live.get_mut(&id) else { return };
        let pause = entry.parked_poll_interval();
        let rental = &entry.rental;
        let Some(lease) = rental.lease else { return };
        if lease.end() <= now + pause {
            let reason = format!(
                "is destroyed with results that were not downloaded, as the budget of {total} \
                 pays neither to start it nor to keep its disk"
            );
            self.note(id, Level::Warning, reason);
            let (cause, reason) = self.expiry_end(id, true);
            return self.lose(id, cause, reason);
        }
        entry.last_seen_stopped = Some(now);
        let text = format!(
            "is stopped with results on its disk, and the budget of {total} cannot pay to start \
             it; raise `total` in [budget] and run `schedhost wait` within {}, or discard the \
             results with `schedhost down`",
            format_duration(lease.end().since(now))
        );
        if !was_parked {
            self.set_stage(id, RentalStage::Stopped);
            self.note(id, Level::Warning, text.clone());
        }
        if let Some(entry) = self.live.get_mut(&id) {
            entry.provider_error = Some(text);
            entry.due = Some(now + pause);
        }
    }

    /// Moves the lease of a machine whose last start was refused, since it has not run meanwhile.
    pub(super) fn postpone_start(&mut self, id: RentalId) {
        let now = self.now;
        let Some(RentalEntry { rental, .. }) = self.edit(id) else { return };
        let Some(until) = rental.pauses.last_mut().and_then(|pause| pause.until.as_mut()) else {
            return;
        };
        let waited = now.since(std::mem::replace(until, now));
        rental.lease = rental.lease.map(|lease| lease.postponed(waited));
    }

    /// Corrects the last pause with the stop time that the machine reports, and fits the lease to
    /// the money that is then left.
    pub(super) fn correct_pause(&mut self, id: RentalId, stopped_at: Timestamp) {
        let Some(RentalEntry { rental, .. }) = self.edit(id) else { return };
        let until = rental.pauses.last().and_then(|pause| pause.until);
        if until.is_none_or(|until| until <= stopped_at) {
            return;
        }
        // The host may have tried to start the machine several times, and noted a pause for each.
        rental.pauses.retain(|pause| pause.until < Some(stopped_at));
        rental.pauses.push(Pause { from: stopped_at, until });

        // A limit that the provider enforces cannot be changed while the machine runs.
        let Some(RentalEntry { rental, rules, .. }) = self.live.get(&id) else { return };
        let Some(old) =
            rental.lease.filter(|_| rental.cloud_offer.offer.enforcer != Enforcer::Provider)
        else {
            return;
        };
        // The machine may also have stopped later than the host assumed, and so have cost more.
        let overdraft = self.unreserved().min(0.0);
        let left = self.spending_limit(id) + overdraft - rental.cost(self.now);
        let lease = match self.useful_work_lease(id, left) {
            Some(lease) => lease,
            None if old.purpose == Purpose::LateDownload => return,
            None => rental.download_lease(rules, left, self.now),
        };
        self.replace_running_lease(id, lease);
    }

    fn replace_running_lease(&mut self, id: RentalId, lease: Lease) {
        let former_expiry =
            self.get(id).and_then(|rental| Some(rental.lease?.expiry.max(self.now)));
        self.set_lease(id, Lease { former_expiry, ..lease });
    }

    fn set_lease(&mut self, id: RentalId, mut lease: Lease) {
        let Some(RentalEntry { rental, rules, .. }) = self.edit(id) else { return };
        // A download's lease does not change why the work had to end.
        if lease.purpose != Purpose::Work {
            let term = rental.term_under(rules);
            let has_run_its_term = rental.running_time(lease.expiry) >= term;
            let was_cut = rental.lease.is_some_and(|old| old.cut_by_budget);
            lease.cut_by_budget = was_cut || !has_run_its_term;
        }
        rental.lease = Some(lease);
    }
}

impl RentalEntry {
    /// Notes that the machine has stopped, at the latest time that it could have.
    fn record_pause(&mut self, now: Timestamp) {
        let rental = &mut self.rental;
        let last_running =
            rental.times.last_contact.max(rental.pauses.last().and_then(|it| it.until));
        let earliest = last_running.unwrap_or(rental.times.ordered);
        let latest = rental.lease.map_or(now, |lease| lease.cutoff().min(now)).max(earliest);
        let reported = rental.instance.as_ref().and_then(|instance| instance.stopped_at);
        let from = reported.map_or(latest, |time| time.clamp(earliest, latest));
        rental.pauses.push(Pause { from, until: None });
    }

    /// Returns the interval between polls of a stopped machine that waits for money or for GPUs.
    pub(super) fn parked_poll_interval(&self) -> Duration {
        self.rules.poll * 3
    }

    /// Returns whether a reported stop may be the machine's own doing, and not a revocation.
    pub(super) fn may_have_stopped_itself(&self, now: Timestamp) -> bool {
        let Self { rental, rules, .. } = self;
        let Some(last_contact) = rental.times.last_contact else { return false };
        let has_expired = rental.lease.is_some_and(|lease| {
            // The machine still obeys its former expiry if it has not been reached since then.
            let former = lease.former_expiry.filter(|former| last_contact <= *former);
            former.map_or(lease.expiry, |former| former.min(lease.expiry)) <= now
        });
        has_expired || last_contact + rules.unattended <= now
    }
}
