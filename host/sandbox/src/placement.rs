//! Runs placement policies, and converts their changes and decisions to and from WIT types.

use schedhost_core::{Change, Decision, JobId, JobView, Timestamp};
use serde_json::{Map, Value};

use crate::{
    Error, Plugin,
    bindings::{json, placement as wit, types::Remark},
    guest::Guest,
    text::sanitize,
    views::{ModelCatalogue, machine},
};

/// A running placement policy. After an error, start a new instance and send it the full state.
pub struct PlacementPlugin {
    guest: Guest<wit::PlacementPlugin>,
    catalogue: ModelCatalogue<JobView>,
}

impl PlacementPlugin {
    pub fn start(plugin: &Plugin, settings: &Map<String, Value>) -> Result<Self, Error> {
        Ok(Self { guest: plugin.start(settings)?, catalogue: ModelCatalogue::new() })
    }

    pub fn decide(&mut self, now: Timestamp, changes: &[Change]) -> Result<Vec<Decision>, Error> {
        let resent = self.catalogue.update(|catalogue| {
            for change in changes {
                record_change(catalogue, change);
            }
        });
        let changes: Vec<_> = (changes.iter())
            .map(|change| match change {
                Change::Job(job) => wit::Change::Job(self.job(job)),
                Change::JobGone(id) => wit::Change::JobGone(id.0),
                Change::Machine(view) => wit::Change::Machine(machine(view)),
                Change::MachineGone(name) => wit::Change::MachineGone(name.clone()),
            })
            .chain(resent.iter().map(|job| wit::Change::Job(self.job(job))))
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

fn record_change(catalogue: &mut ModelCatalogue<JobView>, change: &Change) {
    match change {
        Change::Job(job) => catalogue.record_job(job.id, &job.spec, job),
        Change::JobGone(id) => catalogue.forget(*id),
        Change::Machine(machine) => catalogue.models.add_from(machine),
        Change::MachineGone(_) => {}
    }
}

fn decision(answer: wit::Decision) -> Decision {
    match answer {
        wit::Decision::Start(wit::Start { job, placements }) => {
            Decision::Start(JobId(job), placements.into_iter().map(Into::into).collect())
        }
        wit::Decision::Preempt(job) => Decision::Preempt(JobId(job)),
        wit::Decision::Explain(Remark { job, text }) => {
            Decision::Explain(JobId(job), sanitize(&text))
        }
        wit::Decision::WakeAt(time) => Decision::WakeAt(Timestamp(time)),
    }
}
