use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::checkpoint::Checkpoint;
use crate::codec::Codec;
use crate::difference::Update;
use crate::error::{Error, Problem};
use crate::merge::{Contribution, History, Stop, merge};
use crate::outer::{Momenta, Nesterov};
use crate::output::Output;
use crate::residual::Residuals;
use crate::tensor::Rule;

/// The files of a job's model as of one round.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Model {
    /// What the workers load.
    pub weights: PathBuf,
    /// What half precision and compression took off the weights. It does not exist before the
    /// first round, or for a model that has neither.
    pub residual: PathBuf,
    /// That of the outer step. It does not exist before the first round, or without one.
    pub momentum: PathBuf,
    /// The differences that lead here from the last round's weights. Only with compression.
    pub update: PathBuf,
}

/// How a job's rounds depart from the plain mean of whole models.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Rules {
    pub outer: Option<Nesterov>,
    /// With one, the results are files of differences from the base.
    pub codec: Option<Codec>,
}

/// What became of a round's results.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Advance {
    /// The index of each result that was left out, in order, and why. No reason holds a path.
    pub left_out: Vec<(usize, String)>,
    /// The number of results in the average. At zero, nothing was written.
    pub averaged: usize,
    /// Two or more results were averaged and their float tensors are all the same, which means
    /// that the workers saw the same data.
    pub identical: bool,
}

/// Averages one round's results into `next`, leaving out the bad ones. They need no prior check.
///
/// A result is left out if it does not match `base` or has no weight, if it holds NaN or an
/// infinity that `base` lacks, or if it is outvoted on an integer or boolean tensor other than a
/// counter. An error is never the fault of a result.
///
/// The weights keep the metadata of `base`.
pub fn advance(
    base: &Model,
    results: &[Contribution],
    Rules { outer, codec }: &Rules,
    next: &Model,
) -> Result<Advance, Error> {
    let model = Checkpoint::open(&base.weights)?;
    let results = Vec::from_iter(results.iter().map(|Contribution { checkpoint, weight }| {
        let applied = codec.map(|codec| checkpoint.applied_to(&model, codec));
        Contribution { checkpoint: applied.unwrap_or_else(|| checkpoint.clone()), weight: *weight }
    }));
    let mut left_out: BTreeMap<_, _> = results
        .iter()
        .enumerate()
        .filter_map(|(index, result)| Some((index, admit(result, &model).err()?.problem())))
        .collect();

    // Bad results are rare, so the pass that averages finds them, and starts over without them.
    let accepted = loop {
        let (indices, accepted): (Vec<_>, Vec<_>) =
            results.iter().enumerate().filter(|(index, _)| !left_out.contains_key(index)).unzip();
        if accepted.is_empty() {
            break accepted;
        }
        let weights = Output::like(&model, &next.weights)?;
        let history = History {
            residuals: Residuals::open(&model, codec.is_some(), &base.residual, &next.residual)?,
            momenta: (outer.as_ref())
                .map(|rule| Momenta::open(rule, &model, &base.momentum, &next.momentum))
                .transpose()?,
            update: (codec.map(|codec| Update::open(codec, &model, &accepted, &next.update)))
                .transpose()?,
        };
        match merge(&accepted, Some(&model), &weights, &history) {
            Ok(()) => {
                history.residuals.map_or(Ok(()), |it| it.files.commit())?;
                history.momenta.map_or(Ok(()), |it| it.files.commit())?;
                weights.commit()?;
                if let Some(update) = history.update {
                    update.commit(&Checkpoint::open(&next.weights)?)?;
                }
                break accepted;
            }
            Err(Stop::Refused(refused)) => {
                left_out.extend(refused.iter().map(|(at, error)| (indices[*at], error.problem())));
            }
            Err(Stop::Failed(error)) => return Err(error),
        }
    };
    Ok(Advance {
        left_out: left_out.into_iter().collect(),
        averaged: accepted.len(),
        identical: identical(&accepted)?,
    })
}

fn admit(result: &Contribution, model: &Checkpoint) -> Result<(), Error> {
    result.check_weight()?;
    if result.weight == 0.0 {
        return Err(result.checkpoint.error(Problem::NoSamples));
    }
    result.checkpoint.check_matches(model)
}

fn identical(results: &[&Contribution]) -> Result<bool, Error> {
    let [first, others @ ..] = results else { return Ok(false) };
    let mut compared = false;
    for (name, tensor) in first.checkpoint.tensors.iter().filter(|(_, it)| it.rule == Rule::Mean) {
        for other in others {
            if !tensor.same_as(&other.checkpoint.tensors[name])? {
                return Ok(false);
            }
            compared = true;
        }
    }
    Ok(compared)
}
