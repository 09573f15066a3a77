//! Rounds means to F16 and BF16, and carries what rounding takes off into the next round.
//!
//! The weights plus the residual are a master copy in F32, in which small updates add up.

use std::path::Path;

use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};
use safetensors::Dtype;

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Problem};
use crate::output::Sink;
use crate::sidecar::Sidecar;
use crate::tensor::{Chunk, StoredTensor};

/// Writes `values` as the half-precision `dtype`, and returns them as they were written.
pub(crate) fn write(values: &[f32], dtype: Dtype, sink: &mut Sink) -> Result<Vec<f32>, Error> {
    if dtype == Dtype::F16 {
        let rounded = Vec::<f16>::from_f32_slice(values);
        sink.write(&rounded).map(|()| rounded.to_f32_vec())
    } else {
        let rounded = Vec::<bf16>::from_f32_slice(values);
        sink.write(&rounded).map(|()| rounded.to_f32_vec())
    }
}

pub(crate) struct Residuals<'a>(pub Sidecar<'a>);

impl<'a> Residuals<'a> {
    /// `None` for a model with no half-precision tensors.
    pub fn open(model: &'a Checkpoint, last: &Path, next: &'a Path) -> Result<Option<Self>, Error> {
        let dtype = |tensor: &StoredTensor| tensor.is_half().then_some(Dtype::F32);
        let is_needed = model.tensors.values().any(StoredTensor::is_half);
        is_needed.then(|| Sidecar::open(model, last, next, dtype).map(Self)).transpose()
    }

    /// The residual of one half-precision tensor of the model.
    pub fn of<'b>(&'b self, tensor: &'b StoredTensor) -> Result<Residual<'b>, Error> {
        let (last, next) = self.0.of(tensor, Dtype::F32)?;
        Ok(Residual { tensor, last, next })
    }
}

pub(crate) struct Residual<'a> {
    tensor: &'a StoredTensor,
    last: Option<&'a StoredTensor>,
    next: Sink<'a>,
}

impl Residual<'_> {
    /// Adds the last residual to `mean`, rounds that into `weights` and records the remainder.
    pub fn carry(
        &mut self,
        chunk: Chunk,
        mut mean: Vec<f32>,
        weights: &mut Sink,
    ) -> Result<(), Error> {
        if let Some(last) = self.last {
            let max = self.tensor.largest() as f32;
            for (value, residual) in mean.iter_mut().zip(last.read::<f32>(chunk)?) {
                if residual.is_nan() {
                    return Err(last.error(Problem::NotANumber));
                }
                // Adding zero would lose the sign of -0.0.
                if residual != 0.0 && value.is_finite() {
                    *value = (*value + residual).clamp(-max, max);
                }
            }
        }
        let rounded = write(&mean, self.tensor.dtype, weights)?;
        for (value, rounded) in mean.iter_mut().zip(rounded) {
            *value = if value.is_finite() { *value - rounded } else { 0.0 };
        }
        self.next.write(&mean)
    }
}
