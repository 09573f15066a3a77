//! The records of a job's state. A job is stored in parts that change at different times.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use schedhost_core as domain;
use serde::{Deserialize, Serialize};

use super::{
    Member, Record, Spec, Timestamp,
    attempt::{Attempt, Ending},
    member::MemberId,
};

/// All the parts of a job. The database has each part under a key of its own.
#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub summary: Summary,
    pub spec: Spec,
    pub members: Vec<Member>,
    pub metrics: Metrics,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Summary {
    id: u64,
    batch: u64,
    after: Vec<u64>,
    sweep: Option<Sweep>,
    submitted: Timestamp,
    queued: Timestamp,
    vetted: bool,
    retries_used: u32,
    attempts: Vec<Attempt>,
    rentals: Vec<u64>,
    training: Training,
    ending: Option<Ending>,
}

/// The latest value of each metric, and the ranks that reported them.
#[derive(Serialize, Deserialize)]
pub(crate) struct Metrics {
    metrics: BTreeMap<String, f64>,
    reporters: BTreeMap<String, u32>,
}

impl Record<domain::Job> for Job {
    fn from_value(job: &domain::Job) -> Self {
        Self {
            summary: Summary {
                id: job.id.0,
                batch: job.batch.0,
                after: Record::from_value(&job.after),
                sweep: Record::from_value(&job.sweep),
                submitted: job.submitted.0,
                queued: job.queued.0,
                vetted: job.is_admitted,
                retries_used: job.retries_used,
                attempts: Record::from_value(&job.attempts),
                rentals: Record::from_value(&job.rentals),
                training: Record::from_value(&job.training),
                ending: Record::from_value(&job.ending),
            },
            spec: Record::from_value(&*job.spec),
            members: Record::from_value(&job.members),
            metrics: Metrics { metrics: job.metrics.clone(), reporters: job.reporters.clone() },
        }
    }

    fn into_value(self) -> domain::Job {
        let Self { summary, spec, members, metrics } = self;
        domain::Job {
            id: summary.id.into_value(),
            batch: summary.batch.into_value(),
            after: summary.after.into_value(),
            sweep: summary.sweep.into_value(),
            submitted: summary.submitted.into_value(),
            queued: summary.queued.into_value(),
            is_admitted: summary.vetted,
            retries_used: summary.retries_used,
            attempts: summary.attempts.into_value(),
            rentals: summary.rentals.into_value(),
            training: summary.training.into_value(),
            ending: summary.ending.into_value(),
            spec: Arc::new(spec.into_value()),
            members: members.into_value(),
            metrics: metrics.metrics,
            reporters: metrics.reporters,
        }
    }
}

record! {
    struct Sweep for domain::Sweep {
        first: u64,
        max_parallel: Option<u32>,
    }
}

record! {
    struct Training for domain::Training {
        base: Option<Base>,
        committed: u32,
        counted: BTreeSet<usize>,
        leader: Option<MemberId>,
        #[serde(default)]
        stopped_early: bool,
        #[serde(default)]
        steps: u64,
        schedule: Option<String>,
    }
}

record! {
    struct Base for domain::Base {
        founder as supplier: MemberId,
        frozen: BTreeMap<String, String>,
        #[serde(default)]
        frozen_bytes: u64,
        held: Vec<String>,
        buffers: BTreeSet<String>,
    }
}
