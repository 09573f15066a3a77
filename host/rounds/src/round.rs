//! Computes a job's next model from the workers' results of one round.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schedhost_codec::Codec;

use crate::contribution::Contribution;
use crate::difference::Update;
use crate::divergence::{DivergenceCheck, Effort, Growth};
use crate::error::{Error, MergeError, Problem};
use crate::frozen::FrozenTensors;
use crate::growing::GrowingFile;
use crate::merge::merge;
use crate::outer::{Momenta, Nesterov};
use crate::output::{Output, flush_during, put_in_place};
use crate::residual::Residuals;
use crate::tensor::MergeRule;
use crate::tensor_merge::SideOutputs;
use crate::weights_file::WeightsFile;

/// The files of a job's model as of one round.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ModelFiles {
    /// The weights that the workers load.
    pub weights: PathBuf,
    /// The rounding error that half precision and compression left in the weights. The file does
    /// not exist before the first round, or for a model that uses neither.
    pub residual: PathBuf,
    /// The momentum of the outer step. The file does not exist before the first round, or for a job
    /// without an outer step.
    pub momentum: PathBuf,
    /// The differences from the last round's weights to these. The file exists only with
    /// compression.
    pub update: PathBuf,
}

/// The ways in which a job's rounds differ from a plain mean of whole models.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RoundOptions {
    pub outer: Option<Nesterov>,
    /// If there is a codec, the results are files of differences from the base model.
    pub codec: Option<Codec>,
    /// A result may contain any of these tensors, which then becomes part of the model.
    pub frozen: FrozenTensors,
    pub divergence: Option<DivergenceCheck>,
}

/// The outcome of averaging a round's results.
#[derive(Debug, Clone, PartialEq)]
pub struct RoundOutcome {
    /// The index of each result that was left out, in order, with the reason. No reason contains a
    /// path.
    pub left_out: Vec<(usize, String)>,
    /// The number of results in the average. If it is zero, nothing was written.
    pub averaged: usize,
    /// Whether two or more results were averaged and their float tensors are all the same, which
    /// means that the workers saw the same data.
    pub identical: bool,
    /// The growth of the weights, which is measured only if there is a [`DivergenceCheck`].
    pub growth: Growth,
}

/// A round whose files are written and flushed, but do not have their names yet.
#[must_use]
pub struct PendingRound {
    outcome: RoundOutcome,
    files: Vec<Output>,
}

impl PendingRound {
    pub fn commit(self) -> Result<RoundOutcome, Error> {
        put_in_place(self.files)?;
        Ok(self.outcome)
    }
}

/// Averages one round's results for `next`, leaving out the bad ones. The caller need not check
/// the results first.
///
/// A result is left out if it does not match `base` or has no weight, if it holds NaN or an
/// infinity that `base` lacks, if it has diverged, or if it is outvoted on an integer or boolean
/// tensor other than a counter. An error is never the fault of a result.
///
/// The weights keep the metadata of `base`.
///
/// `on_start` is given the file that the workers need, which is the update or else the weights, as
/// soon as that is begun. If a result is then left out, that file is abandoned for another.
pub fn advance(
    base: &ModelFiles,
    results: &[Contribution],
    rules: &RoundOptions,
    next: &ModelFiles,
    mut on_start: impl FnMut(GrowingFile),
) -> Result<PendingRound, Error> {
    let model = WeightsFile::open(&base.weights)?;
    let initial = rules.frozen.open_if_needed(results)?;

    let mut left_out = BTreeMap::new();
    let mut accepted = Vec::new();
    // These are the layouts that a frozen tensor must have, as far as they are known.
    let mut known = initial.clone().unwrap_or_else(|| model.clone());
    for (index, result) in results.iter().enumerate() {
        match check(result, &model, &known, rules) {
            Ok(result) => {
                known.add_missing(&result.checkpoint, |_| true);
                accepted.push((index, result));
            }
            Err(error) => {
                left_out.insert(index, error.problem());
            }
        }
    }

    // Bad results are rare, so they get no pass of their own. The averaging pass finds them, and is
    // then repeated without them.
    let (files, growth) = loop {
        if accepted.is_empty() {
            break Default::default();
        }
        let pass = AveragingPass::new(&model, initial.as_ref(), &accepted);
        match pass.run(base, rules, next, &mut on_start) {
            Ok(written) => break written,
            Err(MergeError::Refused(refused)) => {
                for (position, error) in refused {
                    left_out.insert(accepted[position].0, error.problem());
                }
                accepted.retain(|(index, _)| !left_out.contains_key(index));
            }
            Err(MergeError::Failed(error)) => return Err(error),
        }
    };
    let outcome = RoundOutcome {
        left_out: left_out.into_iter().collect(),
        averaged: accepted.len(),
        identical: all_identical(&Vec::from_iter(accepted.iter().map(|(_, result)| result)))?,
        growth,
    };
    Ok(PendingRound { outcome, files })
}

/// One attempt to average the results that have not been left out so far.
struct AveragingPass<'a> {
    results: Vec<Contribution>,
    /// The index of each of `results` among all the round's results.
    indices: Vec<usize>,
    /// The model that the workers hold.
    model: &'a WeightsFile,
    /// The model before the round, with the initial values of frozen tensors that have changed.
    before: WeightsFile,
    /// The tensors of the model after the round.
    layout: WeightsFile,
}

impl<'a> AveragingPass<'a> {
    fn new(
        model: &'a WeightsFile,
        initial: Option<&WeightsFile>,
        results: &[(usize, Contribution)],
    ) -> Self {
        let mut layout = model.clone();
        for (_, result) in results {
            layout.add_missing(&result.checkpoint, |_| true);
        }
        // A worker that has not changed a frozen tensor still holds its initial value.
        let completed = |checkpoint: &WeightsFile| {
            let mut completed = checkpoint.clone();
            if let Some(initial) = initial {
                completed.add_missing(initial, |name| layout.tensors.contains_key(name));
            }
            completed
        };
        let indices = results.iter().map(|&(index, _)| index).collect();
        let results = results.iter().map(|(_, result)| Contribution {
            checkpoint: completed(&result.checkpoint),
            weight: result.weight,
        });
        Self { results: results.collect(), indices, model, before: completed(model), layout }
    }

    /// Writes and flushes the files for `next`, unless a result is refused.
    fn run(
        &self,
        base: &ModelFiles,
        rules: &RoundOptions,
        next: &ModelFiles,
        on_start: impl FnOnce(GrowingFile),
    ) -> Result<(Vec<Output>, Growth), MergeError> {
        let RoundOptions { outer, codec, divergence, .. } = rules;
        let before = &self.before;
        let results = Vec::from_iter(&self.results);
        let weights = Output::like(&self.layout, &next.weights)?;
        let side_outputs = SideOutputs {
            residuals: Residuals::open(before, codec.is_some(), &base.residual, &next.residual)?,
            momenta: (outer.as_ref())
                .map(|rule| Momenta::open(rule, before, &base.momentum, &next.momentum))
                .transpose()?,
            update: (codec.map(|codec| {
                Update::open(codec, self.model, &self.layout, &results, &next.update)
            }))
            .transpose()?,
        };
        on_start(side_outputs.update.as_ref().map_or(&weights, |update| &update.file).follow()?);
        let fill = || merge(&results, &self.layout, Some(before), &weights, &side_outputs);
        let measurements = flush_during(&weights, &side_outputs.files(), fill)??;

        let mut growth = Growth::default();
        if let Some(check) = divergence {
            let diverged = check.find_diverged(&measurements, &self.efforts(check));
            if !diverged.is_empty() {
                let errors = (diverged.into_iter()).map(|(position, problem)| {
                    (position, results[position].checkpoint.error(problem))
                });
                return Err(MergeError::Refused(errors.collect()));
            }
            growth = check.growth(&measurements);
        }

        let mut files = side_outputs.into_files();
        files.push(weights);
        files.iter().try_for_each(Output::flush)?;
        Ok((files, growth))
    }

    fn efforts(&self, check: &DivergenceCheck) -> Vec<Effort> {
        let effort = |(result, &index): (&Contribution, &usize)| Effort {
            steps: check.steps.get(index).copied().unwrap_or(0),
            samples: result.weight,
        };
        self.results.iter().zip(&self.indices).map(effort).collect()
    }
}

/// Checks a result's weight in the average and its tensor layouts, without reading any values.
/// Returns the result as a whole model.
fn check(
    result: &Contribution,
    model: &WeightsFile,
    known: &WeightsFile,
    rules: &RoundOptions,
) -> Result<Contribution, Error> {
    result.check_weight()?;
    if result.weight == 0.0 {
        return Err(result.checkpoint.error(Problem::NoSamples));
    }
    let checkpoint = result.checkpoint.as_result(model, rules.codec, &rules.frozen.names)?;
    checkpoint.check_common_tensors(known)?;
    Ok(Contribution { checkpoint, weight: result.weight })
}

/// Returns whether there are two or more results and their float tensors are all the same.
fn all_identical(results: &[&Contribution]) -> Result<bool, Error> {
    let [first, others @ ..] = results else { return Ok(false) };
    let mut compared = false;
    for (name, tensor) in
        first.checkpoint.tensors.iter().filter(|(_, tensor)| tensor.rule == MergeRule::Mean)
    {
        for other in others {
            let Some(theirs) = other.checkpoint.tensors.get(name) else { return Ok(false) };
            if !tensor.same_as(theirs)? {
                return Ok(false);
            }
            compared = true;
        }
    }
    Ok(compared)
}
