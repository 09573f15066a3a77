//! Finds the slots of a job that do not fit on the user's own machines.

use std::collections::BTreeMap;

use super::{Job, Marketplace};
use crate::{JobId, Machine};

impl Marketplace {
    /// Returns the vacant slots that need a rental, since they do not fit in the free capacity of
    /// the job's owned machines. Capacity for the other slots is reserved, so that jobs that ask
    /// later in this call cannot count on it.
    pub fn shortfall(&mut self, id: JobId) -> Vec<u32> {
        let Some(job) = self.job(id) else { return Vec::new() };
        let mut claimed = std::mem::take(&mut self.call.claimed);
        let reserved_slots = self.call.reserved_slots.get(&id);
        let open =
            job.vacant.iter().filter(|slot| reserved_slots.is_none_or(|e| !e.contains(slot)));
        let (fitting, short) = self.split(&job, open.copied().collect(), &mut claimed);
        self.call.claimed = claimed;
        self.call.reserved_slots.entry(id).or_default().extend(fitting);
        short
    }

    /// Returns the required slots that would need a rental even if the job had its owned machines
    /// to itself. The result is empty while one of those machines is unreachable, since the answer
    /// is then unknown.
    pub fn least_shortfall(&self, job: &Job) -> Vec<u32> {
        let emptied = |name: &String| {
            let mut machine = self.machines.get(name)?.clone();
            machine.free_cpus = machine.cpus;
            machine.free_memory_mib = machine.memory_mib;
            machine.devices.iter_mut().for_each(|device| device.free = 1000);
            Some((name.clone(), machine))
        };
        let Some(mut machines) = job.machines.iter().map(emptied).collect() else {
            return Vec::new();
        };
        self.split(job, (0..job.size()).filter(|&s| job.requires(s)).collect(), &mut machines).1
    }

    /// Splits `slots` into those that fit on owned machines and those that do not. `claimed` has
    /// copies of the machines used so far.
    fn split(
        &self,
        job: &Job,
        mut slots: Vec<u32>,
        claimed: &mut BTreeMap<String, Machine>,
    ) -> (Vec<u32>, Vec<u32>) {
        // Owned capacity goes first to required slots, and among those to slots whose market has no
        // offers.
        let can_rent = |slot| {
            let lots = job.part(slot).and_then(|(_, market, _)| self.last_lots(market));
            lots.is_none_or(|lots| !lots.is_empty())
        };
        slots.sort_by_cached_key(|&slot| (!job.requires(slot), can_rent(slot)));
        let (fitting, mut short): (Vec<_>, Vec<_>) = slots.into_iter().partition(|&slot| {
            let Some((role, ..)) = job.part(slot) else { return false };
            job.machines.iter().filter_map(|name| self.machines.get(name)).any(|machine| {
                claimed.get(&machine.name).unwrap_or(machine).fit(&role.needs).is_some()
                    && (claimed.entry(machine.name.clone()).or_insert_with(|| machine.clone()))
                        .admit(&role.needs)
            })
        });
        short.sort_unstable();
        (fitting, short)
    }
}
