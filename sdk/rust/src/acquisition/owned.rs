//! Which of a job's slots the user's own machines have no room for.

use std::collections::BTreeMap;

use super::{Job, Marketplace};
use crate::{JobId, Machine};

impl Marketplace {
    /// The vacant slots that need a rental, since they do not fit in the free room of the job's
    /// owned machines. The room that the others fit in is kept from the jobs that ask later.
    pub fn shortfall(&mut self, id: JobId) -> Vec<u32> {
        let Some(job) = self.job(id) else { return Vec::new() };
        let mut claimed = std::mem::take(&mut self.call.claimed);
        let earmarked = self.call.earmarked.get(&id);
        let open = job.vacant.iter().filter(|slot| earmarked.is_none_or(|e| !e.contains(slot)));
        let (housed, short) = self.split(&job, open.copied().collect(), &mut claimed);
        self.call.claimed = claimed;
        self.call.earmarked.entry(id).or_default().extend(housed);
        short
    }

    /// The required slots that would need a rental even if the job had its owned machines to
    /// itself. While one of those machines is away this cannot be known, and there are none.
    pub fn least_shortfall(&self, job: &Job) -> Vec<u32> {
        let emptied = |name: &String| {
            let mut machine = self.machines.get(name)?.clone();
            (machine.free_cpus, machine.free_memory_mib) = (machine.cpus, machine.memory_mib);
            machine.devices.iter_mut().for_each(|device| device.free = 1000);
            Some((name.clone(), machine))
        };
        let Some(mut machines) = job.machines.iter().map(emptied).collect() else {
            return Vec::new();
        };
        self.split(job, (0..job.size()).filter(|&s| job.requires(s)).collect(), &mut machines).1
    }

    /// The slots that fit and those that do not. `claimed` has copies of the machines used so far.
    fn split(
        &self,
        job: &Job,
        mut slots: Vec<u32>,
        claimed: &mut BTreeMap<String, Machine>,
    ) -> (Vec<u32>, Vec<u32>) {
        // Owned room goes first to what must have it: a role may have nothing to rent.
        let can_rent = |slot| {
            let lots = job.part(slot).and_then(|(_, market, _)| self.last_lots(market));
            lots.is_none_or(|lots| !lots.is_empty())
        };
        slots.sort_by_cached_key(|&slot| (!job.requires(slot), can_rent(slot)));
        let (housed, mut short): (Vec<_>, Vec<_>) = slots.into_iter().partition(|&slot| {
            let Some((role, ..)) = job.part(slot) else { return false };
            job.machines.iter().filter_map(|name| self.machines.get(name)).any(|machine| {
                claimed.get(&machine.name).unwrap_or(machine).fit(&role.needs).is_some()
                    && (claimed.entry(machine.name.clone()).or_insert_with(|| machine.clone()))
                        .admit(&role.needs)
            })
        });
        short.sort_unstable();
        (housed, short)
    }
}
