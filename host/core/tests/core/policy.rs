//! A policy that knows only what it has been told.

use std::collections::BTreeMap;

use schedhost_core::{Change, Decision, JobId, JobView, MachineView, Placement};

#[derive(Default)]
pub struct FirstFit {
    pub jobs: BTreeMap<JobId, JobView>,
    machines: BTreeMap<String, MachineView>,
}

impl FirstFit {
    /// Starts one job at most, and hears of the claims with the next changes.
    pub fn decide(&mut self, changes: Vec<Change>) -> Option<Decision> {
        for change in changes {
            match change {
                Change::Job(job) => drop(self.jobs.insert(job.id, job)),
                Change::JobGone(id) => assert!(self.jobs.remove(&id).is_some()),
                Change::Machine(view) => drop(self.machines.insert(view.name.clone(), view)),
                Change::MachineGone(name) => drop(self.machines.remove(&name)),
            }
        }
        let mut waiting = self.jobs.values().filter(|job| !job.vacant.is_empty());
        waiting.find_map(|job| Some(Decision::Start(job.id, self.fit(job)?)))
    }

    fn fit(&self, job: &JobView) -> Option<Vec<Placement>> {
        let mut machines = self.machines.clone();
        let place = |&slot: &u32| {
            let needs = &job.spec.role_of(slot)?.needs;
            machines.values_mut().find_map(|machine| {
                let indices = machine.capacity.devices.iter().map(|device| device.index);
                let free = indices.filter(|&index| machine.free_share(index) >= needs.gpu_share);
                let devices: Vec<_> = free.take(needs.gpus as usize).collect();
                if machine.free_cpus() < needs.cpus
                    || machine.free_memory_mib() < needs.memory_mib
                    || devices.len() < needs.gpus as usize
                {
                    return None;
                }
                machine.claimed_cpus += needs.cpus;
                machine.claimed_memory_mib += needs.memory_mib;
                for &device in &devices {
                    *machine.claimed_devices.entry(device).or_default() += needs.gpu_share;
                }
                Some(Placement { slot, machine: machine.name.clone(), devices })
            })
        };
        let slots: Vec<_> = match job.started {
            Some(_) => job.vacant[..1].to_vec(),
            None => job.spec.required_slots().collect(),
        };
        slots.iter().map(place).collect()
    }
}
