//! Handles frozen tensors. Once a worker changes one, that tensor becomes part of the model.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::contribution::Contribution;
use crate::error::Error;
use crate::weights_file::WeightsFile;

/// The tensors that were frozen when the job's workers started.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct FrozenTensors {
    pub names: BTreeSet<String>,
    /// The file with the initial values of some of them, if the host has downloaded any.
    pub initial: Option<PathBuf>,
}

impl FrozenTensors {
    /// Opens the file of initial values, if some result contains a frozen tensor.
    pub(crate) fn open_if_needed(
        &self,
        results: &[Contribution],
    ) -> Result<Option<WeightsFile>, Error> {
        let mut names = results.iter().flat_map(|result| result.checkpoint.tensors.keys());
        let is_needed = names.any(|name| self.names.contains(name));
        self.initial.as_deref().filter(|_| is_needed).map(WeightsFile::open).transpose()
    }
}
