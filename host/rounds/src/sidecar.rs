//! Stores per-element state, such as momentum, that is kept beside the weights between rounds.

use std::collections::BTreeMap;
use std::path::Path;

use crate::error::{Error, Problem};
use crate::output::Output;
use crate::sink::TensorSink;
use crate::tensor::StoredTensor;
use crate::weights_file::WeightsFile;

/// The last round's sidecar file, if there was one, and the file that this round writes.
pub(crate) struct Sidecar {
    last: Option<WeightsFile>,
    pub next: Output,
}

impl Sidecar {
    /// Opens the file `last` if it exists, and starts `next` for the `wanted` tensors of `model`.
    pub fn open(
        model: &WeightsFile,
        last: &Path,
        next: &Path,
        wanted: impl Fn(&StoredTensor) -> bool,
    ) -> Result<Self, Error> {
        let exists = last.try_exists().map_err(|error| Problem::Read(error).at(last))?;
        let last = exists.then(|| WeightsFile::open(last)).transpose()?;
        let dtype = |tensor: &StoredTensor| wanted(tensor).then(|| tensor.accumulator_dtype());
        Ok(Self { last, next: Output::create(next, &BTreeMap::new(), &model.tensors, dtype)? })
    }

    /// Returns one tensor's values from the last round, and the sink for its next values. A tensor
    /// that was frozen until now has no last values.
    pub fn for_tensor(
        &self,
        tensor: &StoredTensor,
    ) -> Result<(Option<&StoredTensor>, TensorSink<'_>), Error> {
        let last = self.last.as_ref().and_then(|last| last.tensors.get(&tensor.name));
        if let Some(last) = last {
            last.check_layout(tensor.accumulator_dtype(), &tensor.shape)?;
        }
        Ok((last, self.next.tensor(&tensor.name)))
    }
}
