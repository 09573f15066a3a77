//! Converts roles and machines to the WIT types that both kinds of policy receive.

use std::collections::{BTreeMap, BTreeSet};

use schedhost_core::{Device, JobId, JobSpec, MachineView, Role};

use crate::bindings::types;

/// The GPU models that a policy has been sent, with their memory sizes in MiB. The host matches the
/// model name in a job against these, so that no policy has to know how GPU names are spelt.
#[derive(Default)]
pub(crate) struct GpuModels(BTreeMap<String, BTreeSet<u64>>);

impl GpuModels {
    pub fn add(&mut self, model: &str, memory_mib: u64) {
        if !self.0.get(model).is_some_and(|sizes| sizes.contains(&memory_mib)) {
            self.0.entry(model.to_owned()).or_default().insert(memory_mib);
        }
    }

    pub fn add_from(&mut self, machine: &MachineView) {
        // Simulated devices have no model, and looking each one up would slow a simulation down.
        for device in machine.capacity.devices.iter().filter(|device| !device.model.is_empty()) {
            self.add(&device.model, device.memory_mib);
        }
    }

    fn count(&self) -> usize {
        self.0.values().map(BTreeSet::len).sum()
    }

    /// Returns the models that match `wanted`, and the minimum memory in MiB that excludes the
    /// smaller sizes of those models that do not match.
    fn matching(&self, wanted: &str) -> (Vec<String>, u64) {
        let mut models = Vec::new();
        let mut min_mib = 0;
        for (model, sizes) in &self.0 {
            let is_match = |&memory_mib: &u64| {
                Device { index: 0, model: model.clone(), memory_mib }.is_named_by(wanted)
            };
            if sizes.iter().any(is_match) {
                models.push(model.clone());
                let too_small = sizes.iter().take_while(|size| !is_match(size)).last();
                min_mib = min_mib.max(too_small.map_or(0, |size| size + 1));
            }
        }
        (models, min_mib)
    }

    pub fn role(&self, role: &Role) -> types::Role {
        let Role { name, slots, optional_slots, needs, leads, requirements, .. } = role;
        let matched = needs.gpu_model.as_ref().map(|wanted| self.matching(wanted));
        let (gpu_models, min_mib) = matched.unzip();
        let needs = types::Needs {
            cpus: needs.cpus,
            memory_mib: needs.memory_mib,
            gpus: needs.gpus,
            gpu_share: needs.gpu_share,
            vram_mib: needs.vram_mib.max(min_mib.unwrap_or(0)),
            gpu_models,
        };
        let min_slots = slots - optional_slots;
        let labels = labels([("leads", *leads), ("spot", requirements.spot)]);
        types::Role { name: name.clone(), slots: *slots, min_slots, needs, labels }
    }
}

/// The GPU models that a policy knows, and the jobs that ask for a GPU model. Those jobs are sent
/// to the policy again when a new model appears, because the new model may match them.
pub(crate) struct ModelCatalogue<Job> {
    pub models: GpuModels,
    jobs_with_gpu_model: BTreeMap<JobId, Job>,
}

impl<Job: Clone> ModelCatalogue<Job> {
    pub fn new() -> Self {
        Self { models: GpuModels::default(), jobs_with_gpu_model: BTreeMap::new() }
    }

    pub fn record_job(&mut self, id: JobId, spec: &JobSpec, job: &Job) {
        if spec.roles.iter().any(|role| role.needs.gpu_model.is_some()) {
            self.jobs_with_gpu_model.insert(id, job.clone());
        } else {
            self.forget(id);
        }
    }

    pub fn forget(&mut self, id: JobId) {
        self.jobs_with_gpu_model.remove(&id);
    }

    /// Runs `record_changes`, which records the changes of one call. Returns the jobs that must be
    /// sent to the policy again.
    pub fn update(&mut self, record_changes: impl FnOnce(&mut Self)) -> Vec<Job> {
        let known = self.models.count();
        record_changes(self);
        if self.models.count() > known {
            self.jobs_with_gpu_model.values().cloned().collect()
        } else {
            Vec::new()
        }
    }
}

/// Returns a label with the value `true` for each flag that is set.
pub(crate) fn labels<const N: usize>(flags: [(&str, bool); N]) -> Vec<(String, String)> {
    let set_flags = flags.into_iter().filter(|(_, is_set)| *is_set);
    set_flags.map(|(name, _)| (name.into(), "true".into())).collect()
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
