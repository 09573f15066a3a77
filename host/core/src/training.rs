//! The records of local SGD: a job's settings, its progress, its initial model and its rounds.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{MemberId, Timestamp};

pub type Metrics = BTreeMap<String, f64>;

/// DiLoCo's outer optimiser: SGD with Nesterov momentum, on the change in the mean.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OuterStep {
    pub rate: f64,
    pub momentum: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LocalSgd {
    pub rounds: u32,
    /// A worker's round ends at whichever of these two comes first.
    pub local_steps: Option<u64>,
    pub round_time: Option<Duration>,
    /// Once this many workers have delivered their results, the rest have only `round_grace`.
    pub quorum: Option<u32>,
    /// How long a quorum waits for the rest. The default is a share of the time that it took.
    pub round_grace: Option<Duration>,
    /// The outer optimiser, or `None` for the plain mean.
    pub outer: Option<OuterStep>,
    /// Whether the saved model holds the frozen tensors. By default it does if they are small.
    pub save_frozen: Option<bool>,
    /// How differences are compressed, or `None` to send whole weights.
    pub compress: Option<Compression>,
    /// Whether workers begin a round while the last round's weights are being transferred.
    pub overlap: bool,
}

/// How the differences between rounds are packed for transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    Bf16,
    Int8,
    Int2,
    Sparse,
}

impl Compression {
    /// Returns roughly how many times fewer bytes this takes than F32 weights.
    pub(crate) fn ratio(self) -> u32 {
        match self {
            Self::Bf16 => 2,
            Self::Int8 => 4,
            Self::Int2 => 15,
            Self::Sparse => 50,
        }
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Int2 => "int2",
            Self::Sparse => "sparse",
        })
    }
}

/// How far local SGD has come. This state is kept from one attempt to the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Training {
    pub base: Option<Base>,
    /// The last round whose model is safely stored.
    pub committed: u32,
    /// The members, by index, whose results are in that model.
    pub counted: BTreeSet<usize>,
    /// The worker whose final report counts.
    pub leader: Option<MemberId>,
    /// Whether all the workers have left the loop before its last round.
    pub stopped_early: bool,
    /// The global step. Each round adds the most steps that any one worker took in it.
    pub steps: u64,
    /// The position of the learning-rate schedule, as a worker described it for the other workers.
    pub schedule: Option<String>,
}

/// A worker's frozen tensors, and its buffers, which no gradient changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Frozen {
    pub hashes: BTreeMap<String, String>,
    pub bytes: u64,
    pub buffers: BTreeSet<String>,
}

/// The model from which a job started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Base {
    /// The worker that supplied the model.
    pub supplier: MemberId,
    /// The hash of each frozen tensor.
    pub frozen: BTreeMap<String, String>,
    /// The size of all the frozen tensors.
    pub frozen_bytes: u64,
    /// The frozen tensors that the host has a copy of.
    pub held: Vec<String>,
    /// The tensors that are averaged, but not trained by gradients.
    pub buffers: BTreeSet<String>,
}

/// What one worker did in one round.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub samples: u64,
    pub steps: u64,
    pub seconds: f64,
    pub metrics: Metrics,
    /// The position of the worker's learning-rate schedule. It moves to [`Training`] when the round
    /// is committed.
    pub schedule: Option<String>,
    pub link: LinkUse,
}

/// The transfer of weights over the host's link. Workers on the host itself have none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LinkUse {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// The time during which the round waited for these bytes.
    pub time: Duration,
}

impl LinkUse {
    /// Returns the total bytes of transfers that ran side by side, and the longest of their times.
    fn in_parallel(self, other: Self) -> Self {
        Self {
            sent_bytes: self.sent_bytes.saturating_add(other.sent_bytes),
            received_bytes: self.received_bytes.saturating_add(other.received_bytes),
            time: self.time.max(other.time),
        }
    }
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

    pub fn link(&self) -> LinkUse {
        self.work.values().map(|work| work.link).fold(LinkUse::default(), LinkUse::in_parallel)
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
