//! Opens and validates a safetensors file of weights.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;

use crate::codec::Codec;
use crate::error::{Error, Problem};
use crate::header;
use crate::tensor::{Encoding, MergeRule, SourceFile, StoredTensor};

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

    /// Returns the model that results from applying this difference file to `base`. The values are
    /// computed when they are read.
    ///
    /// An entry that is not a difference of the right length is left as it is, for
    /// [`check_matches`](Self::check_matches) to accept or refuse.
    pub fn applied_to(&self, base: &WeightsFile, codec: Codec) -> Self {
        let mut model = self.clone();
        for (name, entry) in model.tensors.iter_mut().filter(|(_, entry)| entry.dtype == Dtype::U8)
        {
            let Some(base_tensor) = base.tensors.get(name) else { continue };
            if entry.elements == 0 {
                *entry = base_tensor.with_encoding(Encoding::Unchanged);
            } else if base_tensor.rule == MergeRule::Mean
                && entry.elements == codec.packed_bytes(base_tensor.elements)
            {
                *entry =
                    base_tensor.with_encoding(Encoding::Packed(codec, Box::new(entry.clone())));
            }
        }
        model
    }

    /// Returns the CRC-32 of all the tensors' bytes, in the order of their names.
    pub fn checksum(&self) -> Result<u32, Error> {
        let mut hasher = crc32fast::Hasher::new();
        for tensor in self.tensors.values() {
            for chunk in tensor.chunks() {
                hasher.update(&tensor.read::<u8>(chunk)?);
            }
        }
        Ok(hasher.finalize())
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
