use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;

use crate::error::{Error, Problem};
use crate::header;
use crate::tensor::{Rule, Source, StoredTensor};

/// The entry of the metadata by which the `average` command knows its own earlier output.
const AVERAGE_MARK: (&str, &str) = ("schedhost.written_by", "schedhost average");

/// An open safetensors file with a validated header. Clones share the open file.
#[derive(Debug, Clone)]
pub struct WeightsFile {
    source: Arc<Source>,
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
        let unreadable = |error| Problem::Read(error).at(path);
        // Asked first, because opening a FIFO would block.
        if !fs::metadata(path).map_err(unreadable)?.is_file() {
            return Err(Problem::NotAFile.at(path));
        }
        let file = File::open(path).map_err(unreadable)?;
        let bytes = file.metadata().map_err(unreadable)?.len();
        let (header, data_start) =
            header::read(&file, bytes).map_err(|problem| problem.at(path))?;

        let source = Arc::new(Source { file, path: path.to_owned() });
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

    /// Marks the files that take their metadata from this checkpoint.
    #[must_use]
    pub fn with_average_mark(mut self) -> Self {
        self.metadata.insert(AVERAGE_MARK.0.into(), AVERAGE_MARK.1.into());
        self
    }

    /// The size of the file.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Checks that no tensor holds NaN. Infinities pass, since masks and observers hold them.
    pub fn check_numbers(&self) -> Result<(), Error> {
        for tensor in self.tensors.values().filter(|tensor| tensor.rule == Rule::Mean) {
            let holds_nan = match tensor.dtype {
                Dtype::F64 => tensor.holds_nan::<f64>()?,
                _ => tensor.holds_nan::<f32>()?,
            };
            if holds_nan {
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

    /// Each name of a tied tensor that is not stored, with the name that is.
    pub(crate) fn aliases(&self) -> impl Iterator<Item = (&String, &String)> {
        let stored = |name| self.tensors.contains_key(name);
        self.metadata.iter().filter(move |&(alias, kept)| stored(kept) && !stored(alias))
    }

    pub(crate) fn error(&self, problem: Problem) -> Error {
        problem.at(&self.source.path)
    }
}
