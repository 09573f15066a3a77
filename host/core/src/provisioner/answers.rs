//! What a cloud's answers about one rental mean.

use std::time::Duration;

use super::{Provisioner, RentalEvent, TAKEN_BACK, Tracked};
use crate::{
    Cause, CloudReply, Fault, Instance, InstanceStatus, Lease, Level, RentalId, RentalStage,
    Subject, Timestamp, brief, dollars,
};

/// How much dearer than its order a machine may turn out: providers round, and price disks apart.
const PRICE_TOLERANCE: f64 = 1.02;

/// After so many faults in a row, nothing waits any longer for a provider's word.
const PATIENCE: u32 = 8;

fn wrong_answer() -> Fault {
    Fault::Unknown("its adapter answered another question".into())
}

impl Provisioner {
    pub fn answered(&mut self, cloud: &str, subject: Subject, answer: Result<CloudReply, Fault>) {
        match (subject, answer) {
            (Subject::Rental(id), answer) => self.answered_about(id, answer),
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
            self.markets.restock(cloud);
        }
    }

    fn answered_about(&mut self, id: RentalId, answer: Result<CloudReply, Fault>) {
        let now = self.now;
        let Some(tracked) = self.live.get_mut(&id) else { return };
        let Some(asked) = tracked.calling.take() else { return };
        // Set if the stage moved on meanwhile, so that the answer is to an earlier stage's call.
        let is_overtaken = tracked.tries == 0;
        let was_poll = matches!(tracked.rental.stage, RentalStage::Ready | RentalStage::Draining);
        let answer = match answer {
            Ok(CloudReply::Instance(_)) => answer,
            Ok(_) if was_poll => Err(wrong_answer()),
            _ => answer,
        };
        let is_urgent = std::mem::take(&mut tracked.look_again) || is_overtaken;
        tracked.due = Some(if is_urgent { now } else { now + tracked.pause() });
        tracked.faults = if answer.is_ok() { 0 } else { tracked.faults + 1 };
        if tracked.faults > 0
            && tracked.rental.is_restarting()
            && tracked.rental.stage == RentalStage::Starting
        {
            // Its start cannot be repeated while the provider fails, so that time does not count.
            tracked.since = tracked.since + now.since(asked) + tracked.pause();
        }
        if tracked.faults == 0 || tracked.faults >= PATIENCE {
            tracked.observed = Some(asked);
        }

        match (tracked.rental.stage, answer) {
            (_, Ok(CloudReply::Instance(instance))) => {
                if !tracked.rental.is_parked() {
                    tracked.complaint = None;
                }
                self.observe(id, *instance);
            }
            (RentalStage::Ordering, Err(fault)) => self.order_failed(id, fault),
            (RentalStage::Ordering, Ok(_)) => {
                self.order_failed(id, Fault::Unknown("the answer was no machine".into()));
            }
            _ if is_overtaken => {}
            (RentalStage::Stopped, Ok(_)) => {
                // Its deadline runs on, apart from time in which its provider would not start it.
                let since = if tracked.complaint.take().is_some() { now } else { tracked.since };
                self.enter(id, RentalStage::Starting);
                self.live.entry(id).and_modify(|tracked| tracked.since = since);
            }
            (RentalStage::Stopped, Err(Fault::Unavailable(why)))
                if tracked.may_wait_to_start(now) =>
            {
                tracked.start_refused = true;
                tracked.due = Some(now + tracked.parked_pause());
                if tracked.complaint.replace(why.clone()).is_none() {
                    let text = format!(
                        "cannot be started for now, and has results on its disk: {why}; it is \
                         tried for up to {}, unless `schedhost down` gives the results up",
                        brief(tracked.start_timeout())
                    );
                    self.say(id, Level::Warning, text);
                }
            }
            (RentalStage::Stopped, Err(Fault::Unavailable(why) | Fault::Invalid(why))) => {
                self.lose(id, Cause::Revoked, format!("cannot be started again: {why}"));
            }
            (RentalStage::Releasing, Ok(_)) => (tracked.destroyed, tracked.due) = (true, Some(now)),
            (_, Ok(_)) => {}
            (stage, Err(fault)) => {
                let did_nothing = matches!(fault, Fault::Denied(_) | Fault::Busy(_));
                tracked.start_refused = did_nothing && tracked.is_start_asked(asked);
                let is_passing = matches!(fault, Fault::Busy(_)) && tracked.tries < 5;
                if !is_passing && tracked.complaint.replace(fault.to_string()).is_none() {
                    let what =
                        if stage == RentalStage::Releasing { "destroyed" } else { "checked" };
                    let cost =
                        if tracked.rental.price > 0.0 { ", and still costs money" } else { "" };
                    let text = format!("cannot be {what} for now{cost}: {fault}");
                    self.say(id, Level::Warning, text);
                    self.edit(id);
                }
            }
        }
        if let Some(tracked) = self.live.get_mut(&id)
            && (tracked.rental.stage == RentalStage::Ready && tracked.logged_in && !is_urgent)
            && tracked.faults == 0
        {
            tracked.due = None;
        }
        // Last, so that whoever waits for it has heard what came of it.
        self.notices.push((id, RentalEvent::Observed));
    }

    fn order_failed(&mut self, id: RentalId, fault: Fault) {
        let now = self.now;
        let Some(tracked) = self.live.get_mut(&id) else { return };
        match fault {
            Fault::Busy(why) => tracked.complaint = Some(why),
            Fault::Unknown(why) => {
                (tracked.unanswered, tracked.since) = (true, now);
                if let Some(account) = self.accounts.get_mut(&tracked.rental.cloud_offer.cloud) {
                    account.list_due = Some(now);
                }
                let text = format!("may or may not exist, and is being looked for: {why}");
                tracked.complaint = Some(why);
                self.doubt(id);
                self.say(id, Level::Warning, text);
            }
            refusal => {
                self.refused(id, refusal);
                self.finish(id);
            }
        }
    }

    /// The provider will not run it.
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
            Fault::Invalid(_) => self.notices.push((id, RentalEvent::FalseStart(true))),
            _ => {}
        }
        let is_free = never_began && !matches!(fault, Fault::Unknown(_));
        let cause = if is_free { Cause::Unavailable } else { Cause::Failed };
        self.fail_to_start(id, cause, format!("could not be started: {fault}"));
    }

    /// Takes in the provider's own word on a rental.
    pub(super) fn observe(&mut self, id: RentalId, mut instance: Instance) {
        let now = self.now;
        let Some(tracked) = self.live.get_mut(&id) else { return };
        let start_timeout = tracked.start_timeout();
        let Tracked { rental, rules, unanswered, extra_boot, observed, since, .. } = tracked;
        *unanswered = false;
        if instance.labels.contains_key("loading") && rental.times.booted.is_none() {
            // A large image takes long on a slow link. The limit is 40 minutes in all, by default.
            *extra_boot = now.since(*since).min(rules.boot * 5 / 3);
        } else if rental.is_restarting() && instance.status == InstanceStatus::Starting {
            // A provider may accept a start, and then wait for the machine's GPUs to be free.
            *extra_boot = now.since(*since).min(start_timeout);
        }
        if let Some(known) = rental.instance.as_ref().filter(|_| instance.routes.is_empty()) {
            instance.routes.clone_from(&known.routes);
        }
        let (status, is_news) =
            (instance.status.clone(), rental.instance.as_ref() != Some(&instance));
        rental.instance = Some(instance);
        rental.times.accepted.get_or_insert(now);
        if status == InstanceStatus::Running {
            rental.times.booted.get_or_insert(now);
            // Evidently nothing has enforced its expiry.
            if let Some(lease) = &mut rental.lease {
                lease.reserved_until = lease.reserved_until.max(observed.unwrap_or(now));
            }
        }
        match (rental.stage, &rental.end) {
            (RentalStage::Ordering, Some(_)) => self.destroy(id),
            (RentalStage::Ordering, None) => self.enter(id, RentalStage::Starting),
            _ if is_news => drop(self.edit(id)),
            _ => {}
        }
        self.check_terms(id);
        self.judge(id, status);
    }

    /// A machine that is not what was ordered would break the budget's reckoning.
    fn check_terms(&mut self, id: RentalId) {
        let Some(Tracked { rental, .. }) = self.live.get_mut(&id) else { return };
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

    fn judge(&mut self, id: RentalId, status: InstanceStatus) {
        let now = self.now;
        let Some(tracked) = self.live.get_mut(&id) else { return };
        let stopped_itself = tracked.may_have_stopped_itself(now);
        let Tracked { rental, rules, silence, .. } = &*tracked;
        let has_served = rental.times.ready.is_some();
        let has_expired = rental.lease.is_some_and(|lease| lease.expiry <= now);
        // The answer may have waited while the host slept, so it tells only of when it was asked.
        let asked = tracked.observed.unwrap_or(now);
        // One that was slow to start again gets as long for its download as its watchdog waits.
        let is_overdue = rental.lease.is_some_and(|lease| lease.reserved_until <= asked)
            && tracked.since + rules.boot_grace() <= asked;
        let revoked = || TAKEN_BACK.to_owned();
        let is_off = matches!(status, InstanceStatus::Gone | InstanceStatus::Stopped);
        if rental.stage == RentalStage::Draining && is_off && !has_expired && !stopped_itself {
            self.notices.push((id, RentalEvent::Forestalled));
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
            (RentalStage::Releasing, _) => tracked.destroyed = false,
            (_, InstanceStatus::Failed(fault)) if !has_served => self.refused(id, fault),
            (_, InstanceStatus::Failed(why)) => {
                self.lose(id, Cause::Failed, format!("broke down: {why}"));
            }
            // It has been told to start, and has until its deadline. It may have been left again.
            (RentalStage::Starting, InstanceStatus::Stopped) if has_served && tracked.tries > 8 => {
                self.wake(id);
            }
            (RentalStage::Stopped, InstanceStatus::Stopped) => self.wake(id),
            (RentalStage::Stopped, _) if !rental.is_parked() => {
                self.enter(id, RentalStage::Starting)
            }
            (RentalStage::Starting | RentalStage::Stopped, _) if has_served => {}
            (RentalStage::Ready, InstanceStatus::Stopped)
                if stopped_itself && rental.current_assignments().next().is_some() =>
            {
                self.wake(id);
            }
            // It would have been destroyed by now if its members had nothing more to give.
            (RentalStage::Draining, InstanceStatus::Stopped) if stopped_itself => self.wake(id),
            (RentalStage::Draining, InstanceStatus::Running) if is_overdue => self.destroy(id),
            (_, InstanceStatus::Stopped) if !has_served && rental.cloud_offer.offer.spot => {
                self.fail_to_start(id, Cause::Revoked, revoked());
            }
            (_, InstanceStatus::Stopped) if !has_served => {
                self.fail_to_start(id, Cause::Failed, "stopped before it ever ran".into());
            }
            (_, InstanceStatus::Stopped) => self.lose(id, Cause::Revoked, revoked()),
            (RentalStage::Starting, InstanceStatus::Unreachable) => {
                self.fail_to_start(id, Cause::Failed, "went offline while it started".into());
            }
            (RentalStage::Starting, _) => {}
            // The provider answers, so it is not the host's own network that is away.
            _ => match silence.as_ref().filter(|(since, _)| *since + rules.lost_after <= asked) {
                Some((_, why)) => {
                    let reason = format!("was silent for {}: {why}", brief(rules.lost_after));
                    self.lose(id, Cause::Failed, reason);
                }
                None => self.enforce_lease(id, self.is_nearly_broke()),
            },
        }
    }
}

impl Tracked {
    /// Whether the call that was made at `asked` was one to start the machine.
    fn is_start_asked(&self, asked: Timestamp) -> bool {
        let rental = &self.rental;
        rental.stage == RentalStage::Stopped
            && !rental.is_parked()
            && rental.lease.is_none_or(|lease| lease.wind_down > asked)
    }

    /// How long a stopped machine whose GPUs are taken is waited for. Waiting for longer than its
    /// unsaved work took would cost more time than running that work again, if that is possible.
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
