//! Makes the cloud calls that are due, and enforces each rental's time limits.

use std::time::Duration;

use itertools::Itertools;

use super::{Provisioner, RentalEntry, RentalEvent};
use crate::{
    Cause, CloudCall, CloudRequest, Enforcer, Purchase, RentalId, RentalStage, Subject, Timestamp,
    format_duration,
};

impl Provisioner {
    pub fn set_time(&mut self, now: Timestamp) {
        // A machine is not blamed for the time that the host slept.
        let late = self.next_wake().map_or(Duration::ZERO, |due| now.since(due.max(self.now)));
        for entry in self.live.values_mut().filter(|entry| late > entry.rules.poll) {
            entry.since = entry.since + late;
            if let Some((since, _)) = &mut entry.login_failure {
                *since = *since + late;
            }
        }
        self.now = now;
    }

    /// Acts on every limit that has passed, and makes the calls that are due.
    pub fn advance(&mut self) {
        self.recover_overrun();
        let is_budget_spent = self.is_budget_nearly_spent();
        for id in self.live.keys().copied().collect_vec() {
            self.enforce_limits(id, is_budget_spent);
            self.make_due_call(id);
        }
        for (cloud, account) in &mut self.accounts {
            let is_due = account.list_due.is_some_and(|due| due <= self.now);
            if account.listing_started.is_none() && is_due {
                account.list_due = None;
                account.listing_started = Some(self.now);
                self.requests.push(CloudRequest {
                    cloud: cloud.clone(),
                    subject: Subject::Account,
                    call: CloudCall::List,
                });
            }
        }
        self.requests.extend(self.markets.due_searches(self.now));
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        let accounts = self.accounts.values().filter(|account| account.listing_started.is_none());
        let calls = self.live.values().filter(|entry| entry.call_started.is_none());
        let limits = self.live.values().flat_map(|entry| {
            let lease = entry.rental.lease.map(|lease| [lease.wind_down, lease.expiry]);
            let own =
                [entry.boot_deadline(), entry.idle_deadline(), entry.rental.kept_for_results_until]
                    .into_iter()
                    .flatten();
            // Only a late wake-up shows that the host slept. A restarting machine needs regular
            // wake-ups, so that the sleep does not count against its boot deadline.
            let heartbeat =
                entry.rental.has_stopped_since_login().then(|| self.now + entry.rules.poll);
            own.chain(heartbeat)
                .chain(lease.into_iter().flatten())
                .filter(|limit| *limit > self.now)
        });
        (accounts.filter_map(|account| account.list_due))
            .chain(calls.filter_map(|entry| entry.due))
            .chain(limits)
            .chain(self.markets.next_search())
            .min()
    }

    fn enforce_limits(&mut self, id: RentalId, is_budget_spent: bool) {
        let Some(entry @ RentalEntry { rental, rules, .. }) = self.live.get(&id) else { return };
        let has_passed = |limit: Option<Timestamp>| limit.is_some_and(|limit| limit <= self.now);
        // An unreachable machine may have stopped itself, with its results on it and its lease
        // unspent. So the provider's answer decides what happens to such a machine.
        let is_known_to_run = entry.is_in_contact(self.now) || rental.times.ready.is_none();
        if rental.stage == RentalStage::Draining {
            let can_stop = rental.times.ready.is_some()
                && rental.cloud_offer.offer.enforcer != Enforcer::Nobody;
            if !can_stop && has_passed(rental.lease.map(|lease| lease.expiry)) {
                self.destroy(id);
            } else if entry.is_in_contact(self.now) {
                self.extend_for_download(id);
            }
        } else if rental.end.is_some() && !rental.has_stopped_since_login() {
            // The rental is ending already, so no limit applies.
        } else if has_passed(entry.boot_deadline()) {
            let why = self.current_error(id).or(entry.loading()).unwrap_or("it is still starting");
            let limit = format_duration(rules.boot + entry.extra_boot);
            self.fail_to_start(
                id,
                Cause::Failed,
                format!("timed out after {limit} waiting for an SSH login: {why}"),
            );
        } else if rental.end.is_some() {
            // The rental is restarting only for its results, so only the boot deadline applies.
        } else if has_passed(entry.idle_deadline()) {
            let reason = format!("is released after {} idle", format_duration(rules.unattended));
            self.release(id, Cause::Released, reason);
        } else if is_known_to_run {
            self.enforce_lease(id, is_budget_spent);
        } else if has_passed(rental.lease.map(|lease| lease.wind_down))
            && entry.due.or(entry.call_started).is_none()
        {
            self.poll_now(id);
        }
    }

    /// Gives up a rental that failed to start, and hides its offer for a cool-down period.
    pub(super) fn fail_to_start(&mut self, id: RentalId, cause: Cause, reason: String) {
        let Some(RentalEntry { rental, rules, .. }) = self.live.get(&id) else { return };
        if rental.end.is_none() {
            self.markets.cool_down(&rental.cloud_offer, cause, self.now, rules.poll * 30);
            if cause == Cause::Failed {
                self.events.push((id, RentalEvent::FailedToStart { is_permanent: false }));
            }
        }
        self.lose(id, cause, reason);
    }

    fn make_due_call(&mut self, id: RentalId) {
        let now = self.now;
        let Some(entry) = self.live.get_mut(&id).filter(|t| t.call_started.is_none()) else {
            return;
        };
        let due = entry.due.take_if(|due| *due <= now);
        if due.is_none() || entry.unanswered {
            return;
        }
        if entry.start_refused {
            entry.start_refused = false;
            self.postpone_start(id);
        }
        let Some(entry) = self.live.get_mut(&id) else { return };
        let rental = &entry.rental;
        let expiry = rental.lease.map(|lease| match rental.cloud_offer.offer.enforcer {
            Enforcer::Provider => lease.cutoff(),
            Enforcer::Watchdog | Enforcer::Nobody => lease.expiry,
        });
        // A lease that ran out while the provider gave no answer is renewed after the next poll.
        let may_start = !rental.awaits_restart_money()
            && rental.lease.is_none_or(|lease| lease.wind_down > now);
        let call = match (rental.stage, rental.instance.as_ref().map(|i| i.handle.clone())) {
            // The provider has accepted no order, so there is nothing to destroy.
            (_, None) if rental.end.is_some() => return self.finish(id),
            (_, None) => CloudCall::Create(Box::new(Purchase {
                offer: rental.cloud_offer.offer.clone(),
                label: rental.label.clone(),
                price: rental.price,
                image: rental.image.clone(),
                expiry,
                unattended: entry.rules.unattended,
            })),
            (RentalStage::Stopped, Some(handle)) if may_start => {
                // A provider must not delete the machine while its watchdog waits for the host.
                let wait = entry.rules.boot / 3 + entry.rules.boot_grace();
                let soonest =
                    (rental.cloud_offer.offer.enforcer == Enforcer::Provider).then(|| now + wait);
                CloudCall::Start { handle, expiry: expiry.map(|at| at.max(soonest.unwrap_or(at))) }
            }
            (RentalStage::Releasing, Some(handle)) if !entry.destroyed => {
                CloudCall::Destroy { handle }
            }
            (_, Some(handle)) => CloudCall::Poll { handle },
        };
        entry.call_started = Some(now);
        entry.tries += 1;
        let cloud = rental.cloud_offer.cloud.clone();
        self.requests.push(CloudRequest { cloud, subject: Subject::Rental(id), call });
    }
}

impl RentalEntry {
    /// Returns the delay before the next call, which starts short and grows to the cloud's `poll`.
    pub(super) fn call_delay(&self) -> Duration {
        (self.rules.poll / 32 * (1 << self.tries.min(5))).max(Duration::from_millis(1))
    }

    /// Returns whether the host is logged in, and has renewed the machine's lease recently.
    pub(super) fn is_in_contact(&self, now: Timestamp) -> bool {
        let is_recent = |time| now.since(time) < self.rules.unattended / 2;
        self.logged_in && self.rental.times.last_contact.is_some_and(is_recent)
    }

    /// Returns when the machine must have accepted a login. An order that the provider may have
    /// received has no deadline, because only its answer or a listing can resolve it.
    fn boot_deadline(&self) -> Option<Timestamp> {
        let is_awaited = match self.rental.stage {
            RentalStage::Ordering => !self.unanswered && self.call_started.is_none(),
            RentalStage::Starting => true,
            // A machine cannot be blamed for a start that its provider has not accepted.
            _ => false,
        };
        is_awaited.then(|| self.since + self.rules.boot + self.extra_boot)
    }

    /// Returns the provider's last report on the download of the image, if that is under way.
    pub(super) fn loading(&self) -> Option<&str> {
        self.rental.instance.as_ref()?.labels.get("loading").map(String::as_str)
    }

    /// Returns when an idle machine is released, so that it is not kept long whatever the policy
    /// does.
    fn idle_deadline(&self) -> Option<Timestamp> {
        Some(self.rental.idle_since()? + self.rules.unattended)
    }
}
