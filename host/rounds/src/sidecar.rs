//! Values that go from round to round beside the weights, one for each element of some tensors.

use std::collections::BTreeMap;
use std::path::Path;

use crate::checkpoint::WeightsFile;
use crate::error::{Error, Problem};
use crate::output::{Output, Sink};
use crate::tensor::StoredTensor;

/// The last round's file, if there was one, and this round's.
pub(crate) struct Sidecar<'a> {
    last: Option<WeightsFile>,
    next: Output<'a>,
}

impl<'a> Sidecar<'a> {
    /// For the tensors of `model` that are `wanted`.
    pub fn open(
        model: &'a WeightsFile,
        last: &Path,
        next: &'a Path,
        wanted: impl Fn(&StoredTensor) -> bool,
    ) -> Result<Self, Error> {
        let exists = last.try_exists().map_err(|error| Problem::Read(error).at(last))?;
        let last = exists.then(|| WeightsFile::open(last)).transpose()?;
        let dtype = |tensor: &StoredTensor| wanted(tensor).then(|| tensor.wide());
        Ok(Self { last, next: Output::create(next, &BTreeMap::new(), &model.tensors, dtype)? })
    }

    /// One tensor's last values, and the place for its next. A tensor that was frozen until now
    /// has no last values.
    pub fn of(&self, tensor: &StoredTensor) -> Result<(Option<&StoredTensor>, Sink<'_>), Error> {
        let last = self.last.as_ref().and_then(|last| last.tensors.get(&tensor.name));
        last.map_or(Ok(()), |last| last.check_layout(tensor.wide(), &tensor.shape))?;
        Ok((last, self.next.tensor(&tensor.name)))
    }

    pub fn commit(self) -> Result<(), Error> {
        self.next.commit()
    }
}
