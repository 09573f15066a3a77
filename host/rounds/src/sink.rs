//! Writes one tensor of an output file.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytemuck::Pod;

use crate::error::{Error, write_error};

/// A writer for the elements of one tensor, which must be written in order.
pub(crate) struct TensorSink<'a> {
    path: &'a Path,
    file: &'a File,
    offset: u64,
}

impl<'a> TensorSink<'a> {
    /// Starts writing at `offset` in `file`. Errors name `path`.
    pub fn new(path: &'a Path, file: &'a File, offset: u64) -> Self {
        Self { path, file, offset }
    }

    pub fn write<T: Pod>(&mut self, values: &[T]) -> Result<(), Error> {
        let bytes = bytemuck::cast_slice(values);
        self.file.write_all_at(bytes, self.offset).map_err(write_error(self.path))?;
        self.offset += bytes.len() as u64;
        Ok(())
    }
}
