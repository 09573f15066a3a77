//! What happens to a lease after the order: it is extended, shortened and enforced, and renewed when
//! a machine that stopped itself is started for its results.

use std::time::Duration;

use itertools::Itertools;

use super::{Provisioner, Tracked};
use crate::{
    Cause, Enforcer, ExpectedTraffic, Lease, Level, Pause, Purpose, Rental, RentalId, RentalStage,
    Timestamp, brief, dollars, lease::time_for, rental::hours,
};

/// An overrun of less than this many dollars is rounding.
const ROUNDING: f64 = 1e-6;

impl Provisioner {
    /// Extends or ends the lease of a machine that is known to be running, when that is due.
    pub(super) fn enforce_lease(&mut self, id: RentalId, is_broke: bool) {
        let Some(rental @ Rental { lease: Some(lease), end: None, .. }) = self.get(id) else {
            return;
        };
        let is_broke = is_broke && lease.purpose == Purpose::Work;
        if !is_broke && lease.wind_down > self.now {
            return;
        }
        // Money may have been freed or added since the lease was made.
        let reserved = rental.reservation(self.now);
        let has_more_money = self.stake(id) - reserved > (reserved - rental.cost(self.now)) * 2.0;
        if !is_broke && lease.cut_by_budget && has_more_money && self.extend(id) {
            return;
        }
        self.expire(id, is_broke);
    }

    /// Gives up a rental whose time or money has run out.
    pub fn expire(&mut self, id: RentalId, is_broke: bool) {
        let (cause, reason) = self.expiry_end(id, is_broke);
        self.release(id, cause, reason);
    }

    /// Why a rental ends at its expiry. Its jobs fail only if a limit of the user's was reached.
    pub(super) fn expiry_end(&self, id: RentalId, is_broke: bool) -> (Cause, String) {
        let Some(Tracked { rental, rules, .. }) = self.live.get(&id) else {
            return (Cause::Expired, String::new());
        };
        if is_broke || rental.lease.is_some_and(|lease| lease.cut_by_budget) {
            let total = dollars(self.total());
            let reason = format!("expired, as the budget of {total} ran out");
            return (Cause::Expired, format!("{reason}; raise `total` in [budget]"));
        }
        let reason = format!("expired after {}", brief(rental.term_under(rules)));
        if rental.is_fitted(rules) {
            return (Cause::Released, format!("{reason}, which was to be enough for `max_run`"));
        }
        let cloud = &rental.cloud_offer.cloud;
        (Cause::Expired, format!("{reason}; `expiry` in [clouds.{cloud}] allows longer"))
    }

    /// Lets a rental run for `term` in all, as far as the money allows.
    pub fn lengthen_term(&mut self, id: RentalId, term: Duration) {
        if let Some(tracked) = self.edit(id) {
            tracked.rental.term = Some(term);
        }
        if !self.extend(id)
            && let Some(Tracked { rental, rules, .. }) = self.live.get_mut(&id)
        {
            let is_short = rental.term_under(rules) == term;
            rental.lease.iter_mut().for_each(|lease| lease.cut_by_budget |= is_short);
        }
    }

    /// The latest that a rental's jobs could be allowed to run, if they asked for the whole `expiry`.
    pub fn latest_wind_down(&self, id: RentalId) -> Option<Timestamp> {
        let Tracked { rental, rules, .. } = self.live.get(&id)?;
        let lease = rental.lease?;
        if lease.purpose != Purpose::Work {
            return Some(self.now);
        }
        if !rental.is_fitted(rules) || !rental.can_be_extended() {
            return Some(lease.wind_down);
        }
        let longest = Rental { term: None, ..rental.clone() };
        let left = self.stake(id) - rental.cost(self.now);
        Some(longest.work_lease(rules, left, self.now).wind_down.max(lease.wind_down))
    }

    /// The dollars that a rental could spend on setting up another job, and still run for `shortest`.
    pub fn setup_money(&self, id: RentalId, shortest: Duration) -> f64 {
        let unreserved = self.unreserved().max(0.0);
        let Some(tracked) = self.live.get(&id).filter(|it| it.is_attended(self.now)) else {
            return unreserved;
        };
        let left = tracked.rental.lease.map(|lease| lease.wind_down.since(self.now));
        unreserved + hours(left.unwrap_or_default().saturating_sub(shortest)) * tracked.rental.price
    }

    /// Reserves money for the traffic of another job: all that it must have, and the rest out of a
    /// part of what nobody has reserved.
    pub fn expect_traffic(&mut self, id: RentalId, more: ExpectedTraffic) {
        let available = (self.unreserved() - more.setup).max(0.0) / 4.0;
        let Some(Tracked { rental, .. }) = self.edit(id) else { return };
        let (expected, counted) = (&mut rental.expected_traffic, rental.traffic_cost);
        if more.setup > 0.0 {
            expected.setup = expected.setup.max(counted) + more.setup;
        }
        expected.whole = expected.whole.max(counted + more.whole).max(expected.setup);
        expected.results = expected.results.max(more.results);
        expected.snapshot = more.snapshot;
        if let Some(lease) = &mut rental.lease {
            let reserved = lease.traffic.max(counted) + more.setup;
            lease.traffic = expected.whole.min(reserved + available).max(reserved);
        }
    }

    /// Says whether the machine got a later expiry.
    fn extend(&mut self, id: RentalId) -> bool {
        let Some(Tracked { rental, rules, .. }) = self.live.get(&id) else { return false };
        let Some(lease) = rental.lease.filter(|_| rental.can_be_extended()) else { return false };
        let longer = rental.work_lease(rules, self.stake(id) - rental.cost(self.now), self.now);
        let is_longer = longer.wind_down > lease.expiry;
        if is_longer {
            self.replace_running_lease(id, longer);
        }
        is_longer
    }

    /// Spends the restart's reserve on a download that is still under way shortly before the expiry.
    /// That is better than a stop, after which somebody else may have the GPUs.
    pub(super) fn extend_for_download(&mut self, id: RentalId) {
        let Some(Tracked { rental, rules, .. }) = self.live.get(&id) else { return };
        let Some(lease) = rental.lease.filter(|_| rental.can_be_extended()) else { return };
        if self.now < lease.expiry.before(lease.expiry.since(lease.wind_down) / 2) {
            return;
        }
        let longer = rental.download_lease(rules, self.stake(id) - rental.cost(self.now), self.now);
        if longer.expiry > lease.expiry {
            self.replace_running_lease(id, longer);
        }
    }

    /// Takes an overrun out of the leases of the machines that the host can tell of the change.
    /// Otherwise the total would not hold if the host went away now.
    pub(super) fn recover_overrun(&mut self) {
        let overrun = -self.unreserved();
        if overrun < ROUNDING {
            return;
        }
        let now = self.now;
        let adjustable = self.live.values().filter_map(|tracked| {
            let rental = &tracked.rental;
            let lease = rental.lease.filter(|lease| lease.purpose == Purpose::Work)?;
            let is_adjustable = tracked.is_attended(now) && lease.wind_down > now;
            is_adjustable.then_some((rental.id, lease, rental.price))
        });
        let adjustable = adjustable.collect_vec();
        let rate = adjustable.iter().map(|(.., price)| price).sum();
        let cut = time_for(overrun, rate).saturating_add(Duration::from_millis(1));
        for (id, lease, _) in adjustable {
            self.set_lease(id, lease.shortened(cut.min(lease.wind_down.since(now))));
        }
    }

    /// Has a machine that stopped itself started again. If there is no money for that, it is parked:
    /// it stays stopped, with its results, for as long as its disk is paid for.
    pub(super) fn wake(&mut self, id: RentalId) {
        let now = self.now;
        let stake = self.stake(id);
        let Some(tracked) = self.live.get_mut(&id) else { return };
        let was_parked = tracked.rental.is_parked();
        let was_running =
            matches!(tracked.rental.stage, RentalStage::Ready | RentalStage::Draining);
        // Its deadline runs on, however often it has to be told to start.
        let starting_since =
            (tracked.rental.stage == RentalStage::Starting).then_some(tracked.since);
        tracked.logged_in = false;
        tracked.silence = None;
        tracked.start_refused = false;
        if !was_parked {
            tracked.record_pause(now);
        }
        if tracked.rental.lease.is_some() {
            let Some(lease) = self.restart_lease(id, stake) else {
                return self.park(id, was_parked);
            };
            self.set_lease(id, lease);
        }
        if let Some(pause) = self.edit(id).and_then(|tracked| tracked.rental.pauses.last_mut()) {
            pause.until = Some(now);
        }
        self.enter(id, RentalStage::Stopped);
        if let Some(tracked) = self.live.get_mut(&id) {
            tracked.since = starting_since.unwrap_or(now);
        }
        if was_running || was_parked {
            let text = "stopped itself, and is being started again for its results";
            self.say(id, Level::Info, text.into());
        }
    }

    /// The lease on which a stopped machine is started, if its `stake` is enough for one.
    fn restart_lease(&self, id: RentalId, stake: f64) -> Option<Lease> {
        let tracked @ Tracked { rental, rules, .. } = self.live.get(&id)?;
        let old = rental.lease?;
        let left = stake - rental.cost(self.now);
        if let Some(lease) = self.useful_work_lease(id, left) {
            return Some(lease);
        }
        let one_download = hours(rules.boot) * rental.price + rental.expected_traffic.results;
        let is_watched = rental.is_parked()
            && tracked
                .parked_seen
                .is_some_and(|seen| self.now.since(seen) <= tracked.parked_pause() * 2);
        // With so little of the reserve left, parking it would give the user no time to act.
        let is_late = old.end() <= self.now + tracked.parked_pause();
        let is_paid_for = self.paid_download_lease(id, left).is_some() && old.end() >= self.now;
        if is_late && !is_paid_for && old.purpose != Purpose::LateDownload && !is_watched {
            let lease = rental.download_lease(rules, left.max(one_download), self.now);
            let disk_until = lease.reserved_until + rules.keep_disk;
            return Some(Lease { purpose: Purpose::LateDownload, disk_until, ..lease });
        }
        self.paid_download_lease(id, left)
    }

    /// A lease for a download on the dollars that are `left`, if it would be long enough.
    fn paid_download_lease(&self, id: RentalId, left: f64) -> Option<Lease> {
        let Tracked { rental, rules, .. } = self.live.get(&id)?;
        // The first restart was reserved for. A later one must also pay for the time that the
        // watchdog waits after a boot, in case the host goes away again.
        let lease = rental.download_lease(rules, left, self.now);
        let shortest = match rental.lease?.purpose {
            Purpose::Work => rules.poll.min(rules.boot / 6),
            Purpose::Download | Purpose::LateDownload => rules.boot / 6 + rules.boot_grace(),
        };
        (lease.reserved_until.since(self.now) >= shortest).then_some(lease)
    }

    /// A lease for more work on the dollars that are `left`, if it would be long enough to be of use.
    fn useful_work_lease(&self, id: RentalId, left: f64) -> Option<Lease> {
        let Tracked { rental, rules, .. } = self.live.get(&id)?;
        let lease = rental.work_lease(rules, left.min(self.unspent()), self.now);
        let is_useful = lease.wind_down.since(self.now) >= rules.boot / 2;
        (is_useful && rental.end.is_none()).then_some(lease)
    }

    fn park(&mut self, id: RentalId, was_parked: bool) {
        let now = self.now;
        let total = dollars(self.total());
        let Some(tracked) = self.live.get_mut(&id) else { return };
        let (pause, rental) = (tracked.parked_pause(), &tracked.rental);
        let Some(lease) = rental.lease else { return };
        if lease.end() <= now + pause {
            let reason = format!(
                "is destroyed with results that were not downloaded, as the budget of {total} \
                 pays neither to start it nor to keep its disk"
            );
            self.say(id, Level::Warning, reason);
            let (cause, reason) = self.expiry_end(id, true);
            return self.lose(id, cause, reason);
        }
        tracked.parked_seen = Some(now);
        let text = format!(
            "is stopped with results on its disk, and the budget of {total} cannot pay to start \
             it; raise `total` in [budget] and run `schedhost wait` within {}, or give the \
             results up with `schedhost down`",
            brief(lease.end().since(now))
        );
        if !was_parked {
            self.enter(id, RentalStage::Stopped);
            self.say(id, Level::Warning, text.clone());
        }
        if let Some(tracked) = self.live.get_mut(&id) {
            tracked.complaint = Some(text);
            tracked.due = Some(now + pause);
        }
    }

    /// Moves the lease of a machine whose last start was refused, since it has not run meanwhile.
    pub(super) fn postpone_start(&mut self, id: RentalId) {
        let now = self.now;
        let Some(Tracked { rental, .. }) = self.edit(id) else { return };
        let Some(until) = rental.pauses.last_mut().and_then(|pause| pause.until.as_mut()) else {
            return;
        };
        let waited = now.since(std::mem::replace(until, now));
        rental.lease = rental.lease.map(|lease| lease.postponed(waited));
    }

    /// Takes the machine's own word for when it stopped, and fits its lease to the money left.
    pub(super) fn correct_pause(&mut self, id: RentalId, stopped_at: Timestamp) {
        let Some(Tracked { rental, .. }) = self.edit(id) else { return };
        let until = rental.pauses.last().and_then(|pause| pause.until);
        if until.is_none_or(|until| until <= stopped_at) {
            return;
        }
        // The host may have tried to start it several times, and noted a pause for each.
        rental.pauses.retain(|pause| pause.until < Some(stopped_at));
        rental.pauses.push(Pause { from: stopped_at, until });

        // A provider's limit cannot be moved under a running machine.
        let Some(Tracked { rental, rules, .. }) = self.live.get(&id) else { return };
        let Some(old) =
            rental.lease.filter(|_| rental.cloud_offer.offer.enforcer != Enforcer::Provider)
        else {
            return;
        };
        // It may also have stopped later than the host took it to.
        let overdraft = self.unreserved().min(0.0);
        let left = self.stake(id) + overdraft - rental.cost(self.now);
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
        let Some(Tracked { rental, rules, .. }) = self.edit(id) else { return };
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

impl Tracked {
    /// Notes that the machine has stopped, at the latest time that it could have.
    fn record_pause(&mut self, now: Timestamp) {
        let rental = &mut self.rental;
        let last_running = rental.times.attended.max(rental.pauses.last().and_then(|it| it.until));
        let earliest = last_running.unwrap_or(rental.times.ordered);
        let latest = rental.lease.map_or(now, |lease| lease.cutoff().min(now)).max(earliest);
        let told = rental.instance.as_ref().and_then(|instance| instance.stopped_at);
        let from = told.map_or(latest, |time| time.clamp(earliest, latest));
        rental.pauses.push(Pause { from, until: None });
    }

    /// The pause between looks at a machine that waits, stopped, for money or for its GPUs.
    pub(super) fn parked_pause(&self) -> Duration {
        self.rules.poll * 3
    }

    /// Whether a stop that the provider reports may be the machine's own doing, and not a revocation.
    pub(super) fn may_have_stopped_itself(&self, now: Timestamp) -> bool {
        let Self { rental, rules, .. } = self;
        let Some(attended) = rental.times.attended else { return false };
        let has_expired = rental.lease.is_some_and(|lease| {
            let unheard = lease.former_expiry.filter(|former| attended <= *former);
            unheard.map_or(lease.expiry, |former| former.min(lease.expiry)) <= now
        });
        has_expired || attended + rules.unattended <= now
    }
}
