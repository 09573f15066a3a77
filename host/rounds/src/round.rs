//! Computes a job's next model from the workers' results of one round.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::codec::Codec;
use crate::contribution::Contribution;
use crate::difference::Update;
use crate::divergence::{DivergenceCheck, Effort, Growth};
use crate::error::{Error, MergeError, Problem};
use crate::frozen::FrozenTensors;
use crate::merge::{SideOutputs, merge};
use crate::outer::{Momenta, Nesterov};
use crate::output::Output;
use crate::residual::Residuals;
use crate::tensor::MergeRule;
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

/// Averages one round's results into `next`, leaving out the bad ones. The caller need not check
/// the results first.
///
/// A result is left out if it does not match `base` or has no weight, if it holds NaN or an
/// infinity that `base` lacks, if it has diverged, or if it is outvoted on an integer or boolean
/// tensor other than a counter. An error is never the fault of a result.
///
/// The weights keep the metadata of `base`.
pub fn advance(
    base: &ModelFiles,
    results: &[Contribution],
    rules: &RoundOptions,
    next: &ModelFiles,
) -> Result<RoundOutcome, Error> {
    let model = WeightsFile::open(&base.weights)?;
    let results = Vec::from_iter(results.iter().map(|Contribution { checkpoint, weight }| {
        let applied = rules.codec.map(|codec| checkpoint.applied_to(&model, codec));
        Contribution { checkpoint: applied.unwrap_or_else(|| checkpoint.clone()), weight: *weight }
    }));
    let initial = rules.frozen.open_if_needed(&model, &results)?;

    let mut left_out = BTreeMap::new();
    // These are the layouts that a frozen tensor must have, as far as they are known.
    let mut known = initial.clone().unwrap_or_else(|| model.clone());
    for (index, result) in results.iter().enumerate() {
        match check_weight_and_layout(result, &model, &known, &rules.frozen.names) {
            Ok(()) => known.add_missing(&result.checkpoint, |_| true),
            Err(error) => {
                left_out.insert(index, error.problem());
            }
        }
    }

    // Bad results are rare, so they get no pass of their own. The averaging pass finds them, and is
    // then repeated without them.
    let (accepted, growth) = loop {
        let (indices, accepted): (Vec<_>, Vec<_>) =
            results.iter().enumerate().filter(|(index, _)| !left_out.contains_key(index)).unzip();
        if accepted.is_empty() {
            break (accepted, Growth::default());
        }
        let pass = AveragingPass::new(&model, initial.as_ref(), &accepted, &indices);
        match pass.run(base, rules, next) {
            Ok(growth) => break (accepted, growth),
            Err(MergeError::Refused(refused)) => {
                left_out.extend(
                    refused.iter().map(|(position, error)| (indices[*position], error.problem())),
                );
            }
            Err(MergeError::Failed(error)) => return Err(error),
        }
    };
    Ok(RoundOutcome {
        left_out: left_out.into_iter().collect(),
        averaged: accepted.len(),
        identical: all_identical(&accepted)?,
        growth,
    })
}

/// One attempt to average the results that have not been left out so far.
struct AveragingPass<'a> {
    results: Vec<Contribution>,
    /// The index of each of `results` among all the round's results.
    indices: &'a [usize],
    /// The model before the round, with the initial values of frozen tensors that have changed.
    before: WeightsFile,
    /// The tensors of the model after the round.
    layout: WeightsFile,
}

impl<'a> AveragingPass<'a> {
    fn new(
        model: &WeightsFile,
        initial: Option<&WeightsFile>,
        results: &[&Contribution],
        indices: &'a [usize],
    ) -> Self {
        let mut layout = model.clone();
        for result in results {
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
        let results = results.iter().map(|result| Contribution {
            checkpoint: completed(&result.checkpoint),
            weight: result.weight,
        });
        Self { results: results.collect(), indices, before: completed(model), layout }
    }

    /// Writes `next`, unless a result is refused.
    fn run(
        &self,
        base: &ModelFiles,
        rules: &RoundOptions,
        next: &ModelFiles,
    ) -> Result<Growth, MergeError> {
        let RoundOptions { outer, codec, divergence, .. } = rules;
        let before = &self.before;
        let results = Vec::from_iter(&self.results);
        let weights = Output::like(&self.layout, &next.weights)?;
        let side_outputs = SideOutputs {
            residuals: Residuals::open(before, codec.is_some(), &base.residual, &next.residual)?,
            momenta: (outer.as_ref())
                .map(|rule| Momenta::open(rule, before, &base.momentum, &next.momentum))
                .transpose()?,
            update: (codec.map(|codec| Update::open(codec, &self.layout, &results, &next.update)))
                .transpose()?,
        };
        let measurements = merge(&results, &self.layout, Some(before), &weights, &side_outputs)?;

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

        if let Some(residuals) = side_outputs.residuals {
            residuals.files.commit()?;
        }
        if let Some(momenta) = side_outputs.momenta {
            momenta.files.commit()?;
        }
        weights.commit()?;
        if let Some(update) = side_outputs.update {
            update.commit(&WeightsFile::open(&next.weights)?)?;
        }
        Ok(growth)
    }

    fn efforts(&self, check: &DivergenceCheck) -> Vec<Effort> {
        let effort = |(result, &index): (&Contribution, &usize)| Effort {
            steps: check.steps.get(index).copied().unwrap_or(0),
            samples: result.weight,
        };
        self.results.iter().zip(self.indices).map(effort).collect()
    }
}

/// Checks a result's weight in the average and its tensor layouts, without reading any values.
fn check_weight_and_layout(
    result: &Contribution,
    model: &WeightsFile,
    known: &WeightsFile,
    frozen: &BTreeSet<String>,
) -> Result<(), Error> {
    result.check_weight()?;
    if result.weight == 0.0 {
        return Err(result.checkpoint.error(Problem::NoSamples));
    }
    result.checkpoint.check_result(model, frozen)?;
    result.checkpoint.check_common_tensors(known)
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
