//! Comparing the records with a provider's list. A listing only ever finds machines, settles
//! unanswered orders and prompts a closer look: absence from it ends no machine that is known.

use itertools::Itertools;

use super::{Provisioner, RentalEvent, Tracked};
use crate::{
    Cause, CloudOffer, End, Fault, Instance, InstanceStatus, Level, Listing, Rental, RentalId,
    RentalStage, RentalTimes, SlotAssignment, Timestamp,
};

/// After so many in a row have failed, the host stays no longer for a listing that it owes.
const LISTING_TRIES: u32 = 5;

impl Provisioner {
    pub(super) fn listed(&mut self, cloud: &str, listing: Result<Listing, Fault>) {
        let Some(account) = self.accounts.get_mut(cloud) else { return };
        let Some(asked) = account.listing.take() else { return };
        let fault = match &listing {
            Ok(Listing { gaps, .. }) if gaps.is_empty() => None,
            Ok(Listing { gaps, .. }) => Some(format!("{} could not be listed", gaps.join(", "))),
            Err(fault) => Some(fault.to_string()),
        };
        let failures = account.unlisted.take().map_or(1, |(_, count)| count + 1);
        account.unlisted = fault.map(|why| (why, failures));
        if account.unlisted.is_none() || failures >= LISTING_TRIES {
            account.owed.take_if(|owed| *owed <= asked);
        }
        if let Ok(Listing { instances, gaps }) = listing {
            let present = instances.into_iter().filter(|i| i.status != InstanceStatus::Gone);
            let present = present.collect_vec();
            present.iter().for_each(|instance| self.identify(cloud, instance, asked));
            self.miss(cloud, &present, gaps.is_empty().then_some(asked));
        }

        let own = || self.live.values().filter(|tracked| tracked.rental.cloud_offer.cloud == cloud);
        let (is_seeking, is_renting) = (own().any(|t| t.unanswered), own().next().is_some());
        let Some(account) = self.accounts.get_mut(cloud) else { return };
        let is_retrying = account.owed.is_some() && account.unlisted.is_some();
        let polls = match (is_seeking || is_retrying, is_renting || account.owed.is_some()) {
            (true, _) => 1,
            (false, true) => 3,
            (false, false) => 60,
        };
        let next = self.now + account.rules.poll * polls;
        let owed = account.owed.filter(|owed| *owed > asked);
        account.list_due = [Some(next), account.list_due, owed].into_iter().flatten().min();
    }

    fn identify(&mut self, cloud: &str, instance: &Instance, asked: Timestamp) {
        let is_namesake = |r: &Rental| r.cloud_offer.cloud == cloud && r.label == instance.label;
        let is_it = |r: &Rental| {
            r.cloud_offer.cloud == cloud && r.instance.as_ref().is_some_and(|i| i.id == instance.id)
        };
        let known = self.live().find(|rental| is_it(rental)).map(|r| (r.id, r.stage));
        if let Some((id, stage)) = known {
            if stage == RentalStage::Ready && instance.status != InstanceStatus::Running {
                self.look_at(id);
            }
            return;
        }
        let mut orders = self.live.values().filter(|tracked| tracked.rental.instance.is_none());
        if let Some(order) = orders.find(|tracked| is_namesake(&tracked.rental)) {
            // Otherwise its answer is on the way, and says which machine is the real one.
            if order.unanswered {
                let id = order.rental.id;
                self.say(id, Level::Info, "was found by its label".into());
                // Only `poll` can say that it has our key.
                let (status, routes) = (InstanceStatus::Starting, Vec::new());
                self.observe(id, Instance { status, routes, ..instance.clone() });
            }
            return;
        }
        let settle = self.rules(cloud).unwrap_or_default().settle;
        let former = self.ended.iter().rev().find(|rental| is_it(rental));
        // A destroyed machine may be listed for a while yet.
        if former.and_then(|rental| rental.times.gone).is_some_and(|gone| asked < gone + settle) {
            return;
        }
        let original = self.live().chain(&self.ended).find(|rental| is_namesake(rental));
        // Another entry of the config may be the same account, and the machine that one's.
        let is_elsewhere = || self.live().chain(&self.ended).any(|r| r.label == instance.label);
        if original.is_some() || (instance.label.starts_with(&self.label_prefix) && !is_elsewhere())
        {
            let since = former.and_then(|rental| rental.times.gone);
            self.take_stray(cloud, instance, original.cloned(), since);
        }
    }

    /// Puts on record, and destroys, a machine of ours that no live rental accounts for.
    fn take_stray(
        &mut self,
        cloud: &str,
        instance: &Instance,
        original: Option<Rental>,
        since: Option<Timestamp>,
    ) {
        let (id, now) = (self.next_id(), self.now);
        let ordered = since.or(original.as_ref().map(|rental| rental.times.ordered));
        let original = original.unwrap_or_else(|| Rental {
            cloud_offer: CloudOffer { cloud: cloud.to_owned(), ..CloudOffer::default() },
            ..Rental::default()
        });
        let reason = format!("is a stray with our label {}, and is destroyed", instance.label);
        // The job that ordered it bears its cost, and is told.
        let assignment = original
            .assignments
            .first()
            .map(|&assignment| SlotAssignment { until: Some(assignment.from), ..assignment });
        self.track(Rental {
            id,
            label: instance.label.clone(),
            price: instance.price.unwrap_or(original.price),
            cloud_offer: original.cloud_offer,
            stage: RentalStage::Releasing,
            instance: Some(instance.clone()),
            assignments: assignment.into_iter().collect(),
            times: RentalTimes { ordered: ordered.unwrap_or(now), ..RentalTimes::default() },
            end: Some(End { cause: Cause::Failed, reason: reason.clone(), at: now }),
            ..Rental::default()
        });
        self.edit(id);
        self.say(id, Level::Warning, reason);
    }

    /// Deals with the rentals that a listing lacks. `whole_at` is its time, if it had no gaps.
    fn miss(&mut self, cloud: &str, present: &[Instance], whole_at: Option<Timestamp>) {
        let own = self.live.values().filter(|tracked| tracked.rental.cloud_offer.cloud == cloud);
        let missing = own.filter(|tracked| present.iter().all(|i| i.label != tracked.rental.label));
        for (id, stage, is_unanswered) in
            missing.map(|t| (t.rental.id, t.rental.stage, t.unanswered)).collect_vec()
        {
            match whole_at {
                Some(asked) if is_unanswered => self.miss_order(id, asked),
                _ if stage == RentalStage::Ready => self.look_at(id),
                _ => {}
            }
        }
    }

    /// A whole listing lacks an unanswered order. If it is long since the last, a machine may have
    /// been taken back or have expired in between, and then the budget must bear it.
    fn miss_order(&mut self, id: RentalId, asked: Timestamp) {
        let Some(Tracked { rental, rules, since, missed, .. }) = self.edit(id) else { return };
        let looked = missed.replace(asked).unwrap_or(rental.times.ordered);
        let could_go =
            rental.cloud_offer.offer.spot || rental.lease.is_some_and(|it| it.expiry <= asked);
        rental.may_have_run |= could_go && asked.since(looked) > rules.settle;
        if asked < *since + rules.settle {
            return;
        }
        let (cause, reason) = match rental.may_have_run && rental.price > 0.0 {
            true => (Cause::Failed, "is not there, but may have run unwatched, so its cost counts"),
            false => (Cause::Unavailable, "never came to exist"),
        };
        self.notices.push((id, RentalEvent::FalseStart(false)));
        self.set_end(id, cause, reason.into());
        self.doubt(id);
        self.finish(id);
    }
}
