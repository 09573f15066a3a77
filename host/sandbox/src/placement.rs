//! Placement policies.

use std::collections::{BTreeMap, BTreeSet};

use schedhost_core::{Change, Decision, Device, JobId, JobView, MachineView, Role, Timestamp};
use serde_json::{Map, Value};

use crate::{
    Error, Plugin,
    bindings::{json, placement as wit, types},
    guest::{Guest, tame},
};

/// A running placement policy. After an error, start another and tell it everything.
pub struct Policy {
    guest: Guest<wit::PlacementPlugin>,
    /// The fleet's device models. The core matches the name in a job against these, so that no
    /// policy has to know how GPU names are spelt.
    models: BTreeSet<String>,
    /// The jobs that name a model, to be told again when a new model turns up.
    picky: BTreeMap<JobId, JobView>,
}

impl Policy {
    pub fn start(plugin: &Plugin, settings: &Map<String, Value>) -> Result<Self, Error> {
        Ok(Self {
            guest: Guest::start(plugin, settings)?,
            models: BTreeSet::new(),
            picky: BTreeMap::new(),
        })
    }

    pub fn decide(&mut self, now: Timestamp, changes: &[Change]) -> Result<Vec<Decision>, Error> {
        let known_models = self.models.len();
        changes.iter().for_each(|change| self.remember(change));
        let retold = self.picky.values().filter(|_| self.models.len() > known_models);
        let changes: Vec<_> = (changes.iter())
            .map(|change| match change {
                Change::Job(job) => wit::Change::Job(self.job(job)),
                Change::JobGone(id) => wit::Change::JobGone(id.0),
                Change::Machine(view) => wit::Change::Machine(machine(view)),
                Change::MachineGone(name) => wit::Change::MachineGone(name.clone()),
            })
            .chain(retold.map(|job| wit::Change::Job(self.job(job))))
            .collect();
        let answers = (self.guest).call(|world, store| {
            world.schedhost_plugin_placement().call_decide(store, now.0, &changes)
        })?;
        Ok(answers.into_iter().map(decision).collect())
    }

    fn remember(&mut self, change: &Change) {
        match change {
            Change::Job(job)
                if job.spec.roles.iter().any(|role| role.needs.gpu_model.is_some()) =>
            {
                self.picky.insert(job.id, job.clone());
            }
            Change::JobGone(id) => drop(self.picky.remove(id)),
            Change::Machine(machine) => {
                self.models.extend(machine.capacity.devices.iter().map(|d| d.model.clone()));
            }
            _ => {}
        }
    }

    fn job(&self, job: &JobView) -> wit::Job {
        wit::Job {
            id: job.id.0,
            name: job.spec.name.clone(),
            priority: job.spec.priority,
            submitted: job.submitted.0,
            started: job.started.map(|time| time.0),
            roles: job.spec.roles.iter().map(|role| self.role(role)).collect(),
            machines: job.spec.on.clone(),
            progress: job.progress.into(),
            placed: job.placed.iter().map(Into::into).collect(),
            vacant: job.vacant.clone(),
            params: json(&job.spec.params),
            labels: Vec::new(),
        }
    }

    fn role(&self, Role { name, slots, optional_slots, needs, .. }: &Role) -> types::Role {
        let models = |wanted: &String| {
            self.models.iter().filter(|model| Device::is_model(model, wanted)).cloned().collect()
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

fn machine(view: &MachineView) -> types::Machine {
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

fn decision(answer: wit::Decision) -> Decision {
    match answer {
        wit::Decision::Start(wit::Start { job, placements }) => {
            Decision::Start(JobId(job), placements.into_iter().map(Into::into).collect())
        }
        wit::Decision::Preempt(job) => Decision::Preempt(JobId(job)),
        wit::Decision::Explain(wit::Explanation { job, reason }) => {
            Decision::Explain(JobId(job), tame(&reason))
        }
        wit::Decision::WakeAt(time) => Decision::WakeAt(Timestamp(time)),
    }
}
