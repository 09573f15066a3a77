//! All of a state folder's rentals, live and ended, and what they cost.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    time::Duration,
};

use itertools::Itertools;

use super::{
    accounts::Activity,
    budget::{Balance, Budget, Funds},
    ended_rentals::EndedRentals,
    live_rental::LiveRental,
    outputs::Output,
};
use crate::{
    CloudRules, Rental, RentalId, RentalStage, SlotAssignment, Timestamp, lease::time_for,
};

#[derive(Default)]
pub struct Rentals {
    /// The rentals are boxed because each leaves the map while it is updated.
    live: BTreeMap<RentalId, Box<LiveRental>>,
    ended: EndedRentals,
    last_id: RentalId,
    /// The ended rentals whose records have yet to be stored. A live rental has its own flag.
    changed_ended: BTreeSet<RentalId>,
}

impl Rentals {
    /// Returns the id of the next rental to be added.
    pub fn next_id(&self) -> RentalId {
        RentalId(self.last_id.0 + 1)
    }

    pub fn add(&mut self, rental: Rental, rules: CloudRules, now: Timestamp) {
        self.last_id = self.last_id.max(rental.id);
        if rental.stage == RentalStage::Ended {
            self.ended.add(rental, now);
        } else {
            self.live.insert(rental.id, Box::new(LiveRental::new(rental, rules, now)));
        }
    }

    pub fn get(&self, id: RentalId) -> Option<&LiveRental> {
        self.live.get(&id).map(Box::as_ref)
    }

    /// Returns a rental's record, whether it is live or has ended.
    pub fn record(&self, id: RentalId) -> Option<&Rental> {
        self.get(id).map(LiveRental::rental).or_else(|| self.ended.get(id))
    }

    pub fn live_records(&self) -> impl Iterator<Item = &Rental> + Clone {
        self.live.values().map(|live| live.rental())
    }

    pub fn live_records_on(&self, cloud: &str) -> impl Iterator<Item = &Rental> {
        self.live_records().filter(move |rental| rental.cloud_offer.cloud == cloud)
    }

    pub fn ended(&self) -> &EndedRentals {
        &self.ended
    }

    pub fn activity_on(&self, cloud: &str) -> Activity {
        let own = self.live.values().filter(|live| live.rental().cloud_offer.cloud == cloud);
        let activities = own.map(|live| {
            if live.is_order_unanswered() { Activity::SeekingOrder } else { Activity::Renting }
        });
        activities.max().unwrap_or(Activity::Idle)
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        self.live.values().filter_map(|live| live.next_wake()).min()
    }

    /// Tells each rental the time, and by how much the host has missed its wake-up.
    pub fn set_time(&mut self, now: Timestamp, lateness: Duration) {
        for live in self.live.values_mut() {
            live.set_time(now, lateness);
        }
    }

    pub fn set_rules(&mut self, cloud: &str, rules: CloudRules) {
        for live in self.live.values_mut().filter(|live| live.rental().cloud_offer.cloud == cloud) {
            live.set_rules(rules);
        }
    }

    /// Gives an input to a live rental, and returns its outputs. Any other id is ignored, since
    /// inputs can arrive after a rental's end.
    pub fn update(
        &mut self,
        id: RentalId,
        budget: Budget,
        now: Timestamp,
        input: impl FnOnce(&mut LiveRental, &dyn Funds),
    ) -> Vec<Output> {
        let Some(mut live) = self.live.remove(&id) else { return Vec::new() };
        input(&mut live, &SharedFunds { others: self, budget, now });
        let outputs = live.take_outputs();
        if live.rental().stage == RentalStage::Ended {
            self.changed_ended.insert(id);
            self.ended.add(live.rental().clone(), now);
        } else {
            self.live.insert(id, live);
        }
        outputs
    }

    /// Ends the slot assignments that `leaves` selects, also on a rental that has ended.
    pub fn unassign(
        &mut self,
        id: RentalId,
        leaves: impl Fn(&SlotAssignment) -> bool,
        now: Timestamp,
    ) {
        match self.live.get_mut(&id) {
            Some(live) => live.unassign(leaves),
            None => {
                self.ended.unassign(id, leaves, now);
                self.changed_ended.insert(id);
            }
        }
    }

    /// Returns the rentals whose records have changed since the last call.
    pub fn take_changed(&mut self) -> BTreeSet<RentalId> {
        let mut changed = std::mem::take(&mut self.changed_ended);
        for (id, live) in &mut self.live {
            let has_changed = live.take_changed();
            if has_changed {
                changed.insert(*id);
            }
        }
        changed
    }

    pub fn balance(&self, budget: Budget, now: Timestamp) -> Balance {
        Balance::new(budget, self.ended.cost(), self.live_records(), now)
    }

    /// Returns the reserved dollars that ending rentals are about to free.
    pub fn money_being_freed(&self, now: Timestamp) -> f64 {
        let ending = self.live.values().filter(|live| live.is_about_to_end());
        ending.map(|live| live.rental().reservation(now) - live.rental().cost(now)).sum()
    }

    /// Frees `overrun` dollars by shortening the leases of the machines that the host can reach.
    /// Otherwise the total would not hold if the host went away now.
    pub fn recover_overrun(&mut self, overrun: f64) {
        let adjustable = self.live.values_mut().filter(|live| live.can_shorten_lease());
        let adjustable = adjustable.collect_vec();
        let rate = adjustable.iter().map(|live| live.rental().price).sum();
        let cut = time_for(overrun, rate).saturating_add(Duration::from_millis(1));
        for live in adjustable {
            live.shorten_lease(cut);
        }
    }
}

/// The funds of the rental that is being updated.
struct SharedFunds<'a> {
    others: &'a Rentals,
    budget: Budget,
    now: Timestamp,
}

impl Funds for SharedFunds<'_> {
    fn budget(&self) -> Budget {
        self.budget
    }

    fn balance(&self, rental: &Rental) -> Balance {
        // The costs are always added in the order of the ids, so that rounding never differs.
        let earlier = self.others.live.range(..rental.id).map(|(_, live)| live.rental());
        let later = self.others.live.range(rental.id..).map(|(_, live)| live.rental());
        let all = earlier.chain(iter::once(rental)).chain(later);
        Balance::new(self.budget, self.others.ended.cost(), all, self.now)
    }
}
