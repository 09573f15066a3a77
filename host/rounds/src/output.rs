//! Writes a safetensors file atomically. The tensors may be written in any order.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use safetensors::Dtype;
use serde::Serialize;
use tempfile::NamedTempFile;

use crate::error::{Error, Problem, write_error};
use crate::header::LENGTH_BYTES;
use crate::sink::TensorSink;
use crate::tensor::StoredTensor;
use crate::weights_file::WeightsFile;

/// A safetensors header. The library's own type is not used, because it would write the metadata in
/// a random order.
#[derive(Serialize)]
struct Header<'a> {
    #[serde(rename = "__metadata__", skip_serializing_if = "BTreeMap::is_empty")]
    metadata: BTreeMap<String, String>,
    #[serde(flatten)]
    tensors: BTreeMap<&'a str, HeaderEntry>,
}

#[derive(Serialize)]
struct HeaderEntry {
    dtype: Dtype,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

/// The name, dtype and shape of a tensor that an output file reserves space for.
pub(crate) struct TensorLayout<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl<'a> Header<'a> {
    fn new(metadata: &BTreeMap<String, String>, mut layout: Vec<TensorLayout<'a>>) -> Self {
        // With the widest elements first, every tensor is aligned and none needs padding.
        layout.sort_by_key(|tensor| (Reverse(tensor.dtype.bitsize()), tensor.name));
        let mut end = 0;
        let mut tensors = BTreeMap::new();
        for TensorLayout { name, dtype, shape } in layout {
            let start = end;
            end += shape.iter().product::<usize>() as u64 * (dtype.bitsize() / 8) as u64;
            tensors.insert(name, HeaderEntry { dtype, shape, data_offsets: (start, end) });
        }
        Self { metadata: metadata.clone(), tensors }
    }

    /// Writes the header, and returns the offset of the data.
    fn write(&self, file: &File) -> io::Result<u64> {
        let mut json = serde_json::to_vec(self)?;
        json.resize(json.len().next_multiple_of(LENGTH_BYTES), b' ');
        file.write_all_at(&(json.len() as u64).to_le_bytes(), 0)?;
        file.write_all_at(&json, LENGTH_BYTES as u64)?;
        Ok((LENGTH_BYTES + json.len()) as u64)
    }
}

/// A file that is being written. If it is dropped before [`commit`](Self::commit), whatever is at
/// `path` stays unchanged.
pub(crate) struct Output<'a> {
    path: &'a Path,
    temp_file: NamedTempFile,
    header: Header<'a>,
    data_start: u64,
}

impl<'a> Output<'a> {
    /// Starts a file with the metadata and the tensor layouts of `model`.
    pub fn like(model: &'a WeightsFile, path: &'a Path) -> Result<Self, Error> {
        Self::create(path, &model.metadata, &model.tensors, |tensor| Some(tensor.dtype))
    }

    /// Starts a file with space for each of `tensors` for which `dtype` returns a type.
    pub fn create(
        path: &'a Path,
        metadata: &BTreeMap<String, String>,
        tensors: &'a BTreeMap<String, StoredTensor>,
        dtype: impl Fn(&StoredTensor) -> Option<Dtype>,
    ) -> Result<Self, Error> {
        let layout = tensors.iter().filter_map(|(name, tensor)| {
            Some(TensorLayout { name, dtype: dtype(tensor)?, shape: tensor.shape.clone() })
        });
        Self::with_layout(path, metadata, layout.collect())
    }

    pub fn with_layout(
        path: &'a Path,
        metadata: &BTreeMap<String, String>,
        layout: Vec<TensorLayout<'a>>,
    ) -> Result<Self, Error> {
        // The final rename would replace a device or a FIFO with a regular file.
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(Problem::NotAFile.at(path));
        }
        let header = Header::new(metadata, layout);
        // The file is created here and not by `tempfile`, so that it gets ordinary permissions and
        // its errors contain no path.
        let temp_file = tempfile::Builder::new()
            .prefix(".schedhost-")
            .make_in(folder(path), |temp_file| File::create_new(temp_file))
            .map_err(write_error(path))?;
        let data_start = header.write(temp_file.as_file()).map_err(write_error(path))?;
        Ok(Self { path, temp_file, header, data_start })
    }

    /// Returns the sink for a tensor that this file was created with.
    pub fn tensor(&self, name: &str) -> TensorSink<'_> {
        let offset = self.data_start + self.header.tensors[name].data_offsets.0;
        TensorSink::new(self.path, self.temp_file.as_file(), offset)
    }

    /// Replaces the metadata. The new metadata must have the same encoded length.
    pub fn replace_metadata(&mut self, metadata: BTreeMap<String, String>) -> Result<(), Error> {
        self.header.metadata = metadata;
        let data_start =
            self.header.write(self.temp_file.as_file()).map_err(write_error(self.path))?;
        assert_eq!(data_start, self.data_start, "the header has changed its length");
        Ok(())
    }

    pub fn commit(self) -> Result<(), Error> {
        let commit = || {
            self.temp_file.as_file().sync_all()?;
            self.temp_file.persist(self.path)?;
            File::open(folder(self.path))?.sync_all()
        };
        commit().map_err(write_error(self.path))
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
