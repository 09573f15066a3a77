//! Merges matching weights files in one pass, each tensor by its own rule.

use std::cmp::Reverse;

use safetensors::Dtype;

use crate::difference::Update;
use crate::divergence::{Measurement, Measurements, largest_magnitude};
use crate::error::{Error, Problem};
use crate::mean::mean;
use crate::outer::Momenta;
use crate::output::{Output, TensorSink};
use crate::residual::Residuals;
use crate::tensor::{Accumulator, Chunk, MergeRule, StoredTensor};
use crate::weights_file::WeightsFile;

/// One input of an average.
#[derive(Debug)]
pub struct Contribution {
    pub checkpoint: WeightsFile,
    /// The input's weight relative to the other inputs. In a round, this is the number of samples.
    pub weight: f64,
}

impl Contribution {
    pub(crate) fn check_weight(&self) -> Result<(), Error> {
        if self.weight.is_finite() && self.weight >= 0.0 {
            Ok(())
        } else {
            Err(self.checkpoint.error(Problem::Weight(self.weight)))
        }
    }
}

/// Why a pass ended early.
pub(crate) enum MergeError {
    /// The inputs with these indices cannot be part of the average. The list is sorted and is never
    /// empty.
    Refused(Vec<(usize, Error)>),
    Failed(Error),
}

impl From<Error> for MergeError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// The inputs' copies of one tensor.
pub(crate) struct TensorCopies<'a> {
    pub tensors: Vec<&'a StoredTensor>,
    /// The inputs' weights, scaled to sum to one.
    pub shares: &'a [f64],
    /// The index of the largest share.
    pub heaviest: usize,
    /// The tensor as it was before the round.
    pub base: Option<&'a StoredTensor>,
}

/// The files that a round writes beside the weights.
#[derive(Default)]
pub(crate) struct SideOutputs<'a> {
    pub residuals: Option<Residuals<'a>>,
    pub momenta: Option<Momenta<'a>>,
    pub update: Option<Update<'a>>,
}

/// Fills `output`, which has the tensors of `layout`. Some input's weight must be above zero.
///
/// A tensor is merged from the inputs that have it. Returns measurements of the float tensors that
/// `base` has too.
pub(crate) fn merge(
    inputs: &[&Contribution],
    layout: &WeightsFile,
    base: Option<&WeightsFile>,
    output: &Output,
    side_outputs: &SideOutputs,
) -> Result<Measurements, MergeError> {
    let mut tensors = Vec::from_iter(&layout.tensors);
    // Floats go first, so that an input that has diverged gets no vote on the integers.
    tensors.sort_by_key(|(_, tensor)| tensor.rule != MergeRule::Mean);

    let mut measurements = Measurements::new();
    for (name, _) in tensors {
        let (indices, inputs_with_tensor): (Vec<usize>, Vec<&Contribution>) =
            (inputs.iter().copied())
                .enumerate()
                .filter(|(_, input)| input.checkpoint.tensors.contains_key(name))
                .unzip();
        let (shares, heaviest) = shares(&inputs_with_tensor);
        let copies = TensorCopies {
            tensors: inputs_with_tensor
                .iter()
                .map(|input| &input.checkpoint.tensors[name])
                .collect(),
            shares: &shares,
            heaviest,
            base: base.and_then(|base| base.tensors.get(name)),
        };
        match merge_tensor(&copies, output.tensor(name), side_outputs) {
            Ok(Some(measurement)) => {
                measurements.insert(name.clone(), measurement);
            }
            Ok(None) => {}
            Err(MergeError::Refused(refused)) => {
                let refused =
                    refused.into_iter().map(|(position, error)| (indices[position], error));
                return Err(MergeError::Refused(refused.collect()));
            }
            Err(failure) => return Err(failure),
        }
    }
    Ok(measurements)
}

fn merge_tensor(
    copies: &TensorCopies,
    sink: TensorSink,
    side_outputs: &SideOutputs,
) -> Result<Option<Measurement>, MergeError> {
    let tensor = copies.tensors[0];
    match tensor.rule {
        MergeRule::Mean if tensor.dtype == Dtype::F64 => {
            return write_mean::<f64>(copies, sink, side_outputs);
        }
        MergeRule::Mean => return write_mean::<f32>(copies, sink, side_outputs),
        MergeRule::Maximum => sink.copy(maximum(copies)?)?,
        MergeRule::Agreement => sink.copy(agreed_value(copies)?)?,
    }
    Ok(None)
}

/// Returns the inputs' weights scaled to sum to one, and the index of the largest.
fn shares(inputs: &[&Contribution]) -> (Vec<f64>, usize) {
    let weight = |index: usize| inputs[index].weight;
    let heaviest = (0..inputs.len()).fold(0, |a, b| if weight(b) > weight(a) { b } else { a });
    // Dividing by the largest first keeps the total finite.
    let relative = inputs.iter().map(|input| input.weight / weight(heaviest));
    let total: f64 = relative.clone().sum();
    (relative.map(|weight| weight / total).collect(), heaviest)
}

fn write_mean<A: Accumulator>(
    copies: &TensorCopies,
    mut sink: TensorSink,
    side_outputs: &SideOutputs,
) -> Result<Option<Measurement>, MergeError> {
    let tensor = copies.tensors[0];
    let SideOutputs { residuals, momenta, update } = side_outputs;
    let mut residual = None;
    let mut momentum = None;
    let mut packer = None;
    if let Some(base) = copies.base {
        if let Some(residuals) = residuals {
            residual = residuals.for_tensor(base)?;
        }
        if let Some(momenta) = momenta {
            momentum = momenta.for_tensor(base)?;
        }
        if let Some(update) = update {
            packer = update.packer(base);
        }
    }
    let mut measurement =
        Measurement { changes: vec![0.0; copies.tensors.len()], ..Measurement::default() };
    for chunk in tensor.chunks() {
        let mut values = match copies.base {
            Some(base) => measured_mean(copies, chunk, &A::read(base, chunk)?, &mut measurement)?,
            None => mean::<A>(copies, chunk, |_, _| {})?,
        };
        if let Some(momentum) = &mut momentum {
            values = momentum.step(chunk, values)?;
        }
        match &mut residual {
            Some(residual) => residual.carry(chunk, values, packer.as_mut(), &mut sink)?,
            None => {
                A::write(values, tensor.dtype, &mut sink)?;
            }
        }
    }
    Ok(copies.base.map(|_| measurement))
}

/// Returns the mean of a chunk, and records in `measurement` how it and each copy differ from the
/// values `before` the round.
fn measured_mean<A: Accumulator>(
    copies: &TensorCopies,
    chunk: Chunk,
    before: &[A],
    measurement: &mut Measurement,
) -> Result<Vec<A>, MergeError> {
    let after = mean::<A>(copies, chunk, |index, values| {
        let change = &mut measurement.changes[index];
        *change = change.max(A::largest_difference(values, before));
    })?;
    measurement.largest.before = measurement.largest.before.max(largest_magnitude(before));
    measurement.largest.after = measurement.largest.after.max(largest_magnitude(&after));
    Ok(after)
}

/// Returns the highest counter among the inputs whose weight is above zero.
fn maximum<'a>(copies: &TensorCopies<'a>) -> Result<&'a StoredTensor, Error> {
    let mut highest = (i128::MIN, copies.tensors[copies.heaviest]);
    for (&tensor, &share) in copies.tensors.iter().zip(copies.shares) {
        let count = tensor.read_counter()?;
        if share > 0.0 && count > highest.0 {
            highest = (count, tensor);
        }
    }
    Ok(highest.1)
}

/// Returns the value that all copies have. If they differ, this refuses all copies but those with
/// the most common value. A tie goes to the value of the base, and then to the earliest copy.
fn agreed_value<'a>(copies: &TensorCopies<'a>) -> Result<&'a StoredTensor, MergeError> {
    let tensors = &copies.tensors;
    let mut groups: Vec<Vec<usize>> = Vec::new();
    'copies: for (index, tensor) in tensors.iter().enumerate() {
        for group in &mut groups {
            if tensor.same_as(tensors[group[0]])? {
                group.push(index);
                continue 'copies;
            }
        }
        groups.push(vec![index]);
    }
    if groups.len() == 1 {
        return Ok(tensors[0]);
    }

    let mut ranking = Vec::new();
    for group in groups {
        let unchanged = copies.base.map_or(Ok(false), |base| base.same_as(tensors[group[0]]))?;
        ranking.push((Reverse(group.len()), !unchanged, group));
    }
    ranking.sort();
    let (_, _, winners) = &ranking[0];
    let losers = (0..tensors.len()).filter(|index| !winners.contains(index));
    Err(MergeError::Refused(
        losers.map(|index| (index, tensors[index].error(Problem::Disagrees))).collect(),
    ))
}
