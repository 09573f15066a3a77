//! The rentals, including those that the current call has ordered and the host has not seen yet.

use std::collections::BTreeMap;

use super::{Cause, Job, Outcome, Rental, RentalId, Stage, Tenant};
use crate::Timestamp;

/// Rentals ordered in the current call get temporary ids from here up, far above the host's ids.
const FIRST_TEMPORARY_ID: RentalId = 1 << 63;

pub(super) fn is_temporary(id: RentalId) -> bool {
    id >= FIRST_TEMPORARY_ID
}

#[derive(Debug, Default)]
pub(super) struct Rentals {
    by_id: BTreeMap<RentalId, Rental>,
    /// The rentals that have ended since the last call.
    ended: Vec<(Rental, Cause)>,
    last_ended_at: Option<Timestamp>,
}

impl Rentals {
    pub fn all(&self) -> impl Iterator<Item = &Rental> {
        self.by_id.values()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn ended(&self) -> &[(Rental, Cause)] {
        &self.ended
    }

    pub fn last_ended_at(&self) -> Option<Timestamp> {
        self.last_ended_at
    }

    pub fn next_temporary_id(&self) -> RentalId {
        let last = self.by_id.range(FIRST_TEMPORARY_ID..).next_back();
        last.map_or(FIRST_TEMPORARY_ID, |(id, _)| id + 1)
    }

    pub fn insert(&mut self, rental: Rental) {
        self.by_id.insert(rental.id, rental);
    }

    pub fn record_end(&mut self, outcome: Outcome, now: Timestamp) {
        self.last_ended_at = Some(now);
        let rental = self.by_id.remove(&outcome.rental);
        self.ended.extend(rental.map(|rental| (rental, outcome.cause)));
    }

    /// Claims room on a rental for these slots of a job.
    pub fn assign(&mut self, id: RentalId, job: &Job, slots: &[u32]) {
        let Some(rental) = self.by_id.get_mut(&id) else { return };
        for (role, ..) in slots.iter().filter_map(|&slot| job.part(slot)) {
            rental.room.admit(&role.needs);
        }
        rental.tenants.extend(slots.iter().map(|&slot| Tenant { job: job.id, slot }));
        rental.idle_since = None;
    }

    /// Returns whether the host knows this rental, and is not releasing it yet.
    pub fn can_release(&self, id: RentalId) -> bool {
        !is_temporary(id)
            && self.by_id.get(&id).is_some_and(|rental| rental.stage != Stage::Leaving)
    }

    pub fn mark_leaving(&mut self, id: RentalId) {
        if let Some(rental) = self.by_id.get_mut(&id) {
            rental.stage = Stage::Leaving;
        }
    }

    /// Drops the call's own orders, which the host reports under their real ids in the next call.
    pub fn end_call(&mut self) {
        self.by_id.retain(|&id, _| !is_temporary(id));
        self.ended.clear();
    }
}
