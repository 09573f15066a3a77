//! A rental's time limits: when the next one comes, and what is to be done about those that have
//! passed.

use super::{lifecycle::Lifecycle, login::Login, provider::ProviderCalls};
use crate::{Enforcer, RentalStage, Timestamp};

/// Answers questions about one rental's time limits. It changes nothing.
pub struct Limits<'a> {
    pub lifecycle: &'a Lifecycle,
    pub provider: &'a ProviderCalls,
    pub login: &'a Login,
}

/// What a rental's time limits call for.
pub enum LimitAction {
    /// The machine has expired while it drained, and cannot stop itself.
    Destroy,
    /// The machine drains and is in contact, so its lease can be extended for its download.
    ExtendForDownload,
    /// The machine has not accepted a login within its boot timeout.
    FailToStart,
    ReleaseAsIdle,
    /// The machine is known to run, so its lease applies.
    EnforceLease,
    /// The lease is over, but only the provider can say whether the machine still runs.
    Poll,
}

impl Limits<'_> {
    /// Returns the time of the next limit that has yet to pass.
    pub fn next(&self) -> Option<Timestamp> {
        let rental = self.lifecycle.rental();
        let now = self.lifecycle.now();
        // Only a late wake-up shows that the host slept. A restarting machine needs regular
        // wake-ups, so that the sleep does not count against its boot deadline.
        let heartbeat = now + self.lifecycle.rules().poll;
        let limits = [
            self.boot_deadline(),
            self.idle_deadline(),
            rental.kept_for_results_until,
            rental.lease.map(|lease| lease.wind_down),
            rental.lease.map(|lease| lease.expiry),
            rental.has_stopped_since_login().then_some(heartbeat),
        ];
        limits.into_iter().flatten().filter(|limit| *limit > now).min()
    }

    pub fn due_action(&self) -> Option<LimitAction> {
        let rental = self.lifecycle.rental();
        if rental.stage == RentalStage::Draining {
            self.action_while_draining()
        } else if rental.end.is_none() {
            self.action_while_wanted()
        } else if rental.has_stopped_since_login() {
            // The rental is restarting only for its results, so only the boot deadline applies.
            self.has_passed(self.boot_deadline()).then_some(LimitAction::FailToStart)
        } else {
            None
        }
    }

    /// Returns whether the host is logged in, and has renewed the machine's lease recently.
    pub fn is_in_contact(&self) -> bool {
        let lifecycle = self.lifecycle;
        let is_recent = |time| lifecycle.now().since(time) < lifecycle.rules().unattended / 2;
        self.login.is_logged_in() && lifecycle.rental().times.last_contact.is_some_and(is_recent)
    }

    fn action_while_draining(&self) -> Option<LimitAction> {
        let rental = self.lifecycle.rental();
        let can_stop =
            rental.times.ready.is_some() && rental.cloud_offer.offer.enforcer != Enforcer::Nobody;
        if !can_stop && self.has_passed(rental.lease.map(|lease| lease.expiry)) {
            Some(LimitAction::Destroy)
        } else {
            self.is_in_contact().then_some(LimitAction::ExtendForDownload)
        }
    }

    fn action_while_wanted(&self) -> Option<LimitAction> {
        let rental = self.lifecycle.rental();
        // An unreachable machine may have stopped itself, with its results on it and its lease
        // unspent. So the provider's answer decides what happens to such a machine.
        let is_known_to_run = self.is_in_contact() || rental.times.ready.is_none();
        if self.has_passed(self.boot_deadline()) {
            Some(LimitAction::FailToStart)
        } else if self.has_passed(self.idle_deadline()) {
            Some(LimitAction::ReleaseAsIdle)
        } else if is_known_to_run {
            Some(LimitAction::EnforceLease)
        } else if self.has_passed(rental.lease.map(|lease| lease.wind_down))
            && self.lifecycle.calls().is_idle()
        {
            Some(LimitAction::Poll)
        } else {
            None
        }
    }

    fn has_passed(&self, limit: Option<Timestamp>) -> bool {
        limit.is_some_and(|limit| limit <= self.lifecycle.now())
    }

    /// Returns when the machine must have accepted a login. An order that the provider may have
    /// received has no deadline, because only its answer or a listing can resolve it.
    fn boot_deadline(&self) -> Option<Timestamp> {
        let lifecycle = self.lifecycle;
        let is_awaited = match lifecycle.stage() {
            RentalStage::Ordering => {
                !self.provider.is_order_unanswered() && !lifecycle.calls().is_under_way()
            }
            RentalStage::Starting => true,
            // A machine cannot be blamed for a start that its provider has not accepted.
            _ => false,
        };
        is_awaited.then(|| lifecycle.stage_began() + lifecycle.boot_timeout())
    }

    /// Returns when an idle machine is released, so that it is not kept long whatever the policy
    /// does.
    fn idle_deadline(&self) -> Option<Timestamp> {
        Some(self.lifecycle.rental().idle_since()? + self.lifecycle.rules().unattended)
    }
}
