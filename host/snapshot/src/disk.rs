//! Small steps on the file system that several modules share.

use std::{
    ffi::OsString,
    fs::{self, File, Metadata},
    io::{self, Read, Write},
    path::Path,
};

use crate::error::{Context, Error};

/// Up to this many paths are flushed one by one, since flushing the whole file system also waits
/// for whatever other programs have written.
const FEW: usize = 16;

/// The names in `folder`, sorted.
pub fn names(folder: &Path) -> io::Result<Vec<OsString>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

/// What is at `path`, without following a link there.
pub fn inspect(path: &Path) -> Result<Option<Metadata>, Error> {
    fs::symlink_metadata(path).found().cannot("inspect", path)
}

/// Makes `path` a folder, unless something else has the name. A link to a folder does not count.
pub fn claim_folder(path: &Path) -> Result<bool, Error> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            Ok(inspect(path)?.is_some_and(|existing| existing.is_dir()))
        }
        other => other.map(|()| true).cannot("create", path),
    }
}

/// Makes `paths`, which lie on the file system of `root`, survive a power cut.
pub fn flush(
    root: &Path,
    mut paths: impl ExactSizeIterator<Item = impl AsRef<Path>>,
) -> Result<(), Error> {
    if paths.len() <= FEW {
        return paths.try_for_each(|path| flush_one(path.as_ref()));
    }
    #[cfg(target_os = "linux")]
    File::open(root).and_then(|root| Ok(rustix::fs::syncfs(root)?)).cannot("flush", root)?;
    #[cfg(not(target_os = "linux"))]
    rustix::fs::sync();
    flush_one(root)
}

pub fn flush_one(path: &Path) -> Result<(), Error> {
    File::open(path).and_then(|file| file.sync_all()).cannot("flush", path)
}

/// Copies a stream, and keeps a failure to read apart from a failure to write `target`.
pub fn copy(
    mut from: impl Read,
    unreadable: impl FnOnce(io::Error) -> Error,
    mut to: impl Write,
    target: &Path,
) -> Result<u64, Error> {
    let mut buffer = [0; 1 << 16];
    let mut copied = 0;
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(copied),
            Ok(count) => {
                to.write_all(&buffer[..count]).cannot("write", target)?;
                copied += count as u64;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(unreadable(error)),
        }
    }
}

/// A reader that hashes what passes through it.
pub struct Hashing<'a, R>(pub R, pub &'a mut blake3::Hasher);

impl<R: Read> Read for Hashing<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.update(&buffer[..count]);
        Ok(count)
    }
}

/// An advisory lock, held until it is dropped.
pub struct Lock(pub File);

impl Drop for Lock {
    /// Closing is not enough: a child that another thread has just forked shares the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
