//! Writes one tensor of an output file.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytemuck::Pod;

use crate::error::{Error, write_error};
use crate::growing::ProgressWriter;

/// A writer for the bytes of one tensor. Several threads may use it at once.
#[derive(Clone, Copy)]
pub(crate) struct TensorSink<'a> {
    /// The path that errors name.
    pub path: &'a Path,
    pub file: &'a File,
    pub progress: &'a ProgressWriter,
    /// Where the tensor starts in the file.
    pub start: u64,
}

impl TensorSink<'_> {
    /// Writes `values`, of which the first has the index `first` in the tensor.
    pub fn write<T: Pod>(&self, first: u64, values: &[T]) -> Result<(), Error> {
        let bytes = bytemuck::cast_slice(values);
        let offset = self.start + first * size_of::<T>() as u64;
        self.file.write_all_at(bytes, offset).map_err(write_error(self.path))?;
        self.progress.add(offset..offset + bytes.len() as u64);
        Ok(())
    }

    /// Returns the sink for what follows the first `bytes` bytes.
    pub fn after(self, bytes: u64) -> Self {
        Self { start: self.start + bytes, ..self }
    }
}
