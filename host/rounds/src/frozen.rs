//! Handles frozen tensors. Once a worker changes one, that tensor becomes part of the model.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::error::{Error, Problem};
use crate::merge::Contribution;
use crate::weights_file::WeightsFile;

/// The tensors that were frozen when the job's workers started.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct FrozenTensors {
    pub names: BTreeSet<String>,
    /// The file with the initial values of some of them, if the host has downloaded any.
    pub initial: Option<PathBuf>,
}

impl FrozenTensors {
    /// Opens the file of initial values, if some result contains a tensor that `model` lacks.
    pub(crate) fn open_if_needed(
        &self,
        model: &WeightsFile,
        results: &[Contribution],
    ) -> Result<Option<WeightsFile>, Error> {
        let mut names = results.iter().flat_map(|result| result.checkpoint.tensors.keys());
        let is_needed = names.any(|name| !model.tensors.contains_key(name));
        self.initial.as_deref().filter(|_| is_needed).map(WeightsFile::open).transpose()
    }
}

impl WeightsFile {
    /// Checks that a worker's result has the tensors of `base`, and otherwise only `frozen` ones.
    pub fn check_result(&self, base: &WeightsFile, frozen: &BTreeSet<String>) -> Result<(), Error> {
        for (name, expected) in &base.tensors {
            self.tensor(name)?.check_layout(expected.dtype, &expected.shape)?;
        }
        let is_known = |name| base.tensors.contains_key(name) || frozen.contains(name);
        match self.tensors.iter().find(|(name, _)| !is_known(*name)) {
            Some((_, extra)) => Err(extra.error(Problem::Extra)),
            None => Ok(()),
        }
    }

    /// Checks that the tensors which this file shares with `other` have the same layout.
    pub(crate) fn check_common_tensors(&self, other: &WeightsFile) -> Result<(), Error> {
        for (name, tensor) in &self.tensors {
            if let Some(expected) = other.tensors.get(name) {
                tensor.check_layout(expected.dtype, &expected.shape)?;
            }
        }
        Ok(())
    }

    /// Adds the `wanted` tensors of `source` that this file lacks, with their aliases.
    pub(crate) fn add_missing(&mut self, source: &WeightsFile, wanted: impl Fn(&String) -> bool) {
        let is_missing = |name: &String| wanted(name) && !self.tensors.contains_key(name);
        let aliases =
            Vec::from_iter(source.aliases().filter(|(_, stored_name)| is_missing(stored_name)));
        let tensors = Vec::from_iter(source.tensors.iter().filter(|(name, _)| is_missing(name)));
        for (alias, stored_name) in aliases {
            self.metadata.insert(alias.clone(), stored_name.clone());
        }
        for (name, tensor) in tensors {
            self.tensors.insert(name.clone(), tensor.clone());
        }
    }
}
