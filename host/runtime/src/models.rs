//! The weight files of a local-SGD job on the host.
//!
//! Each round's model has a file of its own, which is durable before the round is recorded. So
//! the record always names a whole model, and a file beyond it is simply written again.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use schedhost_core::{Base, Compression, Job, MemberId, OuterStep};
use schedhost_rounds::{Checkpoint, Codec, Contribution, Model, Nesterov, Rules};

#[derive(Clone)]
pub(crate) struct Models {
    pub folder: PathBuf,
    pub codec: Option<Codec>,
    base: Option<Base>,
    outer: Option<OuterStep>,
}

pub(crate) struct Averaged {
    pub left_out: Vec<(MemberId, String)>,
    pub identical: bool,
}

impl Models {
    pub fn new(folder: PathBuf, job: &Job) -> Self {
        let sgd = job.spec.local_sgd.unwrap_or_default();
        let codec = sgd.compress.map(|compression| match compression {
            Compression::Bf16 => Codec::Bf16,
            Compression::Int8 => Codec::Int8,
        });
        Self { folder, codec, base: job.training.base.clone(), outer: sgd.outer }
    }

    /// The model after `round`; after round 0, the initial weights.
    pub fn after(&self, round: u32) -> Model {
        let weights = match &self.base {
            Some(base) if round == 0 => self.of(base.founder, "initial"),
            _ => self.folder.join(format!("model-{round}.safetensors")),
        };
        let beside = |name| self.folder.join(format!("{name}-{round}.safetensors"));
        let [residual, momentum, update] = ["residual", "momentum", "update"].map(beside);
        Model { weights, residual, momentum, update }
    }

    /// A file that comes from, or is for, one member.
    pub fn of(&self, member: MemberId, purpose: &str) -> PathBuf {
        self.folder.join(format!("{purpose}-{}.safetensors", member.index))
    }

    pub fn frozen(&self) -> Option<PathBuf> {
        self.base
            .as_ref()
            .filter(|base| !base.held.is_empty())
            .map(|base| self.of(base.founder, "frozen"))
    }

    pub fn average(&self, round: u32, results: &[(MemberId, u64)]) -> Result<Averaged> {
        let open = |&(member, samples): &(MemberId, u64)| {
            Ok(Contribution {
                checkpoint: Checkpoint::open(&self.of(member, "result"))?,
                weight: samples as f64,
            })
        };
        let contributions = results.iter().map(open).collect::<Result<Vec<_>>>()?;
        let buffers = self.base.as_ref().map(|base| base.buffers.clone()).unwrap_or_default();
        let outer =
            self.outer.map(|OuterStep { rate, momentum }| Nesterov { rate, momentum, buffers });
        let rules = Rules { outer, codec: self.codec };
        let (last, next) = (self.after(round - 1), self.after(round));
        let advance = schedhost_rounds::advance(&last, &contributions, &rules, &next)?;
        let left_out = advance.left_out.into_iter().map(|(index, why)| (results[index].0, why));
        Ok(Averaged { left_out: left_out.collect(), identical: advance.identical })
    }

    pub fn remove(&self, round: u32) {
        let Model { weights, residual, momentum, update } = self.after(round);
        [weights, residual, momentum, update]
            .into_iter()
            .for_each(|file| _ = fs::remove_file(file));
    }

    /// Writes the model after `round`, with the frozen tensors, as one file.
    pub fn save(&self, round: u32, path: &Path) -> Result<()> {
        let parts = [self.after(round).weights].into_iter().chain(self.frozen());
        let parts = parts.map(|part| Checkpoint::open(&part)).collect::<Result<Vec<_>, _>>()?;
        schedhost_rounds::combine(&parts, path).context("saving the model failed")
    }
}
