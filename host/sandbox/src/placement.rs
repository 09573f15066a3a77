//! Placement policies.

use std::collections::BTreeMap;

use schedhost_core::{Change, Decision, JobId, JobView, Timestamp};
use serde_json::{Map, Value};

use crate::{
    Error, Plugin,
    bindings::{json, placement as wit},
    guest::{Guest, tame},
    views::{Models, is_picky, machine},
};

/// A running placement policy. After an error, start another and tell it everything.
pub struct Policy {
    guest: Guest<wit::PlacementPlugin>,
    models: Models,
    /// The jobs that name a model, to be told again when a new model turns up.
    picky: BTreeMap<JobId, JobView>,
}

impl Policy {
    pub fn start(plugin: &Plugin, settings: &Map<String, Value>) -> Result<Self, Error> {
        Ok(Self {
            guest: Guest::start(plugin, settings)?,
            models: Models::default(),
            picky: BTreeMap::new(),
        })
    }

    pub fn decide(&mut self, now: Timestamp, changes: &[Change]) -> Result<Vec<Decision>, Error> {
        let known_models = self.models.count();
        changes.iter().for_each(|change| self.remember(change));
        let retold = self.picky.values().filter(|_| self.models.count() > known_models);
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
            Change::Job(job) if is_picky(&job.spec) => drop(self.picky.insert(job.id, job.clone())),
            Change::JobGone(id) => drop(self.picky.remove(id)),
            Change::Machine(machine) => self.models.learn_from(machine),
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
            roles: job.spec.roles.iter().map(|role| self.models.role(role)).collect(),
            machines: job.spec.on.clone(),
            progress: job.progress.into(),
            placed: job.placed.iter().map(Into::into).collect(),
            vacant: job.vacant.clone(),
            params: json(&job.spec.params),
            labels: Vec::new(),
        }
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
