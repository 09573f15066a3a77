use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::checkpoint::WeightsFile;
use crate::codec::Codec;
use crate::difference::Update;
use crate::divergence::{DivergenceCheck, Effort, Growth};
use crate::error::{Error, Problem};
use crate::merge::{Contribution, History, Stop, merge};
use crate::outer::{Momenta, Nesterov};
use crate::output::Output;
use crate::residual::Residuals;
use crate::tensor::Rule;
use crate::thawed::FrozenTensors;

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
    /// A result may hold any of these, which then becomes part of the model.
    pub frozen: FrozenTensors,
    pub divergence: Option<DivergenceCheck>,
}

/// What became of a round's results.
#[derive(Debug, Clone, PartialEq)]
pub struct Advance {
    /// The index of each result that was left out, in order, and why. No reason holds a path.
    pub left_out: Vec<(usize, String)>,
    /// The number of results in the average. At zero, nothing was written.
    pub averaged: usize,
    /// Two or more results were averaged and their float tensors are all the same, which means
    /// that the workers saw the same data.
    pub identical: bool,
    /// It is measured only with a [`DivergenceCheck`].
    pub growth: Growth,
}

/// Averages one round's results into `next`, leaving out the bad ones. They need no prior check.
///
/// A result is left out if it does not match `base` or has no weight, if it holds NaN or an
/// infinity that `base` lacks, if it has diverged, or if it is outvoted on an integer or boolean
/// tensor other than a counter. An error is never the fault of a result.
///
/// The weights keep the metadata of `base`.
pub fn advance(
    base: &Model,
    results: &[Contribution],
    rules: &Rules,
    next: &Model,
) -> Result<Advance, Error> {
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
        match admit(result, &model, &known, &rules.frozen.names) {
            Ok(()) => known.add_missing(&result.checkpoint, |_| true),
            Err(error) => drop(left_out.insert(index, error.problem())),
        }
    }

    // Bad results are rare, so the pass that averages finds them, and starts over without them.
    let (accepted, growth) = loop {
        let (indices, accepted): (Vec<_>, Vec<_>) =
            results.iter().enumerate().filter(|(index, _)| !left_out.contains_key(index)).unzip();
        if accepted.is_empty() {
            break (accepted, Growth::default());
        }
        let pass = Pass::new(&model, initial.as_ref(), &accepted, &indices);
        match pass.run(base, rules, next) {
            Ok(growth) => break (accepted, growth),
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
        growth,
    })
}

/// One attempt to average the results that have not been left out so far.
struct Pass<'a> {
    results: Vec<Contribution>,
    /// The place of each among all the round's results.
    indices: &'a [usize],
    /// The model before the round, with the initial values of frozen tensors that have changed.
    before: WeightsFile,
    /// The tensors of the model after the round.
    layout: WeightsFile,
}

impl<'a> Pass<'a> {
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

    /// Writes `next`, unless it refuses a result.
    fn run(&self, base: &Model, rules: &Rules, next: &Model) -> Result<Growth, Stop> {
        let Rules { outer, codec, divergence, .. } = rules;
        let before = &self.before;
        let results = Vec::from_iter(&self.results);
        let weights = Output::like(&self.layout, &next.weights)?;
        let history = History {
            residuals: Residuals::open(before, codec.is_some(), &base.residual, &next.residual)?,
            momenta: (outer.as_ref())
                .map(|rule| Momenta::open(rule, before, &base.momentum, &next.momentum))
                .transpose()?,
            update: (codec.map(|codec| Update::open(codec, &self.layout, &results, &next.update)))
                .transpose()?,
        };
        let measurements = merge(&results, &self.layout, Some(before), &weights, &history)?;

        let mut growth = Growth::default();
        if let Some(check) = divergence {
            let diverged = check.judge(&measurements, &self.efforts(check));
            if !diverged.is_empty() {
                let errors = (diverged.into_iter())
                    .map(|(at, problem)| (at, results[at].checkpoint.error(problem)));
                return Err(Stop::Refused(errors.collect()));
            }
            growth = check.growth(&measurements);
        }

        history.residuals.map_or(Ok(()), |it| it.files.commit())?;
        history.momenta.map_or(Ok(()), |it| it.files.commit())?;
        weights.commit()?;
        if let Some(update) = history.update {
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

fn admit(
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

fn identical(results: &[&Contribution]) -> Result<bool, Error> {
    let [first, others @ ..] = results else { return Ok(false) };
    let mut compared = false;
    for (name, tensor) in first.checkpoint.tensors.iter().filter(|(_, it)| it.rule == Rule::Mean) {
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
