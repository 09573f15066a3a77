//! Carries into the next round what this one's weights lose, to half precision or to compression.
//!
//! The weights plus the residual are a master copy, in which small updates add up.

use std::path::Path;

use crate::checkpoint::WeightsFile;
use crate::difference::Packer;
use crate::error::{Error, Problem};
use crate::output::Sink;
use crate::sidecar::Sidecar;
use crate::tensor::{Chunk, Rule, StoredTensor, Wide};

pub(crate) struct Residuals<'a> {
    is_compressed: bool,
    pub files: Sidecar<'a>,
}

impl<'a> Residuals<'a> {
    /// `None` for a model that loses nothing.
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

    /// For one tensor of the model, unless it loses nothing.
    pub fn of<'b>(&'b self, tensor: &'b StoredTensor) -> Result<Option<Residual<'b>>, Error> {
        let files = is_lossy(tensor, self.is_compressed).then(|| self.files.of(tensor));
        Ok(files.transpose()?.map(|(last, next)| Residual { tensor, last, next }))
    }
}

fn is_lossy(tensor: &StoredTensor, is_compressed: bool) -> bool {
    tensor.is_half() || (is_compressed && tensor.rule == Rule::Mean)
}

pub(crate) struct Residual<'a> {
    tensor: &'a StoredTensor,
    last: Option<&'a StoredTensor>,
    next: Sink<'a>,
}

impl Residual<'_> {
    /// Adds the last residual to `mean`, writes to `weights` as much of that as the workers will
    /// get, and records the remainder.
    pub fn carry<W: Wide>(
        &mut self,
        chunk: Chunk,
        mut mean: Vec<W>,
        packer: Option<&mut Packer>,
        weights: &mut Sink,
    ) -> Result<(), Error> {
        let largest = W::from_elem(self.tensor.largest());
        let residuals = match self.last {
            Some(last) => W::read(last, chunk)?,
            None => vec![W::zero(); chunk.len],
        };
        if let Some(last) = self.last.filter(|_| residuals.iter().any(|it| it.is_nan())) {
            return Err(last.error(Problem::NotANumber));
        }
        for (value, residual) in mean.iter_mut().zip(residuals).filter(|(it, _)| it.is_finite()) {
            // Adding zero would lose the sign of -0.0.
            let sum = if residual.is_zero() { *value } else { *value + residual };
            *value = num_traits::clamp(sum, -largest, largest);
        }
        let sent = match packer {
            Some(packer) => packer.approach(chunk, &mean)?,
            None => mean.clone(),
        };
        let held = W::write(sent, self.tensor.dtype, weights)?;
        for (value, held) in mean.iter_mut().zip(held) {
            *value = if value.is_finite() { *value - held } else { W::zero() };
        }
        self.next.write(&mean)
    }
}
