//! Placement policies.

use schedhost_core::{Change, Decision, JobId, JobView, Timestamp};
use serde_json::{Map, Value};

use crate::{
    Error, Plugin,
    bindings::{json, placement as wit, types::Remark},
    guest::{Guest, tame},
    views::{Catalogue, machine},
};

/// A running placement policy. After an error, start another and tell it everything.
pub struct PlacementPlugin {
    guest: Guest<wit::PlacementPlugin>,
    catalogue: Catalogue<JobView>,
}

impl PlacementPlugin {
    pub fn start(plugin: &Plugin, settings: &Map<String, Value>) -> Result<Self, Error> {
        Ok(Self { guest: Guest::start(plugin, settings)?, catalogue: Catalogue::new() })
    }

    pub fn decide(&mut self, now: Timestamp, changes: &[Change]) -> Result<Vec<Decision>, Error> {
        let retold = self.catalogue.update(|it| changes.iter().for_each(|news| note(it, news)));
        let changes: Vec<_> = (changes.iter())
            .map(|change| match change {
                Change::Job(job) => wit::Change::Job(self.job(job)),
                Change::JobGone(id) => wit::Change::JobGone(id.0),
                Change::Machine(view) => wit::Change::Machine(machine(view)),
                Change::MachineGone(name) => wit::Change::MachineGone(name.clone()),
            })
            .chain(retold.iter().map(|job| wit::Change::Job(self.job(job))))
            .collect();
        let answers = (self.guest).call(|world, store| {
            world.schedhost_plugin_placement().call_decide(store, now.0, &changes)
        })?;
        Ok(answers.into_iter().map(decision).collect())
    }

    fn job(&self, job: &JobView) -> wit::Job {
        wit::Job {
            id: job.id.0,
            name: job.spec.name.clone(),
            priority: job.spec.priority,
            submitted: job.submitted.0,
            started: job.started.map(|time| time.0),
            roles: job.spec.roles.iter().map(|role| self.catalogue.models.role(role)).collect(),
            machines: job.spec.on.clone(),
            progress: job.progress.into(),
            placed: job.placed.iter().map(Into::into).collect(),
            vacant: job.vacant.clone(),
            params: json(&job.spec.params),
            labels: Vec::new(),
        }
    }
}

fn note(catalogue: &mut Catalogue<JobView>, change: &Change) {
    match change {
        Change::Job(job) => catalogue.note(job.id, &job.spec, job),
        Change::JobGone(id) => catalogue.forget(*id),
        Change::Machine(machine) => catalogue.models.learn_from(machine),
        Change::MachineGone(_) => {}
    }
}

fn decision(answer: wit::Decision) -> Decision {
    match answer {
        wit::Decision::Start(wit::Start { job, placements }) => {
            Decision::Start(JobId(job), placements.into_iter().map(Into::into).collect())
        }
        wit::Decision::Preempt(job) => Decision::Preempt(JobId(job)),
        wit::Decision::Explain(Remark { job, text }) => Decision::Explain(JobId(job), tame(&text)),
        wit::Decision::WakeAt(time) => Decision::WakeAt(Timestamp(time)),
    }
}
