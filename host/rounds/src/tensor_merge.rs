//! Merges the inputs' copies of one tensor, and writes the outcome to each file that needs it.

use safetensors::Dtype;

use crate::contribution::Contribution;
use crate::difference::{Update, UpdateSink};
use crate::divergence::{Growth, Measurement};
use crate::error::{Error, MergeError};
use crate::mean::{mean, mean_difference};
use crate::outer::{Momenta, Momentum};
use crate::output::Output;
use crate::residual::{Residual, Residuals};
use crate::sink::TensorSink;
use crate::tensor::{Accumulator, Chunk, MergeRule, StoredTensor};
use crate::tensor_copies::TensorCopies;

/// The files that a round writes beside the weights.
#[derive(Default)]
pub(crate) struct SideOutputs<'a> {
    pub residuals: Option<Residuals>,
    pub momenta: Option<Momenta<'a>>,
    pub update: Option<Update>,
}

impl SideOutputs<'_> {
    pub fn files(&self) -> Vec<&Output> {
        let residuals = self.residuals.as_ref().map(|residuals| &residuals.files.next);
        let momenta = self.momenta.as_ref().map(|momenta| &momenta.files.next);
        [residuals, momenta, self.update.as_ref().map(|update| &update.file)]
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn into_files(self) -> Vec<Output> {
        let residuals = self.residuals.map(|residuals| residuals.files.next);
        let momenta = self.momenta.map(|momenta| momenta.files.next);
        [residuals, momenta, self.update.map(|update| update.file)].into_iter().flatten().collect()
    }
}

pub(crate) struct TensorMerge<'a> {
    pub name: &'a str,
    copies: TensorCopies<'a>,
    /// The index of each copy's input among all the inputs.
    indices: Vec<usize>,
    weights: TensorSink<'a>,
    momentum: Option<Momentum<'a>>,
    residual: Option<Residual<'a>>,
    update: Option<UpdateSink<'a>>,
    needs_checksum: bool,
}

pub(crate) struct MergedPart {
    /// This is present for floats that the base model has too.
    pub measurement: Option<Measurement>,
    /// The checksum of the written bytes, if there is an update.
    pub checksum: Option<crc32fast::Hasher>,
}

impl<'a> TensorMerge<'a> {
    pub fn new(
        name: &'a str,
        inputs: &[&'a Contribution],
        base: Option<&'a StoredTensor>,
        weights: TensorSink<'a>,
        SideOutputs { residuals, momenta, update }: &'a SideOutputs,
    ) -> Result<Self, Error> {
        let (indices, inputs_with_tensor): (Vec<usize>, Vec<&Contribution>) =
            (inputs.iter().copied())
                .enumerate()
                .filter(|(_, input)| input.checkpoint.tensors.contains_key(name))
                .unzip();
        let momentum = momenta.as_ref().zip(base).map(|(all, base)| all.for_tensor(base));
        let residual = residuals.as_ref().zip(base).map(|(all, base)| all.for_tensor(base));
        Ok(Self {
            name,
            copies: TensorCopies::new(name, &inputs_with_tensor, base),
            indices,
            weights,
            momentum: momentum.transpose()?.flatten(),
            residual: residual.transpose()?.flatten(),
            update: update.as_ref().and_then(|update| update.for_tensor(name)),
            needs_checksum: update.is_some(),
        })
    }

    /// Returns a copy of the tensor, for its dtype, shape and rule.
    pub fn layout(&self) -> &StoredTensor {
        self.copies.tensors[0]
    }

    /// Merges a tensor that cannot be averaged.
    pub fn write_chosen_copy(&self) -> Result<MergedPart, MergeError> {
        let chosen = match self.layout().rule {
            MergeRule::Maximum => self.copies.maximum()?,
            _ => self.copies.agreed_value().map_err(|error| self.among_all_inputs(error))?,
        };
        let mut checksum = self.needs_checksum.then(crc32fast::Hasher::new);
        for chunk in chosen.chunks() {
            self.write(chunk, &chosen.read(chunk)?, checksum.as_mut())?;
        }
        Ok(MergedPart { measurement: None, checksum })
    }

    pub fn write_mean(&self, chunk: Chunk) -> Result<MergedPart, MergeError> {
        let merged = match self.layout().dtype {
            Dtype::F64 => self.write_mean_as::<f64>(chunk),
            _ => self.write_mean_as::<f32>(chunk),
        };
        merged.map_err(|error| self.among_all_inputs(error))
    }

    fn write_mean_as<A: Accumulator>(&self, chunk: Chunk) -> Result<MergedPart, MergeError> {
        let (values, measurement) = match self.copies.base {
            Some(base) => {
                let before = A::read(base, chunk)?;
                let (mean, measurement) = self.measured_mean(chunk, &before)?;
                (self.next_weights(chunk, before, mean)?, Some(measurement))
            }
            None => (mean::<A>(&self.copies, chunk, |_, _| {})?, None),
        };
        let mut checksum = self.needs_checksum.then(crc32fast::Hasher::new);
        self.write(chunk, &A::encode(&values, self.layout().dtype), checksum.as_mut())?;
        Ok(MergedPart { measurement, checksum })
    }

    /// Returns the mean of a chunk, and how it and each copy differ from the values `before` the
    /// round.
    fn measured_mean<A: Accumulator>(
        &self,
        chunk: Chunk,
        before: &[A],
    ) -> Result<(Vec<A>, Measurement), MergeError> {
        let copies = &self.copies;
        let mut changes = vec![0.0; copies.tensors.len()];
        let after = match mean_difference(copies, chunk, &mut changes)? {
            Some(difference) => {
                let mut after = before.to_vec();
                A::apply(&mut after, &difference, self.layout().dtype);
                after
            }
            None => mean::<A>(copies, chunk, |index, values| {
                changes[index] = A::largest_difference(values, before);
            })?,
        };
        let largest = Growth {
            before: A::largest_finite_magnitude(before),
            after: A::largest_finite_magnitude(&after),
        };
        Ok((after, Measurement { largest, changes }))
    }

    /// Takes the outer step, and returns the values that the workers will hold.
    fn next_weights<A: Accumulator>(
        &self,
        chunk: Chunk,
        before: Vec<A>,
        mean: Vec<A>,
    ) -> Result<Vec<A>, Error> {
        let stepped = match &self.momentum {
            Some(momentum) => momentum.step(chunk, &before, mean)?,
            None => mean,
        };
        let Some(residual) = &self.residual else { return Ok(stepped) };
        match &self.update {
            Some(UpdateSink::Packed(packer)) => {
                let send = |wanted: &_| {
                    packer.write_difference(chunk, before, wanted, self.layout().dtype)
                };
                residual.carry(chunk, stepped, packer.codec.feedback().on_host, send)
            }
            _ => residual.carry(chunk, stepped, 1.0, |wanted| Ok(wanted.to_vec())),
        }
    }

    fn write(
        &self,
        chunk: Chunk,
        bytes: &[u8],
        checksum: Option<&mut crc32fast::Hasher>,
    ) -> Result<(), Error> {
        let offset = chunk.first * self.layout().element_bytes();
        if let Some(checksum) = checksum {
            checksum.update(bytes);
        }
        if let Some(UpdateSink::Whole(sink)) = &self.update {
            sink.write(offset, bytes)?;
        }
        self.weights.write(offset, bytes)
    }

    fn among_all_inputs(&self, error: MergeError) -> MergeError {
        let MergeError::Refused(refused) = error else { return error };
        let renumbered =
            refused.into_iter().map(|(position, error)| (self.indices[position], error));
        MergeError::Refused(renumbered.collect())
    }
}
