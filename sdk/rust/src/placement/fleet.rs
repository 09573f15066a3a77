//! The fleet's free resources, on which a policy can try placements out.

use std::cmp::Reverse;

use super::Job;
use crate::{Machine, Needs, Placement};

/// The machines that can be reached. To ask "what if?", clone [`Cluster::fleet`] and change the
/// copy, which decides nothing.
///
/// [`Cluster::fleet`]: super::Cluster::fleet
#[derive(Clone, Debug, Default)]
pub struct Fleet {
    /// The machines, sorted by name.
    machines: Vec<Machine>,
    /// A summary of each machine, in the same order.
    summaries: Vec<FreeSummary>,
}

/// A summary of a machine's free resources that rules most needs out, so that a full fleet is quick
/// to search.
#[derive(Clone, Copy, Debug)]
struct FreeSummary {
    is_reserved: bool,
    cpus: u32,
    /// How many devices have anything free, and the most that one has.
    devices: u32,
    largest_share: u32,
}

impl FreeSummary {
    fn of(machine: &Machine) -> Self {
        let shares = || machine.devices.iter().map(|device| device.free);
        Self {
            is_reserved: machine.reserved,
            cpus: machine.free_cpus,
            devices: shares().filter(|&free| free > 0).count() as u32,
            largest_share: shares().max().unwrap_or(0),
        }
    }

    fn may_fit(&self, needs: &Needs) -> bool {
        let claims_devices = needs.gpus > 0 && needs.gpu_share > 0;
        self.cpus >= needs.cpus
            && (!claims_devices
                || (self.devices >= needs.gpus && self.largest_share >= needs.gpu_share))
    }
}

impl Fleet {
    /// Returns the machines, sorted by name.
    pub fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.machines.iter()
    }

    /// Returns the machines that a job may use: those that it names, in its order, or else all that
    /// are not reserved.
    pub fn machines_for<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Machine> {
        self.positions_for(job, |_| true).map(|at| &self.machines[at])
    }

    /// Returns placements for a queued job's required slots, if they all fit. Nothing is claimed.
    pub fn find_room(&mut self, job: &Job) -> Option<Vec<Placement>> {
        self.place(job).inspect(|placements| self.release(job, placements))
    }

    /// Finds placements as [`find_room`](Self::find_room) does, and claims their resources.
    pub fn place(&mut self, job: &Job) -> Option<Vec<Placement>> {
        self.place_slots(job, job.wanted_slots(), &[])
    }

    /// Claims these members' resources if they all fit, and returns whether they did.
    pub fn try_claim(&mut self, job: &Job, placements: &[Placement]) -> bool {
        for (count, at) in placements.iter().enumerate() {
            let Some((position, needs)) = self.position_and_needs(job, at) else { continue };
            if !self.machines[position].has_room(needs, &at.devices) {
                self.release(job, &placements[..count]);
                return false;
            }
            self.change(position, |machine| machine.claim(needs, &at.devices));
        }
        true
    }

    /// Subtracts these members' needs from the free resources. Like the other methods, this ignores
    /// members on a machine that cannot be reached.
    pub fn claim(&mut self, job: &Job, placements: &[Placement]) {
        for at in placements {
            if let Some((position, needs)) = self.position_and_needs(job, at) {
                self.change(position, |machine| machine.claim(needs, &at.devices));
            }
        }
    }

    /// Adds these members' needs back to the free resources.
    pub fn release(&mut self, job: &Job, placements: &[Placement]) {
        for at in placements {
            if let Some((position, needs)) = self.position_and_needs(job, at) {
                self.change(position, |machine| machine.release(needs, &at.devices));
            }
        }
    }

    /// Keeps free only what is also free in `other`, a copy of the same fleet.
    pub fn intersect(&mut self, other: &Self) {
        for (machine, other) in self.machines.iter_mut().zip(&other.machines) {
            machine.free_cpus = machine.free_cpus.min(other.free_cpus);
            machine.free_memory_mib = machine.free_memory_mib.min(other.free_memory_mib);
            for (device, other) in machine.devices.iter_mut().zip(&other.devices) {
                device.free = device.free.min(other.free);
            }
        }
        self.summaries = self.machines.iter().map(FreeSummary::of).collect();
    }

    /// Claims room for all of the slots or none. Each goes to the first of the machines that have
    /// the fewest of the job's members, counting those `beside` it.
    pub(super) fn place_slots(
        &mut self,
        job: &Job,
        mut slots: Vec<u32>,
        beside: &[Placement],
    ) -> Option<Vec<Placement>> {
        // The largest slots go first, so that a small member does not take the only room for a
        // large one.
        let size = |needs: &Needs| (needs.gpus * needs.gpu_share, needs.cpus, needs.memory_mib);
        slots.sort_by_key(|&slot| Reverse(job.needs(slot).map(size)));
        let mut members = vec![0; self.machines.len()];
        beside
            .iter()
            .filter_map(|at| self.position(&at.machine).ok())
            .for_each(|at| members[at] += 1);

        let mut placements = Vec::with_capacity(slots.len());
        for slot in slots {
            let found = job
                .needs(slot)
                .and_then(|needs| Some((needs, self.emptiest(job, needs, &members)?)));
            let Some((needs, (at, devices))) = found else {
                self.release(job, &placements);
                return None;
            };
            members[at] += 1;
            self.change(at, |machine| machine.claim(needs, &devices));
            placements.push(Placement { slot, machine: self.machines[at].name.clone(), devices });
        }
        placements.sort_by_key(|placement| placement.slot);
        Some(placements)
    }

    pub(super) fn insert(&mut self, machine: Machine) {
        match self.position(&machine.name) {
            Ok(at) => self.change(at, |known| *known = machine),
            Err(at) => {
                self.summaries.insert(at, FreeSummary::of(&machine));
                self.machines.insert(at, machine);
            }
        }
    }

    pub(super) fn remove(&mut self, name: &str) {
        if let Ok(at) = self.position(name) {
            self.machines.remove(at);
            self.summaries.remove(at);
        }
    }

    fn change(&mut self, at: usize, change: impl FnOnce(&mut Machine)) {
        change(&mut self.machines[at]);
        self.summaries[at] = FreeSummary::of(&self.machines[at]);
    }

    fn emptiest(&self, job: &Job, needs: &Needs, members: &[u32]) -> Option<(usize, Vec<u32>)> {
        let mut best: Option<(usize, Vec<u32>)> = None;
        for at in self.positions_for(job, |summary| summary.may_fit(needs)) {
            if best.as_ref().is_none_or(|&(best, _)| members[at] < members[best])
                && let Some(devices) = self.machines[at].fit(needs)
            {
                best = Some((at, devices));
                if members[at] == 0 {
                    break;
                }
            }
        }
        best
    }

    /// Returns the indexes of the machines that the job names, or else of the unreserved machines
    /// that pass `is_candidate`.
    fn positions_for<'a>(
        &'a self,
        job: &'a Job,
        is_candidate: impl Fn(&FreeSummary) -> bool,
    ) -> impl Iterator<Item = usize> {
        let named = job.machines.iter().filter_map(|name| self.position(name).ok());
        let any = if job.machines.is_empty() { &self.summaries[..] } else { &[] };
        let any = any.iter().enumerate().filter(move |(_, it)| !it.is_reserved && is_candidate(it));
        named.chain(any.map(|(at, _)| at))
    }

    fn position_and_needs<'a>(&self, job: &'a Job, at: &Placement) -> Option<(usize, &'a Needs)> {
        Some((self.position(&at.machine).ok()?, job.needs(at.slot)?))
    }

    fn position(&self, name: &str) -> Result<usize, usize> {
        self.machines.binary_search_by(|machine| machine.name.as_str().cmp(name))
    }
}
