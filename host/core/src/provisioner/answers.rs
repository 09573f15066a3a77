//! Handles a cloud's answers, and updates a rental from the status that its provider reports.

use std::time::Duration;

use super::{Provisioner, REVOKED_REASON, RentalEntry, RentalEvent};
use crate::{
    Cause, CloudReply, Fault, Instance, InstanceStatus, Lease, Level, RentalId, RentalStage,
    Subject, Timestamp, dollars, format_duration,
};

/// The factor by which a machine's price may exceed that of its order. Providers round prices, and
/// charge for disks separately.
const PRICE_TOLERANCE: f64 = 1.02;

/// After this many failed calls in a row, jobs stop waiting for the provider's answer.
const MAX_CONSECUTIVE_FAULTS: u32 = 8;

fn wrong_answer() -> Fault {
    Fault::Unknown("its adapter returned the wrong kind of reply".into())
}

impl Provisioner {
    pub fn answered(&mut self, cloud: &str, subject: Subject, answer: Result<CloudReply, Fault>) {
        match (subject, answer) {
            (Subject::Rental(id), answer) => self.handle_rental_answer(id, answer),
            (Subject::Account, Ok(CloudReply::Listing(listing))) => self.listed(cloud, Ok(listing)),
            (Subject::Account, other) => {
                self.listed(cloud, Err(other.err().unwrap_or_else(wrong_answer)))
            }
            (Subject::Market(market), answer) => {
                let offers = match answer {
                    Ok(CloudReply::Offers(offers)) => Ok(offers),
                    other => Err(other.err().unwrap_or_else(wrong_answer)),
                };
                if let Err(Fault::Denied(why) | Fault::Invalid(why)) = &offers {
                    self.halt(cloud, why);
                }
                self.markets.searched(market, cloud, offers, self.now);
            }
        }
    }

    fn halt(&mut self, cloud: &str, why: &str) {
        if let Some(account) = self.accounts.get_mut(cloud) {
            account.halted = Some(why.to_owned());
            self.markets.mark_cloud_dirty(cloud);
        }
    }

    fn handle_rental_answer(&mut self, id: RentalId, answer: Result<CloudReply, Fault>) {
        let now = self.now;
        let Some(entry) = self.live.get_mut(&id) else { return };
        let Some(asked) = entry.call_started.take() else { return };
        // If the stage changed during the call, the answer is to an earlier stage's call.
        let is_stale = entry.tries == 0;
        let was_poll = matches!(entry.rental.stage, RentalStage::Ready | RentalStage::Draining);
        let answer = match answer {
            Ok(CloudReply::Instance(_)) => answer,
            Ok(_) if was_poll => Err(wrong_answer()),
            _ => answer,
        };
        let is_urgent = std::mem::take(&mut entry.poll_again) || is_stale;
        entry.due = Some(if is_urgent { now } else { now + entry.call_delay() });
        entry.faults = if answer.is_ok() { 0 } else { entry.faults + 1 };
        if entry.faults > 0
            && entry.rental.has_stopped_since_login()
            && entry.rental.stage == RentalStage::Starting
        {
            // The start cannot be repeated while the provider fails, so that time does not count.
            entry.since = entry.since + now.since(asked) + entry.call_delay();
        }
        if entry.faults == 0 || entry.faults >= MAX_CONSECUTIVE_FAULTS {
            entry.observed = Some(asked);
        }

        match (entry.rental.stage, answer) {
            (_, Ok(CloudReply::Instance(instance))) => {
                if !entry.rental.awaits_restart_money() {
                    entry.provider_error = None;
                }
                self.observe(id, *instance);
            }
            (RentalStage::Ordering, Err(fault)) => self.order_failed(id, fault),
            (RentalStage::Ordering, Ok(_)) => {
                self.order_failed(
                    id,
                    Fault::Unknown("the reply did not describe a machine".into()),
                );
            }
            _ if is_stale => {}
            (RentalStage::Stopped, Ok(_)) => {
                // The boot deadline keeps running, unless the provider had refused to start it.
                let had_error = entry.provider_error.take().is_some();
                let since = if had_error { now } else { entry.since };
                self.set_stage(id, RentalStage::Starting);
                self.live.entry(id).and_modify(|entry| entry.since = since);
            }
            (RentalStage::Stopped, Err(Fault::Unavailable(why)))
                if entry.may_wait_to_start(now) =>
            {
                entry.start_refused = true;
                entry.due = Some(now + entry.parked_poll_interval());
                let is_first_error = entry.provider_error.is_none();
                entry.provider_error = Some(why.clone());
                if is_first_error {
                    let text = format!(
                        "cannot be started for now, and has results on its disk: {why}; it is \
                         tried for up to {}, unless `schedhost down` discards the results",
                        format_duration(entry.start_timeout())
                    );
                    self.note(id, Level::Warning, text);
                }
            }
            (RentalStage::Stopped, Err(Fault::Unavailable(why) | Fault::Invalid(why))) => {
                self.lose(id, Cause::Revoked, format!("cannot be started again: {why}"));
            }
            (RentalStage::Releasing, Ok(_)) => {
                entry.destroyed = true;
                entry.due = Some(now);
            }
            (_, Ok(_)) => {}
            (stage, Err(fault)) => {
                let did_nothing = matches!(fault, Fault::Denied(_) | Fault::Busy(_));
                entry.start_refused = did_nothing && entry.is_start_asked(asked);
                let is_transient = matches!(fault, Fault::Busy(_)) && entry.tries < 5;
                let is_first_error = entry.provider_error.is_none();
                if !is_transient {
                    entry.provider_error = Some(fault.to_string());
                }
                if !is_transient && is_first_error {
                    let what =
                        if stage == RentalStage::Releasing { "destroyed" } else { "checked" };
                    let cost =
                        if entry.rental.price > 0.0 { ", and still costs money" } else { "" };
                    let text = format!("cannot be {what} for now{cost}: {fault}");
                    self.note(id, Level::Warning, text);
                    self.edit(id);
                }
            }
        }
        if let Some(entry) = self.live.get_mut(&id)
            && (entry.rental.stage == RentalStage::Ready && entry.logged_in && !is_urgent)
            && entry.faults == 0
        {
            entry.due = None;
        }
        // This event comes last, so that a job which waits for the answer sees its effects first.
        self.events.push((id, RentalEvent::Observed));
    }

    fn order_failed(&mut self, id: RentalId, fault: Fault) {
        let now = self.now;
        let Some(entry) = self.live.get_mut(&id) else { return };
        match fault {
            Fault::Busy(why) => entry.provider_error = Some(why),
            Fault::Unknown(why) => {
                entry.unanswered = true;
                entry.since = now;
                if let Some(account) = self.accounts.get_mut(&entry.rental.cloud_offer.cloud) {
                    account.list_due = Some(now);
                }
                let text = format!("may or may not exist, and is being looked for: {why}");
                entry.provider_error = Some(why);
                self.watch_for_unanswered_order(id);
                self.note(id, Level::Warning, text);
            }
            refusal => {
                self.refused(id, refusal);
                self.finish(id);
            }
        }
    }

    /// Handles a provider's refusal to run the rental.
    fn refused(&mut self, id: RentalId, fault: Fault) {
        let Some(rental) = self.get(id).filter(|rental| rental.end.is_none()) else {
            return self.destroy(id);
        };
        let cloud = rental.cloud_offer.cloud.clone();
        // An order for any machine of a kind may be accepted, and still be out of stock. One for a
        // particular machine, or one whose image is billed, has failed if it was seen to begin.
        let may_be_out_of_stock =
            rental.cloud_offer.offer.unit.is_none() && rental.image_cost == 0.0;
        let has_begun = rental.times.accepted.is_some_and(|accepted| accepted < self.now);
        let never_began = rental.times.booted.is_none() && (may_be_out_of_stock || !has_begun);
        match &fault {
            Fault::Denied(why) => self.halt(&cloud, why),
            Fault::Invalid(_) => {
                self.events.push((id, RentalEvent::FailedToStart { is_permanent: true }))
            }
            _ => {}
        }
        let is_free = never_began && !matches!(fault, Fault::Unknown(_));
        let cause = if is_free { Cause::Unavailable } else { Cause::Failed };
        self.fail_to_start(id, cause, format!("could not be started: {fault}"));
    }

    /// Updates a rental from the provider's description of its instance.
    pub(super) fn observe(&mut self, id: RentalId, mut instance: Instance) {
        let now = self.now;
        let Some(entry) = self.live.get_mut(&id) else { return };
        let start_timeout = entry.start_timeout();
        let RentalEntry { rental, rules, unanswered, extra_boot, observed, since, .. } = entry;
        *unanswered = false;
        if instance.labels.contains_key("loading") && rental.times.booted.is_none() {
            // A large image takes long on a slow link. The limit is 40 minutes in all, by default.
            *extra_boot = now.since(*since).min(rules.boot * 5 / 3);
        } else if rental.has_stopped_since_login() && instance.status == InstanceStatus::Starting {
            // A provider may accept a start, and then wait for the machine's GPUs to be free.
            *extra_boot = now.since(*since).min(start_timeout);
        }
        if let Some(known) = rental.instance.as_ref().filter(|_| instance.routes.is_empty()) {
            instance.routes.clone_from(&known.routes);
        }
        let status = instance.status.clone();
        let has_changed = rental.instance.as_ref() != Some(&instance);
        rental.instance = Some(instance);
        rental.times.accepted.get_or_insert(now);
        if status == InstanceStatus::Running {
            rental.times.booted.get_or_insert(now);
            // A machine that runs past its lease shows that nothing has enforced the expiry.
            if let Some(lease) = &mut rental.lease {
                lease.reserved_until = lease.reserved_until.max(observed.unwrap_or(now));
            }
        }
        match (rental.stage, &rental.end) {
            (RentalStage::Ordering, Some(_)) => self.destroy(id),
            (RentalStage::Ordering, None) => self.set_stage(id, RentalStage::Starting),
            _ if has_changed => {
                self.edit(id);
            }
            _ => {}
        }
        self.check_terms(id);
        self.handle_status(id, status);
    }

    /// Gives up a machine that costs more than was ordered, or is unexpectedly a spot machine,
    /// because the budget's reservations would not hold for it.
    fn check_terms(&mut self, id: RentalId) {
        let Some(RentalEntry { rental, .. }) = self.live.get_mut(&id) else { return };
        let Some(Instance { price, spot, .. }) = rental.instance else { return };
        let ordered = rental.price;
        let reason = match price.filter(|price| *price > ordered * PRICE_TOLERANCE) {
            Some(price) => {
                rental.price = price;
                format!("costs {} an hour, not the {} agreed", dollars(price), dollars(ordered))
            }
            None if spot == Some(true) && !rental.cloud_offer.offer.spot => {
                "is a spot machine, though it was ordered on demand".into()
            }
            None => return,
        };
        if rental.stage == RentalStage::Ready {
            self.release(id, Cause::Failed, reason);
        } else if rental.end.is_none() {
            self.fail_to_start(id, Cause::Failed, reason);
        }
    }

    fn handle_status(&mut self, id: RentalId, status: InstanceStatus) {
        let now = self.now;
        let Some(entry) = self.live.get_mut(&id) else { return };
        let stopped_itself = entry.may_have_stopped_itself(now);
        let RentalEntry { rental, rules, login_failure, .. } = &*entry;
        let was_ever_ready = rental.times.ready.is_some();
        let has_expired = rental.lease.is_some_and(|lease| lease.expiry <= now);
        // The answer may have waited while the host slept, so it is dated by its request.
        let asked = entry.observed.unwrap_or(now);
        // A machine that was slow to restart gets as long for its download as its watchdog waits.
        let is_overdue = rental.lease.is_some_and(|lease| lease.reserved_until <= asked)
            && entry.since + rules.boot_grace() <= asked;
        let revoked = || REVOKED_REASON.to_owned();
        let is_off = matches!(status, InstanceStatus::Gone | InstanceStatus::Stopped);
        if rental.stage == RentalStage::Draining && is_off && !has_expired && !stopped_itself {
            self.events.push((id, RentalEvent::RevokedWhileDraining));
        }
        match (rental.stage, status) {
            (_, InstanceStatus::Gone) => {
                if has_expired {
                    let (cause, reason) = self.expiry_end(id, false);
                    self.set_end(id, cause, reason);
                }
                self.lose(id, Cause::Revoked, revoked());
                self.finish(id);
            }
            (RentalStage::Releasing, _) => entry.destroyed = false,
            (_, InstanceStatus::Failed(fault)) if !was_ever_ready => self.refused(id, fault),
            (_, InstanceStatus::Failed(why)) => {
                self.lose(id, Cause::Failed, format!("broke down: {why}"));
            }
            // The machine was told to start, but is still stopped. It may have stopped itself
            // again, so it is started once more, within the same deadline.
            (RentalStage::Starting, InstanceStatus::Stopped)
                if was_ever_ready && entry.tries > 8 =>
            {
                self.restart(id);
            }
            (RentalStage::Stopped, InstanceStatus::Stopped) => self.restart(id),
            (RentalStage::Stopped, _) if !rental.awaits_restart_money() => {
                self.set_stage(id, RentalStage::Starting)
            }
            (RentalStage::Starting | RentalStage::Stopped, _) if was_ever_ready => {}
            (RentalStage::Ready, InstanceStatus::Stopped)
                if stopped_itself && rental.current_assignments().next().is_some() =>
            {
                self.restart(id);
            }
            // The machine would have been destroyed by now if nothing were left to download.
            (RentalStage::Draining, InstanceStatus::Stopped) if stopped_itself => self.restart(id),
            (RentalStage::Draining, InstanceStatus::Running) if is_overdue => self.destroy(id),
            (_, InstanceStatus::Stopped) if !was_ever_ready && rental.cloud_offer.offer.spot => {
                self.fail_to_start(id, Cause::Revoked, revoked());
            }
            (_, InstanceStatus::Stopped) if !was_ever_ready => {
                self.fail_to_start(id, Cause::Failed, "stopped before it ever ran".into());
            }
            (_, InstanceStatus::Stopped) => self.lose(id, Cause::Revoked, revoked()),
            (RentalStage::Starting, InstanceStatus::Unreachable) => {
                self.fail_to_start(id, Cause::Failed, "went offline while it started".into());
            }
            (RentalStage::Starting, _) => {}
            // The provider answers, so the host's own network is not what is down.
            _ => {
                match login_failure.as_ref().filter(|(since, _)| *since + rules.lost_after <= asked)
                {
                    Some((_, why)) => {
                        let reason = format!(
                            "did not respond for {}: {why}",
                            format_duration(rules.lost_after)
                        );
                        self.lose(id, Cause::Failed, reason);
                    }
                    None => self.enforce_lease(id, self.is_budget_nearly_spent()),
                }
            }
        }
    }
}

impl RentalEntry {
    /// Returns whether the call that was made at `asked` was one to start the machine.
    fn is_start_asked(&self, asked: Timestamp) -> bool {
        let rental = &self.rental;
        rental.stage == RentalStage::Stopped
            && !rental.awaits_restart_money()
            && rental.lease.is_none_or(|lease| lease.wind_down > asked)
    }

    /// Returns how long to wait for a stopped machine whose GPUs are taken. If its unsaved work can
    /// be redone, waiting for longer than that work took would cost more time than redoing it.
    fn start_timeout(&self) -> Duration {
        let rental = &self.rental;
        let Some(pause) = rental.pauses.last() else { return Duration::ZERO };
        let unsaved = pause.from.since(self.unsaved_since.unwrap_or(pause.from));
        let cannot_be_redone = |lease: &Lease| {
            let paid_for = lease.wind_down.since(pause.until.unwrap_or(pause.from));
            rental.is_for_download() || (lease.cut_by_budget && paid_for < unsaved)
        };
        rental.lease.filter(cannot_be_redone).map_or(unsaved, |it| it.end().since(self.since))
    }

    fn may_wait_to_start(&self, now: Timestamp) -> bool {
        let rental = &self.rental;
        let is_paid_for = rental.lease.is_none_or(|lease| lease.reserved_until <= lease.disk_until);
        is_paid_for && now < self.since + self.start_timeout()
    }
}
