//! Compares the records with a provider's list of instances. A listing only finds machines,
//! resolves unanswered orders and prompts polls. A known machine never ends just because a listing
//! lacks it.

use std::time::Duration;

use super::rentals::Rentals;
use crate::{
    Cause, CloudOffer, End, Instance, Rental, RentalId, RentalStage, RentalTimes, SlotAssignment,
    Timestamp,
};

/// What a listed instance turns out to be.
pub enum Identity {
    /// It is the machine of this live rental.
    Known(RentalId),
    /// It has the label of this order, which has no machine yet.
    Ordered(RentalId),
    /// It is ours, but no live rental accounts for it. This new record pays for it and destroys it.
    Stray { rental: Box<Rental>, reason: String },
    /// It is somebody else's, or has just been destroyed.
    Ignored,
}

/// Identifies the instances in one listing of one cloud.
pub struct InstanceMatcher<'a> {
    pub cloud: &'a str,
    /// The prefix of the labels of this state folder's rentals.
    pub label_prefix: String,
    /// How long a destroyed machine may go on being listed.
    pub settle: Duration,
    /// When the listing was asked for.
    pub asked: Timestamp,
    pub now: Timestamp,
}

impl InstanceMatcher<'_> {
    pub fn identify(&self, instance: &Instance, rentals: &Rentals) -> Identity {
        let live = || rentals.live_records_on(self.cloud);
        let has_instance =
            |rental: &&Rental| rental.instance.as_ref().is_some_and(|own| own.id == instance.id);
        if let Some(rental) = live().find(has_instance) {
            return Identity::Known(rental.id);
        }
        let has_label = |rental: &&Rental| rental.label == instance.label;
        if let Some(order) = live().filter(has_label).find(|rental| rental.instance.is_none()) {
            return Identity::Ordered(order.id);
        }
        let former = rentals.ended().with_instance(self.cloud, &instance.id);
        let gone = former.and_then(|rental| rental.times.gone);
        if gone.is_some_and(|gone| self.asked < gone + self.settle) {
            return Identity::Ignored;
        }
        let with_label = || {
            let ended = rentals.ended().with_label(&instance.label);
            rentals.live_records().filter(has_label).chain(ended)
        };
        let original = with_label().find(|rental| rental.cloud_offer.cloud == self.cloud);
        // Another cloud in the config may use the same account, and own this machine.
        let is_unclaimed =
            instance.label.starts_with(&self.label_prefix) && with_label().next().is_none();
        if original.is_none() && !is_unclaimed {
            return Identity::Ignored;
        }
        self.stray(rentals.next_id(), instance, original, gone)
    }

    /// Returns the rentals on the cloud whose labels are not among the `present` instances.
    pub fn missing(&self, present: &[Instance], rentals: &Rentals) -> Vec<RentalId> {
        let is_missing = |rental: &&Rental| present.iter().all(|it| it.label != rental.label);
        rentals.live_records_on(self.cloud).filter(is_missing).map(|rental| rental.id).collect()
    }

    /// Makes the record of a stray. `original` is the rental with its label, and `gone` is when the
    /// same machine was last taken to be gone.
    fn stray(
        &self,
        id: RentalId,
        instance: &Instance,
        original: Option<&Rental>,
        gone: Option<Timestamp>,
    ) -> Identity {
        let billed_from = gone.or(original.map(|rental| rental.times.ordered)).unwrap_or(self.now);
        let cloud_offer = match original {
            Some(rental) => rental.cloud_offer.clone(),
            None => CloudOffer { cloud: self.cloud.to_owned(), ..CloudOffer::default() },
        };
        // The job that ordered the machine bears its cost, and gets the warning.
        let assignment = original
            .and_then(|rental| rental.assignments.first())
            .map(|&assignment| SlotAssignment { until: Some(assignment.from), ..assignment });
        let reason =
            format!("is an untracked machine with our label {}, and is destroyed", instance.label);
        let rental = Rental {
            id,
            label: instance.label.clone(),
            price: instance.price.or(original.map(|rental| rental.price)).unwrap_or_default(),
            cloud_offer,
            stage: RentalStage::Releasing,
            instance: Some(instance.clone()),
            assignments: assignment.into_iter().collect(),
            times: RentalTimes { ordered: billed_from, ..RentalTimes::default() },
            end: Some(End { cause: Cause::Failed, reason: reason.clone(), at: self.now }),
            ..Rental::default()
        };
        Identity::Stray { rental: Box::new(rental), reason }
    }
}
