//! One pass that merges matching checkpoints, each tensor by its rule.

use std::cmp::Reverse;

use safetensors::Dtype;

use crate::checkpoint::WeightsFile;
use crate::difference::Update;
use crate::divergence::{Measurement, Measurements, largest};
use crate::error::{Error, Problem};
use crate::mean::mean;
use crate::outer::Momenta;
use crate::output::{Output, Sink};
use crate::residual::Residuals;
use crate::tensor::{Chunk, Rule, StoredTensor, Wide};

/// One input of an average.
#[derive(Debug)]
pub struct Contribution {
    pub checkpoint: WeightsFile,
    /// Relative to the other inputs' weights; in a round, the number of samples.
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
pub(crate) enum Stop {
    /// These inputs, at least one and in order, cannot be part of the average.
    Refused(Vec<(usize, Error)>),
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// One tensor as each input has it.
pub(crate) struct Copies<'a> {
    pub tensors: Vec<&'a StoredTensor>,
    /// The inputs' weights, scaled to sum to one.
    pub shares: &'a [f64],
    /// The index of the largest share.
    pub heaviest: usize,
    /// The tensor as it was before the round.
    pub base: Option<&'a StoredTensor>,
}

/// What a round writes beside the weights.
#[derive(Default)]
pub(crate) struct History<'a> {
    pub residuals: Option<Residuals<'a>>,
    pub momenta: Option<Momenta<'a>>,
    pub update: Option<Update<'a>>,
}

/// Fills `output`, which has the tensors of `layout`. Some input's weight must be above zero.
///
/// A tensor is merged from the inputs that have it. Those that `base` has too are measured.
pub(crate) fn merge(
    inputs: &[&Contribution],
    layout: &WeightsFile,
    base: Option<&WeightsFile>,
    output: &Output,
    history: &History,
) -> Result<Measurements, Stop> {
    let mut tensors = Vec::from_iter(&layout.tensors);
    // Floats go first, so that an input that has diverged gets no vote on the integers.
    tensors.sort_by_key(|(_, tensor)| tensor.rule != Rule::Mean);

    let mut measurements = Measurements::new();
    for (name, _) in tensors {
        let (indices, holders): (Vec<usize>, Vec<&Contribution>) = (inputs.iter().copied())
            .enumerate()
            .filter(|(_, input)| input.checkpoint.tensors.contains_key(name))
            .unzip();
        let (shares, heaviest) = shares(&holders);
        let copies = Copies {
            tensors: holders.iter().map(|input| &input.checkpoint.tensors[name]).collect(),
            shares: &shares,
            heaviest,
            base: base.and_then(|base| base.tensors.get(name)),
        };
        match merge_tensor(&copies, output.tensor(name), history) {
            Ok(Some(measurement)) => drop(measurements.insert(name.clone(), measurement)),
            Ok(None) => {}
            Err(Stop::Refused(refused)) => {
                let refused = refused.into_iter().map(|(at, error)| (indices[at], error));
                return Err(Stop::Refused(refused.collect()));
            }
            Err(failure) => return Err(failure),
        }
    }
    Ok(measurements)
}

fn merge_tensor(
    copies: &Copies,
    sink: Sink,
    history: &History,
) -> Result<Option<Measurement>, Stop> {
    let tensor = copies.tensors[0];
    match tensor.rule {
        Rule::Mean if tensor.dtype == Dtype::F64 => {
            return write_mean::<f64>(copies, sink, history);
        }
        Rule::Mean => return write_mean::<f32>(copies, sink, history),
        Rule::Maximum => sink.copy(maximum(copies)?)?,
        Rule::Agreement => sink.copy(agreed(copies)?)?,
    }
    Ok(None)
}

fn shares(inputs: &[&Contribution]) -> (Vec<f64>, usize) {
    let weight = |index: usize| inputs[index].weight;
    let heaviest = (0..inputs.len()).fold(0, |a, b| if weight(b) > weight(a) { b } else { a });
    // Dividing by the largest first keeps the total finite.
    let relative = inputs.iter().map(|input| input.weight / weight(heaviest));
    let total: f64 = relative.clone().sum();
    (relative.map(|weight| weight / total).collect(), heaviest)
}

fn write_mean<W: Wide>(
    copies: &Copies,
    mut sink: Sink,
    history: &History,
) -> Result<Option<Measurement>, Stop> {
    let (tensor, History { residuals, momenta, update }) = (copies.tensors[0], history);
    let (mut residual, mut momentum, mut packer) = (None, None, None);
    if let Some(base) = copies.base {
        residual = residuals.as_ref().map_or(Ok(None), |it| it.of(base))?;
        momentum = momenta.as_ref().map_or(Ok(None), |it| it.of(base))?;
        packer = update.as_ref().and_then(|it| it.packer(base));
    }
    let mut measurement =
        Measurement { changes: vec![0.0; copies.tensors.len()], ..Measurement::default() };
    for chunk in tensor.chunks() {
        let mut values = match copies.base {
            Some(base) => measured_mean(copies, chunk, &W::read(base, chunk)?, &mut measurement)?,
            None => mean::<W>(copies, chunk, |_, _| {})?,
        };
        if let Some(momentum) = &mut momentum {
            values = momentum.step(chunk, values)?;
        }
        match &mut residual {
            Some(residual) => residual.carry(chunk, values, packer.as_mut(), &mut sink)?,
            None => _ = W::write(values, tensor.dtype, &mut sink)?,
        }
    }
    Ok(copies.base.map(|_| measurement))
}

/// The mean of a chunk whose values were `before`, which is also added to `measurement`.
fn measured_mean<W: Wide>(
    copies: &Copies,
    chunk: Chunk,
    before: &[W],
    measurement: &mut Measurement,
) -> Result<Vec<W>, Stop> {
    let after = mean::<W>(copies, chunk, |index, values| {
        let change = &mut measurement.changes[index];
        *change = change.max(W::largest_difference(values, before));
    })?;
    measurement.largest.before = measurement.largest.before.max(largest(before));
    measurement.largest.after = measurement.largest.after.max(largest(&after));
    Ok(after)
}

/// The highest counter among the inputs that have any weight.
fn maximum<'a>(copies: &Copies<'a>) -> Result<&'a StoredTensor, Error> {
    let mut highest = (i128::MIN, copies.tensors[copies.heaviest]);
    for (&tensor, &share) in copies.tensors.iter().zip(copies.shares) {
        let count = tensor.read_counter()?;
        if share > 0.0 && count > highest.0 {
            highest = (count, tensor);
        }
    }
    Ok(highest.1)
}

/// The value that all copies have. Where they differ, refuses all but those with the most common
/// value; a tie goes to the value of the base, and then to the earliest.
fn agreed<'a>(copies: &Copies<'a>) -> Result<&'a StoredTensor, Stop> {
    let tensors = &copies.tensors;
    let mut parties: Vec<Vec<usize>> = Vec::new();
    'copies: for (index, tensor) in tensors.iter().enumerate() {
        for party in &mut parties {
            if tensor.same_as(tensors[party[0]])? {
                party.push(index);
                continue 'copies;
            }
        }
        parties.push(vec![index]);
    }
    if parties.len() == 1 {
        return Ok(tensors[0]);
    }

    let mut ranking = Vec::new();
    for party in parties {
        let unchanged = copies.base.map_or(Ok(false), |base| base.same_as(tensors[party[0]]))?;
        ranking.push((Reverse(party.len()), !unchanged, party));
    }
    ranking.sort();
    let (_, _, winners) = &ranking[0];
    let losers = (0..tensors.len()).filter(|index| !winners.contains(index));
    Err(Stop::Refused(losers.map(|it| (it, tensors[it].error(Problem::Disagrees))).collect()))
}
