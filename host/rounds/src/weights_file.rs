//! Opens and validates a safetensors file of weights.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;

use crate::error::{Error, Problem};
use crate::header;
use crate::tensor::{MergeRule, SourceFile, StoredTensor};

/// The metadata entry by which the `average` command recognises its own earlier output.
const AVERAGE_MARK: (&str, &str) = ("schedhost.written_by", "schedhost average");

/// An open safetensors file with a validated header. Clones share the open file.
#[derive(Debug, Clone)]
pub struct WeightsFile {
    source: Arc<SourceFile>,
    bytes: u64,
    has_average_mark: bool,
    pub(crate) tensors: BTreeMap<String, StoredTensor>,
    pub(crate) metadata: BTreeMap<String, String>,
}

impl WeightsFile {
    /// Opens a file and checks its header, which may take up to 32 MiB, against its size.
    ///
    /// Tensors may be of any type whose elements are whole bytes.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let read_error = |error| Problem::Read(error).at(path);
        // The file type is checked before opening, because opening a FIFO would block.
        if !fs::metadata(path).map_err(read_error)?.is_file() {
            return Err(Problem::NotAFile.at(path));
        }
        let file = File::open(path).map_err(read_error)?;
        let bytes = file.metadata().map_err(read_error)?.len();
        let (header, data_start) =
            header::read(&file, bytes).map_err(|problem| problem.at(path))?;

        let source = Arc::new(SourceFile { file, path: path.to_owned() });
        let tensors = BTreeMap::from_iter(header.tensors())
            .into_iter()
            .map(|(name, info)| {
                Ok((name.clone(), StoredTensor::new(&source, data_start, name, info)?))
            })
            .collect::<Result<_, Error>>()?;
        let mut metadata = BTreeMap::from_iter(header.metadata().clone().into_iter().flatten());
        // The mark is taken out, so that a model that is trained from an average does not have it.
        let has_average_mark = metadata.remove(AVERAGE_MARK.0).is_some();
        Ok(Self { source, bytes, has_average_mark, tensors, metadata })
    }

    pub fn has_average_mark(&self) -> bool {
        self.has_average_mark
    }

    /// Adds the average mark, so that outputs which take their metadata from this file have it.
    #[must_use]
    pub fn with_average_mark(mut self) -> Self {
        self.metadata.insert(AVERAGE_MARK.0.into(), AVERAGE_MARK.1.into());
        self
    }

    /// Returns the size of the file.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Checks that no tensor contains NaN. Infinities are allowed, since masks and quantization
    /// observers contain them.
    pub fn check_no_nan(&self) -> Result<(), Error> {
        for tensor in self.tensors.values().filter(|tensor| tensor.rule == MergeRule::Mean) {
            let contains_nan = match tensor.dtype {
                Dtype::F64 => tensor.contains_nan::<f64>()?,
                _ => tensor.contains_nan::<f32>()?,
            };
            if contains_nan {
                return Err(tensor.error(Problem::NotANumber));
            }
        }
        Ok(())
    }

    /// Checks that this file has exactly the tensors of `base`, by name, shape and dtype.
    pub fn check_matches(&self, base: &WeightsFile) -> Result<(), Error> {
        self.check_result(base, &BTreeSet::new())
    }

    pub(crate) fn tensor(&self, name: &str) -> Result<&StoredTensor, Error> {
        self.tensors.get(name).ok_or_else(|| self.error(Problem::Missing(name.to_owned())))
    }

    /// Returns the aliases of tied tensors. Each pair is a name that is not stored, and the name
    /// under which the tensor is stored.
    pub(crate) fn aliases(&self) -> impl Iterator<Item = (&String, &String)> {
        let is_stored = |name| self.tensors.contains_key(name);
        self.metadata
            .iter()
            .filter(move |&(alias, stored_name)| is_stored(stored_name) && !is_stored(alias))
    }

    pub(crate) fn error(&self, problem: Problem) -> Error {
        problem.at(&self.source.path)
    }
}
