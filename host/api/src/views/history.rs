//! The views of a job's events and rounds.

use std::time::Duration;

use schedhost_core::{Level, LinkUse, Metrics, Phase, Timestamp};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EventView {
    /// The event's number. Numbers rise with time, across all jobs.
    pub number: u64,
    pub at: Timestamp,
    pub detail: EventDetail,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventDetail {
    /// Something that happened, as a sentence for the user.
    Note { level: Level, text: String },
    /// A period that the member in `slot` spent in one phase.
    Span { slot: Option<u32>, phase: Phase, round: Option<u32>, duration: Duration },
}

/// A committed round of local SGD.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RoundView {
    /// The round's number, counted from 1.
    pub number: u32,
    pub started: Timestamp,
    pub ended: Timestamp,
    /// How many workers' weights went into the average.
    pub workers: usize,
    pub samples: u64,
    /// Each metric's mean over the workers, weighted by their samples.
    pub metrics: Metrics,
    pub link: LinkUse,
}

impl EventView {
    pub fn as_note(&self) -> Option<(Level, &str)> {
        match &self.detail {
            EventDetail::Note { level, text } => Some((*level, text)),
            EventDetail::Span { .. } => None,
        }
    }
}

impl RoundView {
    pub fn seconds(&self) -> f64 {
        self.ended.since(self.started).as_secs_f64()
    }
}
