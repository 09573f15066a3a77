//! A worker command from the core, and its form in the worker protocol.

use std::sync::Arc;

use schedhost_core::{Job, MemberId, WorkerCommand};
use serde_json::{Value, json};

use crate::models::{ModelCache, Models, Seat};

/// The form in which a model is sent to a worker.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transfer {
    Weights,
    /// The compressed difference from the previous model.
    Update,
    /// The tensors that differ from the worker's initial weights.
    Differing,
}

impl Transfer {
    /// Returns the name of the file in the worker's exchange folder.
    pub fn file_name(self) -> &'static str {
        match self {
            Self::Weights => "weights.safetensors",
            Self::Update => "update.safetensors",
            Self::Differing => "differing.safetensors",
        }
    }
}

pub(crate) struct RoundRequest {
    pub member: MemberId,
    pub command: WorkerCommand,
    /// The job's record as of the command.
    pub job: Arc<Job>,
    pub models: Models,
    pub cache: Arc<ModelCache>,
    /// The worker's part in streaming the round, if the command is to train.
    pub seat: Option<Seat>,
}

impl RoundRequest {
    /// Returns the round whose model the worker is to load.
    pub(super) fn committed(&self) -> u32 {
        self.job.training.committed
    }

    /// Returns whether the worker's own result is part of that model.
    pub(super) fn is_counted(&self) -> bool {
        self.job.training.counted.contains(&self.member.index)
    }

    /// Returns the command as the JSON that the worker reads.
    pub(super) fn to_json(&self, transfer: Transfer) -> Value {
        let sgd = self.job.spec.local_sgd.unwrap_or_default();
        let budget = |parts: u32, seed: u32| {
            let steps = sgd.local_steps.map(|steps| steps.div_ceil(parts.into()));
            let seconds = sgd.round_time.map(|time| (time / parts).as_secs_f64());
            json!({ "steps": steps, "seconds": seconds, "seed": seed })
        };
        let (mut message, patch) = match &self.command {
            WorkerCommand::Share { frozen } => return json!({ "type": "share", "frozen": frozen }),
            WorkerCommand::Train { round, seed, patch, seed_ahead, catches_up } => {
                let mut message = budget(if *catches_up { 2 } else { 1 }, *seed);
                message["type"] = json!("train");
                message["round"] = json!(round);
                message["rounds"] = json!(sgd.rounds);
                message["step"] = json!(self.job.training.steps);
                message["schedule"] = json!(self.job.training.schedule);
                message["ahead"] = json!(seed_ahead.map(|seed| budget(1, seed)));
                (message, patch)
            }
            WorkerCommand::Finish { leader, patch } => {
                (json!({ "type": "finish", "leader": leader }), patch)
            }
        };
        message["patch"] = json!(!patch.is_empty());
        message["counted"] = json!(self.is_counted());
        message["compress"] = json!(sgd.compress);
        message["update"] = json!((transfer == Transfer::Update).then_some(self.committed()));
        message["differing"] = json!((transfer == Transfer::Differing).then_some(self.committed()));
        message
    }
}
