//! Carries the rounding error from half precision or compression into the next round.
//!
//! The weights plus the residual form a master copy, in which small updates add up.

use std::path::Path;

use schedhost_codec::largest_finite;

use crate::error::{Error, Problem};
use crate::sidecar::Sidecar;
use crate::sink::TensorSink;
use crate::tensor::{Accumulator, Chunk, MergeRule, StoredTensor};
use crate::weights_file::WeightsFile;

/// The residuals of all lossy tensors, as read from the last round and written for the next.
pub(crate) struct Residuals {
    is_compressed: bool,
    pub files: Sidecar,
}

impl Residuals {
    /// Opens the residual files. Returns `None` if no tensor of the model is lossy.
    pub fn open(
        model: &WeightsFile,
        is_compressed: bool,
        last: &Path,
        next: &Path,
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
    /// Adds the last residual to `mean`, and returns what the workers will get of that sum. `send`
    /// gives the values that reach them, before the rounding to the tensor's type. What is lost in
    /// both steps is stored as the next residual, times `carried_share`.
    pub fn carry<A: Accumulator>(
        &self,
        chunk: Chunk,
        mean: Vec<A>,
        carried_share: f32,
        send: impl FnOnce(&[A]) -> Result<Vec<A>, Error>,
    ) -> Result<Vec<A>, Error> {
        let mut wanted = mean;
        let largest = A::from_elem(largest_finite(self.tensor.dtype));
        let residuals = match self.last {
            Some(last) => A::read(last, chunk)?,
            None => vec![A::zero(); chunk.len],
        };
        if let Some(last) = self.last.filter(|_| !A::are_finite(&residuals)) {
            return Err(last.error(Problem::NotANumber));
        }
        A::add_residual(&mut wanted, &residuals, largest);
        let sent = A::round_to(send(&wanted)?, self.tensor.dtype);
        A::subtract_finite(&mut wanted, &sent, carried_share);
        self.next.write(chunk.first, &wanted)?;
        Ok(sent)
    }
}
