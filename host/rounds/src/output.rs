//! Writes a safetensors file atomically. The tensors may be written in any order.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::thread;

use safetensors::Dtype;
use schedhost_codec::{Header, TensorLayout};
use tempfile::NamedTempFile;

use crate::error::{Error, Problem, write_error};
use crate::growing::{GrowingFile, ProgressWriter};
use crate::sink::TensorSink;
use crate::tensor::StoredTensor;
use crate::weights_file::WeightsFile;

const FLUSH_BYTES: u64 = 16 << 20;
const TEMP_PREFIX: &str = ".schedhost-";

/// A file that is being written. If it is dropped before it is committed, whatever is at `path`
/// stays unchanged.
pub(crate) struct Output {
    path: PathBuf,
    temp_file: NamedTempFile,
    header: Header,
    data_start: u64,
    progress: ProgressWriter,
}

impl Output {
    /// Starts a file with the metadata and the tensor layouts of `model`.
    pub fn like(model: &WeightsFile, path: &Path) -> Result<Self, Error> {
        Self::create(path, &model.metadata, &model.tensors, |tensor| Some(tensor.dtype))
    }

    /// Starts a file with space for each of `tensors` for which `dtype` returns a type.
    pub fn create(
        path: &Path,
        metadata: &BTreeMap<String, String>,
        tensors: &BTreeMap<String, StoredTensor>,
        dtype: impl Fn(&StoredTensor) -> Option<Dtype>,
    ) -> Result<Self, Error> {
        let layout = tensors.iter().filter_map(|(name, tensor)| {
            let shape = tensor.shape.clone();
            Some(TensorLayout { name: name.clone(), dtype: dtype(tensor)?, shape })
        });
        Self::with_header(path, Header::new(metadata.clone(), layout.collect()))
    }

    pub fn with_header(path: &Path, header: Header) -> Result<Self, Error> {
        // The final rename would replace a device or a FIFO with a regular file.
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(Problem::NotAFile.at(path));
        }
        // The file is created here and not by `tempfile`, so that it gets ordinary permissions and
        // its errors contain no path.
        let temp_file = tempfile::Builder::new()
            .prefix(TEMP_PREFIX)
            .make_in(folder(path), |temp_file| File::create_new(temp_file))
            .map_err(write_error(path))?;
        let encoded = header.encode();
        let data_start = encoded.len() as u64;
        let progress = ProgressWriter::default();
        let output = Self { path: path.to_owned(), temp_file, header, data_start, progress };
        output.sink(0).write(0, &encoded)?;
        Ok(output)
    }

    /// Returns the sink for a tensor that this file was created with.
    pub fn tensor(&self, name: &str) -> TensorSink<'_> {
        self.sink(self.data_start + self.header.offset(name))
    }

    fn sink(&self, start: u64) -> TensorSink<'_> {
        let file = self.temp_file.as_file();
        TensorSink { path: &self.path, file, progress: &self.progress, start }
    }

    /// Returns a handle with which the file can be read as it is written.
    pub fn follow(&self) -> Result<GrowingFile, Error> {
        let file = self.temp_file.as_file().try_clone().map_err(write_error(&self.path))?;
        let size = self.data_start + self.header.data_bytes();
        Ok(GrowingFile { file, size, progress: self.progress.progress() })
    }

    pub fn flush(&self) -> Result<(), Error> {
        self.temp_file.as_file().sync_data().map_err(write_error(&self.path))
    }

    pub fn commit(self) -> Result<(), Error> {
        self.flush()?;
        put_in_place(vec![self])
    }
}

/// Runs `write`, which fills `leader` and `others` at the same pace. Another thread flushes them as
/// they grow, so that little is left to flush at the end.
pub(crate) fn flush_during<T>(
    leader: &Output,
    others: &[&Output],
    write: impl FnOnce() -> T,
) -> Result<T, Error> {
    let size = leader.header.data_bytes();
    if size <= FLUSH_BYTES {
        return Ok(write());
    }
    let progress = leader.progress.progress();
    let flush = || {
        let marks = (FLUSH_BYTES..size).step_by(FLUSH_BYTES as usize);
        for _ in marks.take_while(|&mark| progress.wait_for(mark).is_ok()) {
            [leader].iter().chain(others).try_for_each(|output| output.flush())?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let flusher = thread::Builder::new().spawn_scoped(scope, flush);
        let outcome = panic::catch_unwind(AssertUnwindSafe(write));
        leader.progress.end();
        // The kernel reports a failed flush only once, so this error must not be dropped.
        let flushed = flusher.ok().and_then(|flusher| flusher.join().ok()).unwrap_or(Ok(()));
        flushed.map(|()| outcome.unwrap_or_else(|payload| panic::resume_unwind(payload)))
    })
}

/// Gives outputs that have been flushed their names, durably.
pub(crate) fn put_in_place(outputs: Vec<Output>) -> Result<(), Error> {
    let mut folders = BTreeMap::new();
    for Output { path, temp_file, .. } in outputs {
        temp_file.persist(&path).map_err(|failure| write_error(&path)(failure.error))?;
        folders.insert(folder(&path).to_owned(), path);
    }
    for (folder, path) in folders {
        File::open(folder).and_then(|folder| folder.sync_all()).map_err(write_error(&path))?;
    }
    Ok(())
}

/// Removes the outputs that a killed process left unfinished in `folder`.
pub fn remove_unfinished(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(TEMP_PREFIX) {
            fs::remove_file(entry.path()).ok();
        }
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
