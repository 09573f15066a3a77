//! Roles and machines, as both kinds of policy see them.

use std::collections::{BTreeMap, BTreeSet};

use schedhost_core::{Device, JobId, JobSpec, MachineView, Role};

use crate::bindings::types;

/// The device models that a policy has been told of, with their sizes in MiB. The core matches the
/// name in a job against these, so that no policy has to know how GPU names are spelt.
#[derive(Default)]
pub(crate) struct Models(BTreeMap<String, BTreeSet<u64>>);

impl Models {
    pub fn learn(&mut self, model: &str, memory_mib: u64) {
        if !self.0.get(model).is_some_and(|sizes| sizes.contains(&memory_mib)) {
            self.0.entry(model.to_owned()).or_default().insert(memory_mib);
        }
    }

    pub fn learn_from(&mut self, machine: &MachineView) {
        // Simulated devices have no model, and looking each one up would slow a simulation down.
        for device in machine.capacity.devices.iter().filter(|device| !device.model.is_empty()) {
            self.learn(&device.model, device.memory_mib);
        }
    }

    fn count(&self) -> usize {
        self.0.values().map(BTreeSet::len).sum()
    }

    /// The models that `wanted` names, and the least memory that rules out their smaller sizes.
    fn named_by(&self, wanted: &str) -> (Vec<String>, u64) {
        let mut models = Vec::new();
        let mut least_mib = 0;
        for (model, sizes) in &self.0 {
            let is_named = |&memory_mib: &u64| {
                Device { index: 0, model: model.clone(), memory_mib }.is_named_by(wanted)
            };
            if sizes.iter().any(is_named) {
                models.push(model.clone());
                let too_small = sizes.iter().take_while(|size| !is_named(size)).last();
                least_mib = least_mib.max(too_small.map_or(0, |size| size + 1));
            }
        }
        (models, least_mib)
    }

    pub fn role(&self, role: &Role) -> types::Role {
        let Role { name, slots, optional_slots, needs, leads, requirements, .. } = role;
        let named = needs.gpu_model.as_ref().map(|wanted| self.named_by(wanted));
        let (gpu_models, least_mib) = named.unzip();
        let needs = types::Needs {
            cpus: needs.cpus,
            memory_mib: needs.memory_mib,
            gpus: needs.gpus,
            gpu_share: needs.gpu_share,
            vram_mib: needs.vram_mib.max(least_mib.unwrap_or(0)),
            gpu_models,
        };
        let (min_slots, labels) =
            (slots - optional_slots, labels([("leads", *leads), ("spot", requirements.spot)]));
        types::Role { name: name.clone(), slots: *slots, min_slots, needs, labels }
    }
}

/// The models that a policy knows, and its jobs that name one. Those are told again when a new
/// model turns up.
pub(crate) struct Catalogue<Job> {
    pub models: Models,
    picky: BTreeMap<JobId, Job>,
}

impl<Job: Clone> Catalogue<Job> {
    pub fn new() -> Self {
        Self { models: Models::default(), picky: BTreeMap::new() }
    }

    pub fn note(&mut self, id: JobId, spec: &JobSpec, job: &Job) {
        if spec.roles.iter().any(|role| role.needs.gpu_model.is_some()) {
            self.picky.insert(id, job.clone());
        } else {
            self.forget(id);
        }
    }

    pub fn forget(&mut self, id: JobId) {
        self.picky.remove(&id);
    }

    /// Has `take_in` note one call's news, and gives the jobs that must be told again.
    pub fn update(&mut self, take_in: impl FnOnce(&mut Self)) -> Vec<Job> {
        let known = self.models.count();
        take_in(self);
        match self.models.count() > known {
            true => self.picky.values().cloned().collect(),
            false => Vec::new(),
        }
    }
}

/// Those of the facts that hold.
pub(crate) fn labels<const N: usize>(facts: [(&str, bool); N]) -> Vec<(String, String)> {
    let holding = facts.into_iter().filter(|(_, holds)| *holds);
    holding.map(|(name, _)| (name.into(), "true".into())).collect()
}

pub(crate) fn machine(view: &MachineView) -> types::Machine {
    let device = |device: &Device| types::Device {
        index: device.index,
        model: device.model.clone(),
        memory_mib: device.memory_mib,
        free: view.free_share(device.index),
    };
    types::Machine {
        name: view.name.clone(),
        reserved: view.reserved,
        cpus: view.capacity.cpus,
        free_cpus: view.free_cpus(),
        memory_mib: view.capacity.memory_mib,
        free_memory_mib: view.free_memory_mib(),
        devices: view.capacity.devices.iter().map(device).collect(),
        labels: Vec::new(),
    }
}
