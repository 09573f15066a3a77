//! The weight files of a local-SGD job on the host.
//!
//! Each round's model has a file of its own, which is durable before the round is recorded. So
//! the record always names a whole model, and a file beyond it is simply written again.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use schedhost_core::{Base, Compression, Job, MemberId, OuterStep, State};
use schedhost_rounds::{
    Codec, Contribution, DivergenceCheck, FrozenTensors, GrowingFile, ModelFiles, Nesterov,
    PendingRound, RoundOptions, WeightsFile,
};

use super::growth::{self, Streak, StreakFiles};

#[derive(Clone)]
pub(crate) struct Models {
    pub folder: PathBuf,
    /// The file in which the job's final model is saved.
    saved: PathBuf,
    pub codec: Option<Codec>,
    base: Option<Base>,
    outer: Option<OuterStep>,
    has_failed: bool,
    /// How many results the last committed round holds.
    counted: usize,
}

/// What the average needs to know about one worker's result.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct RoundResult {
    pub member: MemberId,
    pub samples: u64,
    pub steps: u64,
}

pub(crate) struct Averaged {
    pub left_out: Vec<(MemberId, String)>,
    pub warnings: Vec<String>,
}

impl Models {
    pub fn new(folder: PathBuf, saved: PathBuf, job: &Job) -> Self {
        let sgd = job.spec.local_sgd.unwrap_or_default();
        let codec = sgd.compress.map(|compression| match compression {
            Compression::Bf16 => Codec::Bf16,
            Compression::Int8 => Codec::Int8,
            Compression::Int2 => Codec::Int2,
            Compression::Sparse => Codec::Sparse,
        });
        let has_failed = crate::endings::open_attempt_outcome(job) == Some(State::Failed);
        Self {
            folder,
            saved,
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

    /// Averages the results of `round`, and writes the next model's files without committing them.
    /// `open` opens a result, and `on_start` is given the file that the workers will need.
    pub fn average(
        &self,
        round: u32,
        results: &[RoundResult],
        open: impl Fn(MemberId, &Path) -> Result<WeightsFile, schedhost_rounds::Error>,
        on_start: impl FnMut(GrowingFile),
    ) -> Result<PendingRound> {
        let open = |&RoundResult { member, samples, .. }: &RoundResult| {
            let checkpoint = open(member, &self.of(member, "result"))?;
            Ok(Contribution { checkpoint, weight: samples as f64 })
        };
        let contributions = results.iter().map(open).collect::<Result<Vec<_>>>()?;
        let steps = results.iter().map(|result| result.steps).collect();
        let rules = self.rules(round, steps, self.streak(round - 1).read());
        let last = self.after(round - 1);
        Ok(schedhost_rounds::advance(&last, &contributions, &rules, &self.after(round), on_start)?)
    }

    /// Puts the files of a round in place. `results` are those that were averaged.
    pub fn commit(
        &self,
        round: u32,
        results: &[RoundResult],
        pending: PendingRound,
    ) -> Result<Averaged> {
        let advance = pending.commit()?;
        let last_files = self.streak(round - 1);
        let last_streak = last_files.read();
        let last_weights = self.after(round - 1).weights;
        let streak = self.streak(round).write(round, advance.growth, &last_files, &last_weights)?;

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
        let left_out =
            advance.left_out.into_iter().map(|(index, why)| (results[index].member, why));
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
        fs::remove_dir_all(selections_folder(&self.folder, round)).ok();
        self.streak(round).remove();
    }

    /// Writes the model after `round`, with the frozen tensors, as one file. If training was
    /// diverging, the last good model is written in its place for a job that has failed, and
    /// beside it for any other.
    pub fn save(&self, round: u32) -> Result<()> {
        // An extended job that ended before it began has only the model that it saved earlier.
        if self.is_only_saved(round) {
            return Ok(());
        }
        let path = &self.saved;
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

    /// Deletes the files of a job that has succeeded. The last momentum stays, because further
    /// rounds need it beside the saved model.
    pub fn remove_all(&self, round: u32) {
        let ModelFiles { weights, momentum, .. } = self.after(round);
        // The weights go first, since it is their absence that makes `restore` do its work.
        fs::remove_file(weights).ok();
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let path = entry.path();
            if path != momentum {
                fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).ok();
            }
        }
        fs::remove_dir(&self.folder).ok();
    }

    fn is_only_saved(&self, round: u32) -> bool {
        round > 0 && !self.after(round).weights.exists() && self.saved.exists()
    }

    /// Splits the saved model back into the files of `round`, if [`remove_all`](Self::remove_all)
    /// has deleted those.
    pub(super) fn restore(&self, round: u32) -> Result<()> {
        let Some(base) = self.base.as_ref().filter(|_| self.is_only_saved(round)) else {
            return Ok(());
        };
        let saved = WeightsFile::open(&self.saved)?;
        // A frozen tensor that has changed is part of the model.
        let digests = saved.digests()?.into_iter();
        let trained = digests.filter(|(name, digest)| base.frozen.get(name) != Some(digest));
        let trained = Vec::from_iter(trained.map(|(name, _)| name));
        if let Some(frozen) = self.frozen() {
            schedhost_rounds::select(&saved, &base.held, &frozen)?;
        }
        Ok(schedhost_rounds::select(&saved, &trained, &self.after(round).weights)?)
    }

    fn save_weights(&self, weights: PathBuf, path: &Path) -> Result<()> {
        let parts = [weights].into_iter().chain(self.frozen());
        let parts = parts.map(|part| WeightsFile::open(&part)).collect::<Result<Vec<_>, _>>()?;
        schedhost_rounds::combine(&parts, path).context("saving the model failed")
    }
}

/// Returns the folder for the files that hold only some of the tensors of a round's model.
pub(super) fn selections_folder(folder: &Path, round: u32) -> PathBuf {
    folder.join(format!("selections-{round}"))
}

fn good_model_name(round: u32) -> String {
    format!("model-round-{round}.safetensors")
}
