//! Reads bytes of an input file, which may still be arriving.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::error::{Error, Problem};
use crate::growing::Progress;

/// An open file, which stays readable when its path is replaced.
#[derive(Debug)]
pub(crate) struct SourceFile {
    file: File,
    pub path: PathBuf,
    /// The file's size, or the most that it may reach if it is still being written.
    pub size: u64,
    progress: Option<Progress>,
}

impl SourceFile {
    /// Opens a file. One that is `growing` comes with its progress and its largest size, and each
    /// read waits until its bytes have been written.
    pub fn open(path: &Path, growing: Option<(Progress, u64)>) -> Result<Self, Error> {
        let (progress, max_bytes) = growing.unzip();
        let read_error = |error| Problem::Read(error).at(path);
        if let Some(progress) = &progress {
            // The file may not exist until it has its first bytes.
            progress.wait_for(1).map_err(read_error)?;
        }
        // The file type is checked before opening, because opening a FIFO would block.
        if !fs::metadata(path).map_err(read_error)?.is_file() {
            return Err(Problem::NotAFile.at(path));
        }
        let file = File::open(path).map_err(read_error)?;
        let size = match max_bytes {
            Some(max_bytes) => max_bytes,
            None => file.metadata().map_err(read_error)?.len(),
        };
        Ok(Self { file, path: path.to_owned(), size, progress })
    }

    pub fn is_growing(&self) -> bool {
        self.progress.is_some()
    }

    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<(), Problem> {
        if let Some(progress) = &self.progress {
            progress.wait_for(offset.saturating_add(buffer.len() as u64)).map_err(Problem::Read)?;
        }
        self.file.read_exact_at(buffer, offset).map_err(Problem::Read)
    }
}
