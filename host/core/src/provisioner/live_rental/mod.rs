//! One rental's state machine. It takes the provider's answers, logins, the scheduler's requests
//! and the time, and emits calls and events.
//!
//! `lifecycle` owns the stage, with the stored `record` and the `call_schedule`. `provider` makes
//! the calls, `login` follows the SSH connection, and `restarter` handles a machine that stopped
//! itself. `limits`, `status` and `lease_planner` only decide. Everything but the record is rebuilt
//! when the host restarts.

mod call_schedule;
mod lease_planner;
mod lifecycle;
mod limits;
mod login;
mod provider;
mod record;
mod restarter;
mod status;

use std::time::Duration;

use self::{
    lease_planner::{LeasePlanner, Verdict},
    lifecycle::Lifecycle,
    limits::{LimitAction, Limits},
    login::Login,
    provider::{Answer, ProviderCalls},
    restarter::{Restart, Restarter},
    status::{OrderMismatch, Reaction},
};
use super::{
    budget::{Balance, BudgetState, Funds},
    outputs::{Output, REVOKED_REASON, RentalEvent},
};
use crate::{
    Cause, CloudReply, CloudRules, Contact, Defect, ExpectedTraffic, Fault, Instance,
    InstanceStatus, JobId, Level, Purpose, Rental, RentalStage, SlotAssignment, Timestamp,
    format_duration,
};

pub struct LiveRental {
    lifecycle: Lifecycle,
    provider: ProviderCalls,
    login: Login,
    restarter: Restarter,
}

impl LiveRental {
    pub fn new(rental: Rental, rules: CloudRules, now: Timestamp) -> Self {
        Self {
            lifecycle: Lifecycle::new(rental, rules, now),
            provider: ProviderCalls::default(),
            login: Login::Untried,
            restarter: Restarter::default(),
        }
    }

    /// Has a new rental stored, and sends its jobs a first note.
    pub fn announce(&mut self, level: Level, text: String) {
        self.lifecycle.record_mut().mark_changed();
        self.lifecycle.note(level, text);
    }

    /// Takes over a rental from an earlier host, which may have sent its order.
    pub fn resume(&mut self) {
        if self.lifecycle.stage() == RentalStage::Ordering {
            self.provider.seek_order(&mut self.lifecycle);
        }
    }

    pub fn set_rules(&mut self, rules: CloudRules) {
        self.lifecycle.set_rules(rules);
    }

    pub fn take_outputs(&mut self) -> Vec<Output> {
        self.lifecycle.take_outputs()
    }

    /// Returns whether the record has changed since the last call.
    pub fn take_changed(&mut self) -> bool {
        self.lifecycle.record_mut().take_changed()
    }

    pub fn rental(&self) -> &Rental {
        self.lifecycle.rental()
    }

    pub fn is_order_unanswered(&self) -> bool {
        self.provider.is_order_unanswered()
    }

    /// Returns whether the rental is ending, and nothing is known to hold that up.
    pub fn is_about_to_end(&self) -> bool {
        let rental = self.rental();
        rental.end.is_some()
            && self.provider.problem().is_none()
            && !rental.has_stopped_since_login()
    }

    /// Returns the current provider error or login error, if there is one.
    pub fn current_error(&self) -> Option<&str> {
        let needs_login = self.lifecycle.stage() != RentalStage::Releasing;
        self.provider.problem().or(self.login.failure().filter(|_| needs_login))
    }

    /// Returns whether the provider's latest status is too old to rely on. For a ready rental that
    /// means older than `time`, and for a draining one, older than the start of draining.
    pub fn has_stale_status(&self, time: Timestamp) -> bool {
        let observed_at = self.lifecycle.calls().observed_at();
        match self.lifecycle.stage() {
            RentalStage::Ready => observed_at < Some(time),
            RentalStage::Draining => observed_at < Some(self.lifecycle.stage_began()),
            _ => false,
        }
    }

    fn limits(&self) -> Limits<'_> {
        Limits { lifecycle: &self.lifecycle, provider: &self.provider, login: &self.login }
    }

    fn now(&self) -> Timestamp {
        self.lifecycle.now()
    }

    fn planner(&self) -> LeasePlanner<'_> {
        LeasePlanner::new(&self.lifecycle)
    }
}

/// Time.
impl LiveRental {
    /// Sets the time. `lateness` is by how much the host has missed its wake-up.
    pub fn set_time(&mut self, now: Timestamp, lateness: Duration) {
        // A machine is not blamed for the time that the host slept.
        if lateness > self.lifecycle.rules().poll {
            self.lifecycle.extend_timeouts(lateness);
            self.login.extend_timeout(lateness);
        }
        self.lifecycle.set_time(now);
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        self.limits().next().into_iter().chain(self.lifecycle.calls().due()).min()
    }

    /// Acts on the limits that have passed, and makes the call that is due.
    pub fn advance(&mut self, budget_state: BudgetState, funds: &dyn Funds) {
        match self.limits().due_action() {
            Some(LimitAction::Destroy) => self.lifecycle.destroy(),
            Some(LimitAction::ExtendForDownload) => self.extend_for_download(funds),
            Some(LimitAction::FailToStart) => self.fail_at_boot_timeout(),
            Some(LimitAction::ReleaseAsIdle) => {
                let idle = format_duration(self.lifecycle.rules().unattended);
                self.release(Cause::Released, format!("was released after being idle for {idle}"));
            }
            Some(LimitAction::EnforceLease) => self.enforce_lease(budget_state, funds),
            Some(LimitAction::Poll) => self.poll_now(),
            None => {}
        }
        self.provider.make_due_call(&mut self.lifecycle);
    }

    fn fail_at_boot_timeout(&mut self) {
        let loading = self.rental().instance.as_ref().and_then(Instance::loading);
        let why = self.current_error().or(loading).unwrap_or("it is still starting");
        let timeout = format_duration(self.lifecycle.boot_timeout());
        let reason = format!("timed out after {timeout} waiting for an SSH login: {why}");
        self.lifecycle.fail_to_start(Cause::Failed, reason);
    }
}

/// The provider's answers and listings.
impl LiveRental {
    /// Polls the provider now, or as soon as the call under way is answered.
    pub fn poll_now(&mut self) {
        let now = self.now();
        self.lifecycle.calls_mut().call_now(now);
    }

    pub fn answered(&mut self, reply: Result<CloudReply, Fault>, funds: &dyn Funds) {
        let answer = self.provider.end_call(&mut self.lifecycle, reply);
        let Some(Answer { call, result }) = answer else { return };
        let is_conclusive = result.is_ok() && !call.needs_follow_up;
        match result {
            Ok(Some(instance)) => self.observe(instance, funds),
            Ok(None) => self.provider.handle_success(&mut self.lifecycle, call),
            Err(fault) => {
                let start_timeout = self.restarter.start_timeout(&self.lifecycle);
                self.provider.handle_fault(&mut self.lifecycle, call, fault, start_timeout);
            }
        }
        if is_conclusive
            && self.lifecycle.stage() == RentalStage::Ready
            && self.login.is_logged_in()
        {
            self.lifecycle.calls_mut().cancel();
        }
        // This event comes last, so that a job which waits for the answer sees its effects first.
        self.lifecycle.emit(RentalEvent::Observed);
    }

    /// Handles a listing that has the rental's instance with this status.
    pub fn listed(&mut self, status: &InstanceStatus) {
        if self.lifecycle.stage() == RentalStage::Ready && *status != InstanceStatus::Running {
            self.poll_now();
        }
    }

    /// Handles a listed instance that has the label of the rental's order.
    pub fn found_by_label(&mut self, instance: &Instance, funds: &dyn Funds) {
        // If the order's answer is still on its way, that will say which machine is real.
        if self.is_order_unanswered() {
            self.lifecycle.note(Level::Info, "was found by its label".into());
            // Only `poll` can say that the machine has our key.
            let status = InstanceStatus::Starting;
            self.observe(Instance { status, routes: Vec::new(), ..instance.clone() }, funds);
        }
    }

    /// Handles a listing that lacks the rental. `complete_at` is its time, if it had no gaps.
    pub fn missing_from_listing(&mut self, complete_at: Option<Timestamp>) {
        if self.lifecycle.stage() == RentalStage::Ready {
            self.poll_now();
        } else if let Some(asked) = complete_at {
            self.provider.handle_missing_order(&mut self.lifecycle, asked);
        }
    }

    /// Updates the rental from the provider's description of its instance.
    fn observe(&mut self, instance: Instance, funds: &dyn Funds) {
        let status = instance.status.clone();
        let start_timeout = self.restarter.start_timeout(&self.lifecycle);
        self.provider.record_description();
        self.lifecycle.accept_instance(instance, start_timeout);
        if let Some(mismatch) = status::find_mismatch(self.rental()) {
            self.handle_mismatch(&mismatch);
        }
        if status::is_revoked_while_draining(&self.lifecycle, &status) {
            self.lifecycle.emit(RentalEvent::RevokedWhileDraining);
        }
        self.react(status::choose_reaction(&self.lifecycle, &self.login, status), funds);
    }

    fn handle_mismatch(&mut self, mismatch: &OrderMismatch) {
        if let OrderMismatch::Price { price, .. } = mismatch {
            self.lifecycle.record_mut().set_price(*price);
        }
        if self.lifecycle.stage() == RentalStage::Ready {
            self.lifecycle.release(Cause::Failed, mismatch.to_string());
        } else if self.rental().end.is_none() {
            self.lifecycle.fail_to_start(Cause::Failed, mismatch.to_string());
        }
    }

    fn react(&mut self, reaction: Reaction, funds: &dyn Funds) {
        match reaction {
            Reaction::Wait => {}
            Reaction::EndAsExpired => {
                let (cause, reason) =
                    self.planner().expiry_end(BudgetState::Sufficient, funds.budget());
                self.lifecycle.lose(cause, reason);
                self.lifecycle.finish();
            }
            Reaction::EndAsRevoked => {
                self.lifecycle.lose(Cause::Revoked, REVOKED_REASON.into());
                self.lifecycle.finish();
            }
            Reaction::HandleRefusal(fault) => self.lifecycle.handle_refusal(fault),
            Reaction::FailToStart(cause, reason) => self.lifecycle.fail_to_start(cause, reason),
            Reaction::Lose(cause, reason) => self.lifecycle.lose(cause, reason),
            Reaction::Destroy => self.lifecycle.destroy(),
            Reaction::Restart => self.restart(funds),
            Reaction::AwaitLogin => self.lifecycle.await_login(self.now()),
            Reaction::EnforceLease => {
                self.enforce_lease(funds.balance(self.rental()).state(), funds)
            }
        }
    }

    fn restart(&mut self, funds: &dyn Funds) {
        self.login = Login::Untried;
        match self.restarter.restart(&mut self.lifecycle, funds) {
            Restart::Parked(text) => self.provider.record_parking(text),
            Restart::Requested | Restart::Abandoned => {}
        }
    }
}

/// What the host itself learns over SSH.
impl LiveRental {
    pub fn logged_in(&mut self) {
        let now = self.now();
        self.login = Login::LoggedIn;
        self.provider.record_login();
        self.lifecycle.record_mut().record_login(self.restarter.last_seen_parked(), now);
        self.lifecycle.accept_login();
    }

    pub fn logged_out(&mut self, why: String) {
        if self.login.is_logged_in() {
            self.lifecycle.calls_mut().reset_backoff();
            self.poll_now();
        }
        self.login.fail(why, self.lifecycle.now());
    }

    /// Records a lease renewal. If the machine reports when it had stopped, the lease is fitted to
    /// the money that is then left.
    pub fn record_contact(&mut self, contact: Contact, funds: &dyn Funds) {
        let now = self.now();
        let last_contact = self.rental().times.last_contact.unwrap_or_default();
        let record = self.lifecycle.record_mut();
        record.record_contact(contact, now);
        let Some(stopped_at) = contact.stopped_at else { return };
        let is_corrected = record.try_correct_pause(stopped_at.max(last_contact));
        if is_corrected
            && let Some(lease) = self.planner().refitted_lease(&funds.balance(self.rental()))
        {
            self.lifecycle.replace_running_lease(lease);
        }
    }

    /// Destroys a machine that failed its check, hides its offer and counts a failed start.
    pub fn reject(&mut self, defect: &Defect) {
        self.lifecycle.fail_to_start(Cause::Failed, format!("failed its check: {defect}"));
    }

    /// Updates the offer of a machine that passed its check with what the check found, so that no
    /// later job gets GPUs that do not work, or an older driver than it asks for.
    pub fn correct_offer(&mut self, cuda: Option<f64>, gpu_defect: Option<Defect>) {
        self.lifecycle.record_mut().correct_cuda(cuda);
        if let Some(defect) = gpu_defect {
            self.lifecycle.record_mut().remove_gpus();
            let text = format!("is used only for jobs without GPUs: {defect}");
            self.lifecycle.note(Level::Info, text);
        }
    }
}

/// The lease.
impl LiveRental {
    /// Returns how late the rental's jobs could run, if they asked for the cloud's whole `expiry`.
    pub fn latest_wind_down(&self, balance: impl FnOnce() -> Balance) -> Option<Timestamp> {
        self.planner().latest_wind_down(balance)
    }

    /// Returns the dollars that the rental could free, and still run for `shortest`. The lease of a
    /// machine that is out of contact cannot be changed, so it can free nothing.
    pub fn spare_money(&self, shortest: Duration) -> f64 {
        if self.limits().is_in_contact() { self.planner().spare_money(shortest) } else { 0.0 }
    }

    pub fn can_shorten_lease(&self) -> bool {
        let work_lease = self.rental().lease.filter(|lease| lease.purpose == Purpose::Work);
        self.limits().is_in_contact()
            && work_lease.is_some_and(|lease| lease.wind_down > self.now())
    }

    pub fn shorten_lease(&mut self, cut: Duration) {
        let now = self.now();
        self.lifecycle.record_mut().shorten_lease(cut, now);
    }

    /// Lets the rental run for `term` in all, as far as the money allows.
    pub fn lengthen_term(&mut self, term: Duration, funds: &dyn Funds) {
        self.lifecycle.record_mut().set_term(term);
        if let Some(longer) = self.planner().extension(&funds.balance(self.rental())) {
            self.lifecycle.replace_running_lease(longer);
        } else if self.rental().term_under(self.lifecycle.rules()) == term {
            self.lifecycle.record_mut().mark_lease_cut_by_budget();
        }
    }

    /// Reserves money for the traffic of another job.
    pub fn expect_traffic(&mut self, more: ExpectedTraffic, funds: &dyn Funds) {
        let unreserved = funds.balance(self.rental()).unreserved();
        self.lifecycle.record_mut().expect_traffic(more, unreserved);
    }

    /// Gives up a rental whose time or money has run out.
    pub fn expire(&mut self, budget_state: BudgetState, funds: &dyn Funds) {
        let (cause, reason) = self.planner().expiry_end(budget_state, funds.budget());
        self.release(cause, reason);
    }

    fn extend_for_download(&mut self, funds: &dyn Funds) {
        if let Some(longer) = self.planner().download_extension(funds) {
            self.lifecycle.replace_running_lease(longer);
        }
    }

    fn enforce_lease(&mut self, budget_state: BudgetState, funds: &dyn Funds) {
        match self.planner().review(budget_state, funds) {
            Verdict::Keep => {}
            Verdict::Extend(longer) => self.lifecycle.replace_running_lease(longer),
            Verdict::End(cause, reason) => self.release(cause, reason),
        }
    }
}

/// The jobs' use of the machine.
impl LiveRental {
    pub fn assign(&mut self, job: JobId, slots: &[u32]) {
        let now = self.now();
        self.lifecycle.record_mut().assign(job, slots, now);
    }

    pub fn unassign(&mut self, leaves: impl Fn(&SlotAssignment) -> bool) {
        let now = self.now();
        self.lifecycle.record_mut().unassign(leaves, now);
    }

    /// Notes since when the machine's members have worked without a download of their results.
    pub fn set_unsaved_since(&mut self, since: Option<Timestamp>) {
        self.restarter.set_unsaved_since(since);
    }

    /// Starts the grace period in which the rental is kept for the results on it.
    pub fn keep_for_results(&mut self) {
        let span = self.lifecycle.rules().unattended;
        let until = self.now() + span;
        let name = self.rental().machine();
        let text =
            format!("is kept for {}; `schedhost ssh {name}` reaches it", format_duration(span));
        self.lifecycle.record_mut().keep_for_results(until);
        self.lifecycle.note(Level::Warning, text);
    }

    /// Releases the rental gracefully. If it is ending already, the first reason is kept.
    pub fn release(&mut self, cause: Cause, reason: String) {
        self.lifecycle.release(cause, reason);
    }

    /// Destroys a rental that is ending, now that its members are gone.
    pub fn destroy_if_leaving(&mut self) {
        if self.rental().is_leaving() {
            self.lifecycle.destroy();
        }
    }
}
