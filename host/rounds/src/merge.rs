//! Merges matching weights files in one pass, each tensor by its own rule.

use safetensors::Dtype;

use crate::contribution::Contribution;
use crate::difference::Update;
use crate::divergence::{Measurement, Measurements, largest_magnitude};
use crate::error::MergeError;
use crate::mean::mean;
use crate::outer::Momenta;
use crate::output::Output;
use crate::residual::Residuals;
use crate::sink::TensorSink;
use crate::tensor::{Accumulator, Chunk, MergeRule};
use crate::tensor_copies::TensorCopies;
use crate::weights_file::WeightsFile;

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
        let base_tensor = base.and_then(|base| base.tensors.get(name));
        let copies = TensorCopies::new(name, &inputs_with_tensor, base_tensor);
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
        MergeRule::Maximum => copies.maximum()?.copy_to(sink)?,
        MergeRule::Agreement => copies.agreed_value()?.copy_to(sink)?,
    }
    Ok(None)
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
