//! Carries the rounding error from half precision or compression into the next round.
//!
//! The weights plus the residual form a master copy, in which small updates add up.

use std::path::Path;

use crate::difference::Packer;
use crate::error::{Error, Problem};
use crate::sidecar::Sidecar;
use crate::sink::TensorSink;
use crate::tensor::{Accumulator, Chunk, MergeRule, StoredTensor};
use crate::weights_file::WeightsFile;

/// The residuals of all lossy tensors, as read from the last round and written for the next.
pub(crate) struct Residuals<'a> {
    is_compressed: bool,
    pub files: Sidecar<'a>,
}

impl<'a> Residuals<'a> {
    /// Opens the residual files. Returns `None` if no tensor of the model is lossy.
    pub fn open(
        model: &'a WeightsFile,
        is_compressed: bool,
        last: &Path,
        next: &'a Path,
    ) -> Result<Option<Self>, Error> {
        let wanted = |tensor: &StoredTensor| is_lossy(tensor, is_compressed);
        let is_needed = model.tensors.values().any(wanted);
        let files = is_needed.then(|| Sidecar::open(model, last, next, wanted)).transpose()?;
        Ok(files.map(|files| Self { is_compressed, files }))
    }

    /// Returns the residual of one tensor, or `None` if that tensor is not lossy.
    pub fn for_tensor<'b>(
        &'b self,
        tensor: &'b StoredTensor,
    ) -> Result<Option<Residual<'b>>, Error> {
        let files = is_lossy(tensor, self.is_compressed).then(|| self.files.for_tensor(tensor));
        Ok(files.transpose()?.map(|(last, next)| Residual { tensor, last, next }))
    }
}

fn is_lossy(tensor: &StoredTensor, is_compressed: bool) -> bool {
    tensor.is_half() || (is_compressed && tensor.rule == MergeRule::Mean)
}

pub(crate) struct Residual<'a> {
    tensor: &'a StoredTensor,
    last: Option<&'a StoredTensor>,
    next: TensorSink<'a>,
}

impl Residual<'_> {
    /// Adds the last residual to `mean`, writes the rounded sum that the workers will get to
    /// `weights`, and stores the rounding error as the next residual.
    pub fn carry<A: Accumulator>(
        &mut self,
        chunk: Chunk,
        mut mean: Vec<A>,
        packer: Option<&mut Packer>,
        weights: &mut TensorSink,
    ) -> Result<(), Error> {
        let largest = A::from_elem(self.tensor.max_value());
        let residuals = match self.last {
            Some(last) => A::read(last, chunk)?,
            None => vec![A::zero(); chunk.len],
        };
        if let Some(last) = self.last.filter(|_| residuals.iter().any(|value| value.is_nan())) {
            return Err(last.error(Problem::NotANumber));
        }
        for (value, residual) in
            mean.iter_mut().zip(residuals).filter(|(value, _)| value.is_finite())
        {
            // Adding zero would lose the sign of -0.0.
            let sum = if residual.is_zero() { *value } else { *value + residual };
            *value = num_traits::clamp(sum, -largest, largest);
        }
        let sent = match packer {
            Some(packer) => packer.write_difference(chunk, &mean)?,
            None => mean.clone(),
        };
        let written = A::write(sent, self.tensor.dtype, weights)?;
        for (value, written) in mean.iter_mut().zip(written) {
            *value = if value.is_finite() { *value - written } else { A::zero() };
        }
        self.next.write(&mean)
    }
}
