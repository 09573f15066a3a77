//! Writes a safetensors file atomically, its tensors in any order.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytemuck::Pod;
use safetensors::Dtype;
use serde::Serialize;
use tempfile::NamedTempFile;

use crate::checkpoint::WeightsFile;
use crate::error::{Error, Problem};
use crate::header::LENGTH_BYTES;
use crate::tensor::StoredTensor;

/// The library's own type would write the metadata in a random order.
#[derive(Serialize)]
struct Header<'a> {
    #[serde(rename = "__metadata__", skip_serializing_if = "BTreeMap::is_empty")]
    metadata: BTreeMap<String, String>,
    #[serde(flatten)]
    tensors: BTreeMap<&'a str, Entry>,
}

#[derive(Serialize)]
struct Entry {
    dtype: Dtype,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

/// A tensor that a file is to have room for.
pub(crate) struct Layout<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl<'a> Header<'a> {
    fn new(metadata: &BTreeMap<String, String>, mut layout: Vec<Layout<'a>>) -> Self {
        // With the widest elements first, every tensor is aligned and none needs padding.
        layout.sort_by_key(|tensor| (Reverse(tensor.dtype.bitsize()), tensor.name));
        let mut end = 0;
        let tensors = layout.into_iter().map(|Layout { name, dtype, shape }| {
            let start = end;
            end += shape.iter().product::<usize>() as u64 * (dtype.bitsize() / 8) as u64;
            (name, Entry { dtype, shape, data_offsets: (start, end) })
        });
        Self { metadata: metadata.clone(), tensors: tensors.collect() }
    }

    /// Returns the offset of the data.
    fn write(&self, file: &File) -> io::Result<u64> {
        let mut json = serde_json::to_vec(self)?;
        json.resize(json.len().next_multiple_of(LENGTH_BYTES), b' ');
        file.write_all_at(&(json.len() as u64).to_le_bytes(), 0)?;
        file.write_all_at(&json, LENGTH_BYTES as u64)?;
        Ok((LENGTH_BYTES + json.len()) as u64)
    }
}

/// A file in the making. Dropping it leaves its path as it was.
pub(crate) struct Output<'a> {
    path: &'a Path,
    draft: NamedTempFile,
    header: Header<'a>,
    data_start: u64,
}

impl<'a> Output<'a> {
    /// Starts a file with the metadata and the tensor layouts of `model`.
    pub fn like(model: &'a WeightsFile, path: &'a Path) -> Result<Self, Error> {
        Self::create(path, &model.metadata, &model.tensors, |tensor| Some(tensor.dtype))
    }

    /// Starts a file with room for each of `tensors` to which `dtype` gives a type.
    pub fn create(
        path: &'a Path,
        metadata: &BTreeMap<String, String>,
        tensors: &'a BTreeMap<String, StoredTensor>,
        dtype: impl Fn(&StoredTensor) -> Option<Dtype>,
    ) -> Result<Self, Error> {
        let layout = tensors.iter().filter_map(|(name, tensor)| {
            Some(Layout { name, dtype: dtype(tensor)?, shape: tensor.shape.clone() })
        });
        Self::laid_out(path, metadata, layout.collect())
    }

    pub fn laid_out(
        path: &'a Path,
        metadata: &BTreeMap<String, String>,
        layout: Vec<Layout<'a>>,
    ) -> Result<Self, Error> {
        // The rename would put a file in the place of a device or a FIFO.
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(Problem::NotAFile.at(path));
        }
        let header = Header::new(metadata, layout);
        // Opened here, it gets ordinary permissions and its errors hold no path.
        let draft = tempfile::Builder::new()
            .prefix(".schedhost-")
            .make_in(folder(path), |draft| File::create_new(draft))
            .map_err(unwritable(path))?;
        let data_start = header.write(draft.as_file()).map_err(unwritable(path))?;
        Ok(Self { path, draft, header, data_start })
    }

    /// The place of a tensor that this file was created with.
    pub fn tensor(&self, name: &str) -> Sink<'_> {
        let offset = self.data_start + self.header.tensors[name].data_offsets.0;
        Sink { path: self.path, file: self.draft.as_file(), offset }
    }

    /// Replaces the metadata with some of the same length.
    pub fn revise(&mut self, metadata: BTreeMap<String, String>) -> Result<(), Error> {
        self.header.metadata = metadata;
        let data_start = self.header.write(self.draft.as_file()).map_err(unwritable(self.path))?;
        assert_eq!(data_start, self.data_start, "the header has changed its length");
        Ok(())
    }

    pub fn commit(self) -> Result<(), Error> {
        let commit = || {
            self.draft.as_file().sync_all()?;
            self.draft.persist(self.path)?;
            File::open(folder(self.path))?.sync_all()
        };
        commit().map_err(unwritable(self.path))
    }
}

/// Takes the elements of one tensor, in order.
pub(crate) struct Sink<'a> {
    path: &'a Path,
    file: &'a File,
    offset: u64,
}

impl Sink<'_> {
    pub fn write<T: Pod>(&mut self, values: &[T]) -> Result<(), Error> {
        let bytes = bytemuck::cast_slice(values);
        self.file.write_all_at(bytes, self.offset).map_err(unwritable(self.path))?;
        self.offset += bytes.len() as u64;
        Ok(())
    }

    pub fn copy(mut self, tensor: &StoredTensor) -> Result<(), Error> {
        tensor.chunks().try_for_each(|chunk| self.write(&tensor.read::<u8>(chunk)?))
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Problem::Write(error).at(path)
}
