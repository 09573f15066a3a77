//! Roles and machines, as both kinds of policy see them.

use std::collections::BTreeSet;

use schedhost_core::{Device, JobSpec, MachineView, Role};

use crate::bindings::types;

/// The device models that a policy has been told of. The core matches the name in a job against
/// these, so that no policy has to know how GPU names are spelt.
#[derive(Default)]
pub(crate) struct Models(BTreeSet<String>);

impl Models {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn learn(&mut self, model: &str) {
        if !self.0.contains(model) {
            self.0.insert(model.to_owned());
        }
    }

    pub fn learn_from(&mut self, machine: &MachineView) {
        // Simulated devices have no model, and looking each one up would slow a simulation down.
        let models = machine.capacity.devices.iter().map(|device| &device.model);
        models.filter(|model| !model.is_empty()).for_each(|model| self.learn(model));
    }

    pub fn role(&self, Role { name, slots, optional_slots, needs, .. }: &Role) -> types::Role {
        let models = |wanted: &String| {
            self.0.iter().filter(|model| Device::is_model(model, wanted)).cloned().collect()
        };
        let needs = types::Needs {
            cpus: needs.cpus,
            memory_mib: needs.memory_mib,
            gpus: needs.gpus,
            gpu_share: needs.gpu_share,
            vram_mib: needs.vram_mib,
            gpu_models: needs.gpu_model.as_ref().map(models),
        };
        types::Role { name: name.clone(), slots: *slots, min_slots: slots - optional_slots, needs }
    }
}

/// Whether a job names a model, and so must be told again when a new one turns up.
pub(crate) fn is_picky(spec: &JobSpec) -> bool {
    spec.roles.iter().any(|role| role.needs.gpu_model.is_some())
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
