//! A job's history. It is kept only for users to read, and no decision depends on it.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use crate::{MemberId, Timestamp};

pub type Metrics = BTreeMap<String, f64>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub at: Timestamp,
    pub what: EventKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Note(Level, String),
    Span(Span),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Info,
    Warning,
}

/// A period that one member spent in one phase. The time between a member's spans is waiting.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub member: MemberId,
    pub phase: Phase,
    pub round: Option<u32>,
    pub start: Timestamp,
    pub end: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Files, packages and data are put in place. In local SGD this includes the program's start,
    /// up to its first message.
    Setup,
    /// Weights are sent to the worker.
    Send,
    /// The worker takes its local steps. For a job without rounds this is the whole run.
    Train,
    /// Weights or outputs are downloaded to the host.
    Receive,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Setup => "set-up",
            Self::Send => "send",
            Self::Train => "train",
            Self::Receive => "receive",
        })
    }
}

/// What one worker reports that it did in one round.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub samples: u64,
    pub steps: u64,
    pub seconds: f64,
    pub metrics: Metrics,
}

/// A committed round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    /// The round's number, counted from 1.
    pub number: u32,
    pub started: Timestamp,
    pub ended: Timestamp,
    /// The work that went into the average, by slot.
    pub work: BTreeMap<u32, Work>,
}

impl Round {
    pub fn samples(&self) -> u64 {
        self.work.values().fold(0, |sum, work| sum.saturating_add(work.samples))
    }

    /// Returns each metric's mean, weighted by samples, over the workers that reported it.
    pub fn metrics(&self) -> Metrics {
        let mut means = BTreeMap::<&String, (f64, f64)>::new();
        for work in self.work.values().filter(|work| work.samples > 0) {
            for (name, value) in &work.metrics {
                let (mean, weight) = means.entry(name).or_default();
                *weight += work.samples as f64;
                let share = work.samples as f64 / *weight;
                *mean = *mean * (1.0 - share) + value * share;
            }
        }
        means.into_iter().map(|(name, (mean, _))| (name.clone(), mean)).collect()
    }
}
