//! A worker command from the core, and its form in the worker protocol.

use schedhost_core::{LocalSgd, WorkerCommand};
use serde_json::{Value, json};

use crate::models::Models;

/// The form in which a model is sent to a worker.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transfer {
    Weights,
    /// The compressed difference from the previous model.
    Update,
}

pub(crate) struct RoundRequest {
    pub command: WorkerCommand,
    pub models: Models,
    /// The round whose model the worker is to load.
    pub committed: u32,
    /// Whether the worker's own result is part of that model. If so, the worker has the previous
    /// model.
    pub is_counted: bool,
}

impl RoundRequest {
    /// Returns the smallest form in which the worker can be sent the model.
    pub(super) fn transfer(&self) -> Transfer {
        let can_update = self.is_counted && self.models.codec.is_some();
        if can_update { Transfer::Update } else { Transfer::Weights }
    }

    /// Returns the command as the JSON that the worker reads.
    pub(super) fn to_json(&self, sgd: LocalSgd, transfer: Transfer) -> Value {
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
                message["ahead"] = json!(seed_ahead.map(|seed| budget(1, seed)));
                (message, patch)
            }
            WorkerCommand::Finish { leader, patch } => {
                (json!({ "type": "finish", "leader": leader }), patch)
            }
        };
        message["patch"] = json!(!patch.is_empty());
        message["counted"] = json!(self.is_counted);
        message["compress"] = json!(sgd.compress);
        message["update"] = json!((transfer == Transfer::Update).then_some(self.committed));
        message
    }
}
