//! Which calls are due, and which limits have passed.

use std::time::Duration;

use itertools::Itertools;

use super::{Provisioner, RentalEvent, Tracked};
use crate::{
    Cause, CloudCall, CloudRequest, Enforcer, Purchase, RentalId, RentalStage, Subject, Timestamp,
    brief,
};

impl Provisioner {
    pub fn set_time(&mut self, now: Timestamp) {
        // A machine is not blamed for the time that the host slept.
        let late = self.next_wake().map_or(Duration::ZERO, |due| now.since(due.max(self.now)));
        for tracked in self.live.values_mut().filter(|tracked| late > tracked.rules.poll) {
            tracked.since = tracked.since + late;
            tracked.silence.iter_mut().for_each(|(since, _)| *since = *since + late);
        }
        self.now = now;
    }

    /// Acts on every limit that has passed, and makes the calls that are due.
    pub fn tend(&mut self) {
        self.recover_overrun();
        let is_broke = self.is_nearly_broke();
        for id in self.live.keys().copied().collect_vec() {
            self.enforce_limits(id, is_broke);
            self.call_about(id);
        }
        for (cloud, account) in &mut self.accounts {
            let is_due = |due: &mut Timestamp| *due <= self.now;
            if account.listing.is_none() && account.list_due.take_if(is_due).is_some() {
                account.listing = Some(self.now);
                let (cloud, call) = (cloud.clone(), CloudCall::List);
                self.requests.push(CloudRequest { cloud, subject: Subject::Account, call });
            }
        }
        self.requests.extend(self.markets.due_searches(self.now));
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        let accounts = self.accounts.values().filter(|account| account.listing.is_none());
        let calls = self.live.values().filter(|tracked| tracked.calling.is_none());
        let limits = self.live.values().flat_map(|tracked| {
            let lease = tracked.rental.lease.map(|lease| [lease.wind_down, lease.expiry]);
            let own = [
                tracked.boot_deadline(),
                tracked.idle_deadline(),
                tracked.rental.kept_for_results_until,
            ]
            .into_iter()
            .flatten();
            // Only a wake-up that comes late shows that the host slept, and spares a restart.
            let heartbeat = tracked.rental.is_restarting().then(|| self.now + tracked.rules.poll);
            own.chain(heartbeat)
                .chain(lease.into_iter().flatten())
                .filter(|limit| *limit > self.now)
        });
        (accounts.filter_map(|account| account.list_due))
            .chain(calls.filter_map(|tracked| tracked.due))
            .chain(limits)
            .chain(self.markets.next_search())
            .min()
    }

    fn enforce_limits(&mut self, id: RentalId, is_broke: bool) {
        let Some(tracked @ Tracked { rental, rules, .. }) = self.live.get(&id) else { return };
        let has_passed = |limit: Option<Timestamp>| limit.is_some_and(|limit| limit <= self.now);
        // A machine that is out of touch may have stopped itself, with its results on it and its
        // lease unspent. The provider's answer decides about that one.
        let is_known_to_run = tracked.is_attended(self.now) || rental.times.ready.is_none();
        if rental.stage == RentalStage::Draining {
            let can_stop = rental.times.ready.is_some()
                && rental.cloud_offer.offer.enforcer != Enforcer::Nobody;
            if !can_stop && has_passed(rental.lease.map(|lease| lease.expiry)) {
                self.destroy(id);
            } else if tracked.is_attended(self.now) {
                self.extend_for_download(id);
            }
        } else if rental.end.is_some() && !rental.is_restarting() {
        } else if has_passed(tracked.boot_deadline()) {
            let why = self.trouble(id).or(tracked.loading()).unwrap_or("it is still starting");
            let limit = brief(rules.boot + tracked.extra_boot);
            self.fail_to_start(
                id,
                Cause::Failed,
                format!("did not let us in within {limit}: {why}"),
            );
        } else if rental.end.is_some() {
        } else if has_passed(tracked.idle_deadline()) {
            let reason = format!("is given back after {} idle", brief(rules.unattended));
            self.release(id, Cause::Released, reason);
        } else if is_known_to_run {
            self.enforce_lease(id, is_broke);
        } else if has_passed(rental.lease.map(|lease| lease.wind_down))
            && tracked.due.or(tracked.calling).is_none()
        {
            self.look_at(id);
        }
    }

    /// Gives up a rental that never ran a job, and keeps its offer out of the stock for a while.
    pub(super) fn fail_to_start(&mut self, id: RentalId, cause: Cause, reason: String) {
        let Some(Tracked { rental, rules, .. }) = self.live.get(&id) else { return };
        if rental.end.is_none() {
            self.markets.shun(&rental.cloud_offer, cause, self.now, rules.poll * 30);
            self.notices
                .extend((cause == Cause::Failed).then_some((id, RentalEvent::FalseStart(false))));
        }
        self.lose(id, cause, reason);
    }

    fn call_about(&mut self, id: RentalId) {
        let now = self.now;
        let Some(tracked) = self.live.get_mut(&id).filter(|t| t.calling.is_none()) else { return };
        if tracked.due.take_if(|due| *due <= now).is_none() || tracked.unanswered {
            return;
        }
        if std::mem::take(&mut tracked.start_refused) {
            self.postpone_start(id);
        }
        let Some(tracked) = self.live.get_mut(&id) else { return };
        let rental = &tracked.rental;
        let expiry = rental.lease.map(|lease| match rental.cloud_offer.offer.enforcer {
            Enforcer::Provider => lease.cutoff(),
            Enforcer::Watchdog | Enforcer::Nobody => lease.expiry,
        });
        // A lease that ran out while the provider gave no answer is renewed after the next look.
        let may_start =
            !rental.is_parked() && rental.lease.is_none_or(|lease| lease.wind_down > now);
        let call = match (rental.stage, rental.instance.as_ref().map(|i| i.handle.clone())) {
            // No order has been heard, so there is nothing to destroy.
            (_, None) if rental.end.is_some() => return self.finish(id),
            (_, None) => CloudCall::Create(Box::new(Purchase {
                offer: rental.cloud_offer.offer.clone(),
                label: rental.label.clone(),
                price: rental.price,
                image: rental.image.clone(),
                expiry,
                unattended: tracked.rules.unattended,
            })),
            (RentalStage::Stopped, Some(handle)) if may_start => {
                // A provider must not delete it while its watchdog still waits for the host.
                let wait = tracked.rules.boot / 3 + tracked.rules.boot_grace();
                let soonest =
                    (rental.cloud_offer.offer.enforcer == Enforcer::Provider).then(|| now + wait);
                CloudCall::Start { handle, expiry: expiry.map(|at| at.max(soonest.unwrap_or(at))) }
            }
            (RentalStage::Releasing, Some(handle)) if !tracked.destroyed => {
                CloudCall::Destroy { handle }
            }
            (_, Some(handle)) => CloudCall::Poll { handle },
        };
        tracked.calling = Some(now);
        tracked.tries += 1;
        let cloud = rental.cloud_offer.cloud.clone();
        self.requests.push(CloudRequest { cloud, subject: Subject::Rental(id), call });
    }
}

impl Tracked {
    /// How long to wait before the next call: briefly at first, and then the cloud's `poll`.
    pub(super) fn pause(&self) -> Duration {
        (self.rules.poll / 32 * (1 << self.tries.min(5))).max(Duration::from_millis(1))
    }

    /// Whether the host is logged in, and has lately been heard there.
    pub(super) fn is_attended(&self, now: Timestamp) -> bool {
        let is_recent = |time| now.since(time) < self.rules.unattended / 2;
        self.logged_in && self.rental.times.attended.is_some_and(is_recent)
    }

    /// An order that may have been heard has none: only its answer, or a listing, settles it.
    fn boot_deadline(&self) -> Option<Timestamp> {
        let is_awaited = match self.rental.stage {
            RentalStage::Ordering => !self.unanswered && self.calling.is_none(),
            RentalStage::Starting => true,
            // It cannot be blamed for a start that its provider has not accepted.
            _ => false,
        };
        is_awaited.then(|| self.since + self.rules.boot + self.extra_boot)
    }

    /// What its provider last said of the download of its image, if that is under way.
    pub(super) fn loading(&self) -> Option<&str> {
        self.rental.instance.as_ref()?.labels.get("loading").map(String::as_str)
    }

    /// Whatever the policy does, a machine that nobody wants is not kept for long.
    fn idle_deadline(&self) -> Option<Timestamp> {
        Some(self.rental.idle_since()? + self.rules.unattended)
    }
}
