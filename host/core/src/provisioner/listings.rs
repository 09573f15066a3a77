//! Compares the records with a provider's list of instances. A listing only finds machines,
//! resolves unanswered orders and prompts polls. A known machine never ends just because a listing
//! lacks it.

use itertools::Itertools;

use super::{Provisioner, RentalEntry, RentalEvent};
use crate::{
    Cause, CloudOffer, End, Fault, Instance, InstanceStatus, Level, Listing, Rental, RentalId,
    RentalStage, RentalTimes, SlotAssignment, Timestamp,
};

/// After this many listings in a row have failed, the host may exit without its final listing.
const LISTING_TRIES: u32 = 5;

impl Provisioner {
    pub(super) fn listed(&mut self, cloud: &str, listing: Result<Listing, Fault>) {
        let Some(account) = self.accounts.get_mut(cloud) else { return };
        let Some(asked) = account.listing_started.take() else { return };
        let fault = match &listing {
            Ok(Listing { gaps, .. }) if gaps.is_empty() => None,
            Ok(Listing { gaps, .. }) => Some(format!("{} could not be listed", gaps.join(", "))),
            Err(fault) => Some(fault.to_string()),
        };
        let failures = account.listing_error.take().map_or(1, |(_, count)| count + 1);
        account.listing_error = fault.map(|why| (why, failures));
        if account.listing_error.is_none() || failures >= LISTING_TRIES {
            account.required_listing.take_if(|required_listing| *required_listing <= asked);
        }
        if let Ok(Listing { instances, gaps }) = listing {
            let present = instances.into_iter().filter(|i| i.status != InstanceStatus::Gone);
            let present = present.collect_vec();
            for instance in &present {
                self.identify(cloud, instance, asked);
            }
            self.handle_missing(cloud, &present, gaps.is_empty().then_some(asked));
        }

        let own = || self.live.values().filter(|entry| entry.rental.cloud_offer.cloud == cloud);
        let is_seeking = own().any(|entry| entry.unanswered);
        let is_renting = own().next().is_some();
        let Some(account) = self.accounts.get_mut(cloud) else { return };
        let is_retrying = account.required_listing.is_some() && account.listing_error.is_some();
        let polls = if is_seeking || is_retrying {
            1
        } else if is_renting || account.required_listing.is_some() {
            3
        } else {
            60
        };
        let next = self.now + account.rules.poll * polls;
        let required_listing =
            account.required_listing.filter(|required_listing| *required_listing > asked);
        account.list_due =
            [Some(next), account.list_due, required_listing].into_iter().flatten().min();
    }

    /// Matches a listed instance to a rental or an unanswered order, or else destroys it as a stray
    /// if its label is ours.
    fn identify(&mut self, cloud: &str, instance: &Instance, asked: Timestamp) {
        let has_same_label = |r: &Rental| r.cloud_offer.cloud == cloud && r.label == instance.label;
        let is_same_instance = |r: &Rental| {
            r.cloud_offer.cloud == cloud && r.instance.as_ref().is_some_and(|i| i.id == instance.id)
        };
        let known = self.live().find(|rental| is_same_instance(rental)).map(|r| (r.id, r.stage));
        if let Some((id, stage)) = known {
            if stage == RentalStage::Ready && instance.status != InstanceStatus::Running {
                self.poll_now(id);
            }
            return;
        }
        let mut orders = self.live.values().filter(|entry| entry.rental.instance.is_none());
        if let Some(order) = orders.find(|entry| has_same_label(&entry.rental)) {
            // If the order's answer is still on its way, that will say which machine is real.
            if order.unanswered {
                let id = order.rental.id;
                self.note(id, Level::Info, "was found by its label".into());
                // Only `poll` can say that the machine has our key.
                let starting = Instance {
                    status: InstanceStatus::Starting,
                    routes: Vec::new(),
                    ..instance.clone()
                };
                self.observe(id, starting);
            }
            return;
        }
        let settle = self.rules(cloud).unwrap_or_default().settle;
        let former = self.ended.iter().rev().find(|rental| is_same_instance(rental));
        // A destroyed machine may be listed for a while yet.
        if former.and_then(|rental| rental.times.gone).is_some_and(|gone| asked < gone + settle) {
            return;
        }
        let original = self.live().chain(&self.ended).find(|rental| has_same_label(rental));
        // Another cloud in the config may use the same account, and own this machine.
        let is_elsewhere = || self.live().chain(&self.ended).any(|r| r.label == instance.label);
        if original.is_some() || (instance.label.starts_with(&self.label_prefix) && !is_elsewhere())
        {
            let since = former.and_then(|rental| rental.times.gone);
            self.destroy_stray(cloud, instance, original.cloned(), since);
        }
    }

    /// Records and destroys a machine of ours that no live rental accounts for.
    fn destroy_stray(
        &mut self,
        cloud: &str,
        instance: &Instance,
        original: Option<Rental>,
        since: Option<Timestamp>,
    ) {
        let id = self.next_id();
        let now = self.now;
        let ordered = since.or(original.as_ref().map(|rental| rental.times.ordered));
        let original = original.unwrap_or_else(|| Rental {
            cloud_offer: CloudOffer { cloud: cloud.to_owned(), ..CloudOffer::default() },
            ..Rental::default()
        });
        let reason =
            format!("is an untracked machine with our label {}, and is destroyed", instance.label);
        // The job that ordered the machine bears its cost, and gets the warning.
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
        self.note(id, Level::Warning, reason);
    }

    /// Handles the rentals that a listing lacks. `complete_at` is its time, if it had no gaps.
    fn handle_missing(
        &mut self,
        cloud: &str,
        present: &[Instance],
        complete_at: Option<Timestamp>,
    ) {
        let own = self.live.values().filter(|entry| entry.rental.cloud_offer.cloud == cloud);
        let missing = own.filter(|entry| present.iter().all(|i| i.label != entry.rental.label));
        for (id, stage, is_unanswered) in
            missing.map(|t| (t.rental.id, t.rental.stage, t.unanswered)).collect_vec()
        {
            match complete_at {
                Some(asked) if is_unanswered => self.handle_missing_order(id, asked),
                _ if stage == RentalStage::Ready => self.poll_now(id),
                _ => {}
            }
        }
    }

    /// Handles an unanswered order that a complete listing lacks. If the previous listing was long
    /// ago, a machine may have run and been revoked or expired in between, so its cost is counted.
    fn handle_missing_order(&mut self, id: RentalId, asked: Timestamp) {
        let Some(RentalEntry { rental, rules, since, last_missing_at, .. }) = self.edit(id) else {
            return;
        };
        let previous_listing = last_missing_at.replace(asked).unwrap_or(rental.times.ordered);
        let could_have_ended =
            rental.cloud_offer.offer.spot || rental.lease.is_some_and(|it| it.expiry <= asked);
        rental.may_have_run |= could_have_ended && asked.since(previous_listing) > rules.settle;
        if asked < *since + rules.settle {
            return;
        }
        let (cause, reason) = if rental.may_have_run && rental.price > 0.0 {
            (Cause::Failed, "was not found, but may have run unmonitored, so its cost counts")
        } else {
            (Cause::Unavailable, "was never created")
        };
        self.events.push((id, RentalEvent::FailedToStart { is_permanent: false }));
        self.set_end(id, cause, reason.into());
        self.watch_for_unanswered_order(id);
        self.finish(id);
    }
}
