//! Finds the slots of a job that do not fit on the user's own machines.

use std::collections::BTreeMap;

use super::{Job, offer_lists::OfferLists};
use crate::{JobId, Machine, Needs, WHOLE};

type Machines = BTreeMap<String, Machine>;

#[derive(Debug, Default)]
pub(super) struct OwnedMachines {
    machines: Machines,
    /// Copies of the machines on which the current call has reserved capacity.
    claimed: Machines,
    /// Slots that stay vacant, but for which the current call has reserved capacity.
    reserved_slots: BTreeMap<JobId, Vec<u32>>,
}

impl OwnedMachines {
    pub fn all(&self) -> impl Iterator<Item = &Machine> {
        self.machines.values()
    }

    pub fn insert(&mut self, machine: Machine) {
        self.machines.insert(machine.name.clone(), machine);
    }

    pub fn remove(&mut self, name: &str) {
        self.machines.remove(name);
    }

    /// Leaves these slots out of the job's shortfall for the rest of the call.
    pub fn mark_reserved(&mut self, job: JobId, slots: Vec<u32>) {
        self.reserved_slots.entry(job).or_default().extend(slots);
    }

    pub fn end_call(&mut self) {
        self.claimed.clear();
        self.reserved_slots.clear();
    }

    /// Reserves capacity for the job's vacant slots, and returns those that do not fit.
    pub fn reserve(&mut self, job: &Job, offers: &OfferLists) -> Vec<u32> {
        let reserved = self.reserved_slots.entry(job.id).or_default();
        let open: Vec<_> =
            job.vacant.iter().copied().filter(|slot| !reserved.contains(slot)).collect();
        let unplaced = place(job, open.clone(), offers, &self.machines, &mut self.claimed);
        reserved.extend(open.iter().filter(|slot| unplaced.binary_search(slot).is_err()));
        unplaced
    }

    /// Returns the required slots that would not fit even if the job's machines were idle, or
    /// `None` if one of those machines is unreachable.
    pub fn shortfall_when_idle(&self, job: &Job, offers: &OfferLists) -> Option<Vec<u32>> {
        let idle_copy = |name: &String| {
            let mut machine = self.machines.get(name)?.clone();
            machine.free_cpus = machine.cpus;
            machine.free_memory_mib = machine.memory_mib;
            machine.devices.iter_mut().for_each(|device| device.free = WHOLE);
            Some((name.clone(), machine))
        };
        let idle: Machines = job.machines.iter().map(idle_copy).collect::<Option<_>>()?;
        let required = (0..job.size()).filter(|&slot| job.requires(slot)).collect();
        Some(place(job, required, offers, &idle, &mut Machines::new()))
    }
}

/// Places `slots` on the job's machines, and returns those that do not fit, in order. Capacity is
/// claimed in `claimed`, which has copies of the machines that have been used so far.
fn place(
    job: &Job,
    mut slots: Vec<u32>,
    offers: &OfferLists,
    machines: &Machines,
    claimed: &mut Machines,
) -> Vec<u32> {
    // Owned capacity goes first to required slots, and among those to slots whose market has no
    // offers.
    let can_rent = |slot| {
        let lots = job.part(slot).and_then(|(_, market, _)| offers.lots(market));
        lots.is_none_or(|lots| !lots.is_empty())
    };
    slots.sort_by_cached_key(|&slot| (!job.requires(slot), can_rent(slot)));
    let mut unplaced = Vec::new();
    for slot in slots {
        let with_room = |needs: &Needs| {
            let mut allowed = job.machines.iter().filter_map(|name| machines.get(name));
            allowed
                .find(|machine| claimed.get(&machine.name).unwrap_or(machine).fit(needs).is_some())
        };
        match job.part(slot).and_then(|(role, ..)| Some((role, with_room(&role.needs)?))) {
            Some((role, machine)) => {
                let copy = claimed.entry(machine.name.clone()).or_insert_with(|| machine.clone());
                copy.admit(&role.needs);
            }
            None => unplaced.push(slot),
        }
    }
    unplaced.sort_unstable();
    unplaced
}
