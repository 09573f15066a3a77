//! Opens and validates a safetensors file of weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use ring::digest;
use safetensors::Dtype;
use schedhost_codec::{Codec, DIFFERENCES_ENTRY, ENCODINGS_KEY, Encoding, storage_order};

use crate::error::{Error, Problem};
use crate::growing::Progress;
use crate::header;
use crate::source::SourceFile;
use crate::tensor::{MergeRule, StoredTensor};

/// The metadata entry by which the `average` command recognises its own earlier output.
const AVERAGE_MARK: (&str, &str) = ("schedhost.written_by", "schedhost average");

/// An open safetensors file with a validated header. Clones share the open file.
#[derive(Debug, Clone)]
pub struct WeightsFile {
    source: Arc<SourceFile>,
    has_average_mark: bool,
    pub(crate) tensors: BTreeMap<String, StoredTensor>,
    pub(crate) metadata: BTreeMap<String, String>,
}

impl WeightsFile {
    /// Opens a file and checks its header, which may take up to 32 MiB, against its size.
    ///
    /// Tensors may be of any type whose elements are whole bytes.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::read(SourceFile::open(path, None)?)
    }

    /// Opens a file that is still being written. Each read waits for its bytes. The header is
    /// checked against `max_bytes`, since the real size is not known yet.
    pub fn open_growing(path: &Path, progress: Progress, max_bytes: u64) -> Result<Self, Error> {
        Self::read(SourceFile::open(path, Some((progress, max_bytes)))?)
    }

    fn read(source: SourceFile) -> Result<Self, Error> {
        let (header, data_start) = header::read(&source).map_err(|it| it.at(&source.path))?;
        let source = Arc::new(source);
        let tensors = BTreeMap::from_iter(header.tensors())
            .into_iter()
            .map(|(name, info)| {
                Ok((name.clone(), StoredTensor::new(&source, data_start, name, info)?))
            })
            .collect::<Result<_, Error>>()?;
        let mut metadata = BTreeMap::from_iter(header.metadata().clone().into_iter().flatten());
        // The mark is taken out, so that a model that is trained from an average does not have it.
        let has_average_mark = metadata.remove(AVERAGE_MARK.0).is_some();
        Ok(Self { source, has_average_mark, tensors, metadata })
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
        self.source.size
    }

    /// Returns the size of the tensors with these names.
    pub fn bytes_of(&self, names: &[String]) -> u64 {
        let tensors = names.iter().filter_map(|name| self.tensors.get(name));
        tensors.map(|tensor| tensor.elements * tensor.element_bytes()).sum()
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
        self.check_tensors(base, &BTreeSet::new())
    }

    /// Returns a worker's result as a whole model. With a codec, this file has the differences from
    /// `base`. It must have the tensors of `base`, and otherwise only `frozen` ones.
    pub fn as_result(
        &self,
        base: &WeightsFile,
        codec: Option<Codec>,
        frozen: &BTreeSet<String>,
    ) -> Result<Self, Error> {
        let model = match codec {
            Some(codec) => self.applied_to(base, codec)?,
            None => self.clone(),
        };
        model.check_tensors(base, frozen)?;
        Ok(model)
    }

    fn check_tensors(&self, base: &WeightsFile, frozen: &BTreeSet<String>) -> Result<(), Error> {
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
    fn applied_to(&self, base: &WeightsFile, codec: Codec) -> Result<Self, Error> {
        let mismatch = || self.error(Problem::Differences);
        let mut model = self.clone();
        let entry = model.tensors.remove(DIFFERENCES_ENTRY);
        let entry = entry.filter(|entry| entry.dtype == Dtype::U8).ok_or_else(mismatch)?;
        let letters = model.metadata.remove(ENCODINGS_KEY).unwrap_or_default();
        let mut encodings = letters.chars().map(Encoding::from_letter);

        let mut offset = 0;
        for (name, tensor) in base.in_storage_order() {
            let fits = |&it: &Encoding| it != Encoding::Packed || tensor.rule == MergeRule::Mean;
            let encoding = encodings.next().flatten().filter(fits).ok_or_else(mismatch)?;
            model.tensors.insert(name.clone(), tensor.as_sent(encoding, codec, &entry, offset));
            offset += tensor.bytes_as(encoding, codec);
        }
        if encodings.next().is_none() && offset == entry.elements {
            Ok(model)
        } else {
            Err(mismatch())
        }
    }

    /// Returns each tensor's SHA-256 hash, as the Python module's `Tensor.digest` computes it.
    pub fn digests(&self) -> Result<BTreeMap<String, String>, Error> {
        let digest = |tensor: &StoredTensor| {
            let mut context = digest::Context::new(&digest::SHA256);
            context.update(format!("{} {:?}", tensor.dtype, tensor.shape).as_bytes());
            for chunk in tensor.chunks() {
                context.update(&tensor.read::<u8>(chunk)?);
            }
            Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
        };
        self.tensors.iter().map(|(name, tensor)| Ok((name.clone(), digest(tensor)?))).collect()
    }

    pub(crate) fn in_storage_order(&self) -> Vec<(&String, &StoredTensor)> {
        let mut tensors = Vec::from_iter(&self.tensors);
        tensors.sort_by_key(|&(name, tensor)| storage_order(name, tensor.dtype));
        tensors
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
