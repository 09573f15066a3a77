//! The rentals that have ended. They are kept to recognise a machine that turns up late.

use std::collections::BTreeMap;

use crate::{Rental, RentalId, SlotAssignment, Timestamp};

#[derive(Default)]
pub struct EndedRentals {
    by_id: BTreeMap<RentalId, Rental>,
    /// The rentals with each label, in the order in which they were added.
    by_label: BTreeMap<String, Vec<RentalId>>,
    /// The last rental of each instance, by cloud and instance id.
    by_instance: BTreeMap<(String, String), RentalId>,
    cost: f64,
}

impl EndedRentals {
    pub fn add(&mut self, rental: Rental, now: Timestamp) {
        self.cost += rental.cost(now);
        self.by_label.entry(rental.label.clone()).or_default().push(rental.id);
        if let Some(instance) = &rental.instance {
            let key = (rental.cloud_offer.cloud.clone(), instance.id.clone());
            self.by_instance.insert(key, rental.id);
        }
        self.by_id.insert(rental.id, rental);
    }

    /// Returns the total cost in dollars.
    pub fn cost(&self) -> f64 {
        self.cost
    }

    pub fn get(&self, id: RentalId) -> Option<&Rental> {
        self.by_id.get(&id)
    }

    /// Returns the rentals with this label on any cloud, earliest first.
    pub fn with_label(&self, label: &str) -> impl Iterator<Item = &Rental> {
        self.by_label.get(label).into_iter().flatten().filter_map(|id| self.get(*id))
    }

    /// Returns the last rental that had this instance.
    pub fn with_instance(&self, cloud: &str, instance_id: &str) -> Option<&Rental> {
        self.get(*self.by_instance.get(&(cloud.to_owned(), instance_id.to_owned()))?)
    }

    pub fn unassign(
        &mut self,
        id: RentalId,
        leaves: impl Fn(&SlotAssignment) -> bool,
        now: Timestamp,
    ) {
        if let Some(rental) = self.by_id.get_mut(&id) {
            rental.end_assignments(leaves, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::{CloudOffer, Instance};

    #[test]
    fn a_label_finds_every_rental_and_an_instance_finds_its_last_on_that_cloud() {
        let mut ended = EndedRentals::default();
        for (id, cloud) in [(2, "sky"), (1, "sky"), (3, "other")] {
            let rental = Rental {
                id: RentalId(id),
                label: "label".into(),
                cloud_offer: CloudOffer { cloud: cloud.into(), ..CloudOffer::default() },
                instance: Some(Instance { id: "7".into(), ..Instance::default() }),
                ..Rental::default()
            };
            ended.add(rental, Timestamp(0));
        }
        assert_eq!(ended.with_label("label").map(|rental| rental.id.0).collect_vec(), [2, 1, 3]);
        assert_eq!(ended.with_label("another").count(), 0);
        assert_eq!(ended.with_instance("sky", "7").map(|rental| rental.id.0), Some(1));
        assert_eq!(ended.with_instance("sky", "8"), None);
    }
}
