//! Writes a safetensors file atomically, its tensors in any order.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytemuck::Pod;
use safetensors::Dtype;
use serde::Serialize;
use tempfile::NamedTempFile;

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Problem};
use crate::header::LENGTH_BYTES;
use crate::tensor::StoredTensor;

/// The library's own type would write the metadata in a random order.
#[derive(Serialize)]
struct Header<'a> {
    #[serde(rename = "__metadata__", skip_serializing_if = "BTreeMap::is_empty")]
    metadata: &'a BTreeMap<String, String>,
    #[serde(flatten)]
    tensors: BTreeMap<&'a str, Entry<'a>>,
}

#[derive(Serialize)]
struct Entry<'a> {
    dtype: Dtype,
    shape: &'a [usize],
    data_offsets: (u64, u64),
}

impl<'a> Header<'a> {
    fn new(
        metadata: &'a BTreeMap<String, String>,
        mut layout: Vec<(&'a str, Dtype, &'a StoredTensor)>,
    ) -> Self {
        // With the widest elements first, every tensor is aligned and none needs padding.
        layout.sort_by_key(|&(name, dtype, _)| (Reverse(dtype.bitsize()), name));
        let mut end = 0;
        let tensors = layout.into_iter().map(|(name, dtype, tensor)| {
            let start = end;
            end += tensor.elements * (dtype.bitsize() / 8) as u64;
            (name, Entry { dtype, shape: &tensor.shape, data_offsets: (start, end) })
        });
        Self { metadata, tensors: tensors.collect() }
    }

    /// Returns the offset of the data.
    fn write(&self, mut file: &File) -> io::Result<u64> {
        let mut json = serde_json::to_vec(self)?;
        json.resize(json.len().next_multiple_of(LENGTH_BYTES), b' ');
        file.write_all(&(json.len() as u64).to_le_bytes())?;
        file.write_all(&json)?;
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
    pub fn like(model: &'a Checkpoint, path: &'a Path) -> Result<Self, Error> {
        Self::create(path, &model.metadata, &model.tensors, |tensor| Some(tensor.dtype))
    }

    /// Starts a file with room for each of `tensors` to which `dtype` gives a type.
    pub fn create(
        path: &'a Path,
        metadata: &'a BTreeMap<String, String>,
        tensors: &'a BTreeMap<String, StoredTensor>,
        dtype: impl Fn(&StoredTensor) -> Option<Dtype>,
    ) -> Result<Self, Error> {
        // The rename would put a file in the place of a device or a FIFO.
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(Problem::NotAFile.at(path));
        }
        let layout = tensors.iter().filter_map(|(name, it)| Some((name.as_str(), dtype(it)?, it)));
        let header = Header::new(metadata, layout.collect());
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
