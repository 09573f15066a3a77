//! The weight files of a local-SGD job on the host.
//!
//! Each round's model has a file of its own, which is durable before the round is recorded. So
//! the record always names a whole model, and a file beyond it is simply written again.

mod growth;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use growth::{Streak, StreakFiles};
use schedhost_core::{Base, Compression, Job, MemberId, OuterStep, State};
use schedhost_rounds::{
    Codec, Contribution, DivergenceCheck, FrozenTensors, ModelFiles, Nesterov, RoundOptions,
    WeightsFile,
};

#[derive(Clone)]
pub(crate) struct Models {
    pub folder: PathBuf,
    pub codec: Option<Codec>,
    base: Option<Base>,
    outer: Option<OuterStep>,
    has_failed: bool,
    /// How many results the last committed round holds.
    counted: usize,
}

pub(crate) struct Averaged {
    pub left_out: Vec<(MemberId, String)>,
    pub warnings: Vec<String>,
}

impl Models {
    pub fn new(folder: PathBuf, job: &Job) -> Self {
        let sgd = job.spec.local_sgd.unwrap_or_default();
        let codec = sgd.compress.map(|compression| match compression {
            Compression::Bf16 => Codec::Bf16,
            Compression::Int8 => Codec::Int8,
        });
        let has_failed = crate::endings::open_attempt_outcome(job) == Some(State::Failed);
        Self {
            folder,
            codec,
            base: job.training.base.clone(),
            outer: sgd.outer,
            has_failed,
            counted: job.training.counted.len(),
        }
    }

    /// Returns the files of the model after `round`. Round 0 stands for the initial weights.
    pub fn after(&self, round: u32) -> ModelFiles {
        let weights = match &self.base {
            Some(base) if round == 0 => self.of(base.supplier, "initial"),
            _ => self.folder.join(format!("model-{round}.safetensors")),
        };
        let beside = |name| self.folder.join(format!("{name}-{round}.safetensors"));
        let [residual, momentum, update] = ["residual", "momentum", "update"].map(beside);
        ModelFiles { weights, residual, momentum, update }
    }

    /// Returns the path of a file that comes from, or is meant for, one member.
    pub fn of(&self, member: MemberId, purpose: &str) -> PathBuf {
        self.folder.join(format!("{purpose}-{}.safetensors", member.index))
    }

    pub fn frozen(&self) -> Option<PathBuf> {
        self.base
            .as_ref()
            .filter(|base| !base.held.is_empty())
            .map(|base| self.of(base.supplier, "frozen"))
    }

    /// Returns the names of the tensors that a result holds only if some worker has changed them.
    pub fn frozen_names(&self) -> BTreeSet<String> {
        self.base.iter().flat_map(|base| base.frozen.keys().cloned()).collect()
    }

    /// Returns whether the last committed model is one worker's result, apart from rounding.
    pub fn is_one_result(&self) -> bool {
        self.counted == 1 && self.outer.is_none()
    }

    pub fn frozen_bytes(&self) -> u64 {
        self.base.as_ref().map_or(0, |base| base.frozen_bytes)
    }

    pub fn average(
        &self,
        round: u32,
        results: &[(MemberId, u64)],
        steps: &BTreeMap<MemberId, u64>,
    ) -> Result<Averaged> {
        let open = |&(member, samples): &(MemberId, u64)| {
            Ok(Contribution {
                checkpoint: WeightsFile::open(&self.of(member, "result"))?,
                weight: samples as f64,
            })
        };
        let contributions = results.iter().map(open).collect::<Result<Vec<_>>>()?;
        let last_streak = self.streak(round - 1).read();
        let steps = results.iter().map(|(member, _)| steps.get(member).copied().unwrap_or(0));
        let rules = self.rules(round, steps.collect(), last_streak);
        let last = self.after(round - 1);
        let next = self.after(round);
        let advance = schedhost_rounds::advance(&last, &contributions, &rules, &next)?;
        let streak = (self.streak(round)).write(
            round,
            advance.growth,
            &self.streak(round - 1),
            &last.weights,
        )?;

        let mut warnings = Vec::new();
        if round == 1 && advance.identical {
            let text = "all workers returned the same weights; \
                        give them different data, by rnd.rank or rnd.seed";
            warnings.push(text.to_owned());
        }
        if round == 1 && growth::is_leap(advance.growth) {
            warnings.push(format!(
                "the largest weight has grown from {:.1e} to {:.1e} in the first round, as when \
                 training diverges; unless the data is on that scale, lower the learning rate",
                advance.growth.before, advance.growth.after
            ));
        }
        if let Some(streak) = streak.filter(|streak| streak.is_diverging())
            && !last_streak.is_some_and(Streak::is_diverging)
        {
            let Streak { good_round, largest_before, largest_now, .. } = streak;
            warnings.push(format!(
                "the largest weight has grown from {largest_before:.1e} after round {good_round} \
                 to {largest_now:.1e} after round {round}, as when training diverges. If that goes \
                 on, the model of round {good_round} is kept: as the job's model if the job fails, \
                 and otherwise beside it as {}",
                good_model_name(good_round)
            ));
        }
        let left_out = advance.left_out.into_iter().map(|(index, why)| (results[index].0, why));
        Ok(Averaged { left_out: left_out.collect(), warnings })
    }

    fn rules(&self, round: u32, steps: Vec<u64>, last_streak: Option<Streak>) -> RoundOptions {
        let buffers = self.base.as_ref().map(|base| base.buffers.clone()).unwrap_or_default();
        let frozen = FrozenTensors { names: self.frozen_names(), initial: self.frozen() };
        // A frozen tensor that changes, such as an EMA teacher, follows no gradient either.
        let outer = (self.outer).map(|OuterStep { rate, momentum }| Nesterov {
            rate,
            momentum,
            buffers: &buffers | &frozen.names,
        });
        let divergence = DivergenceCheck {
            steps,
            buffers,
            is_first_round: round == 1,
            largest_before_growth: last_streak.map(|streak| streak.largest_before),
        };
        RoundOptions { outer, codec: self.codec, frozen, divergence: Some(divergence) }
    }

    fn streak(&self, round: u32) -> StreakFiles {
        StreakFiles::new(&self.folder, round)
    }

    pub fn remove(&self, round: u32) {
        let ModelFiles { weights, residual, momentum, update } = self.after(round);
        for file in [weights, residual, momentum, update] {
            fs::remove_file(file).ok();
        }
        self.streak(round).remove();
    }

    /// Writes the model after `round`, with the frozen tensors, as one file. If training was
    /// diverging, the last good model is written in its place for a job that has failed, and
    /// beside it for any other.
    pub fn save(&self, round: u32, path: &Path) -> Result<()> {
        let files = self.streak(round);
        if let Some(streak) = files.read().filter(|streak| streak.is_diverging()) {
            if self.has_failed {
                return self.save_weights(files.good_weights, path);
            }
            let beside = path.with_file_name(good_model_name(streak.good_round));
            self.save_weights(files.good_weights, &beside)?;
        }
        self.save_weights(self.after(round).weights, path)
    }

    fn save_weights(&self, weights: PathBuf, path: &Path) -> Result<()> {
        let parts = [weights].into_iter().chain(self.frozen());
        let parts = parts.map(|part| WeightsFile::open(&part)).collect::<Result<Vec<_>, _>>()?;
        schedhost_rounds::combine(&parts, path).context("saving the model failed")
    }
}

fn good_model_name(round: u32) -> String {
    format!("model-round-{round}.safetensors")
}
