//! Provides the small file system helpers that several modules share.

use std::{
    ffi::OsString,
    fs::{self, File, Metadata},
    io::{self, Read, Write},
    path::Path,
};

use rustix::fs::{Mode, OFlags};

use crate::error::{Context, Error};

/// Up to this many paths are flushed one by one, since flushing the whole file system also waits
/// for whatever other programs have written.
const MAX_SINGLE_FLUSHES: usize = 16;

/// Returns the sorted names of the entries in `folder`.
pub fn sorted_names(folder: &Path) -> io::Result<Vec<OsString>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

/// Returns the metadata of `path` without following a link, or `None` if nothing is there.
pub fn inspect(path: &Path) -> Result<Option<Metadata>, Error> {
    fs::symlink_metadata(path).optional().cannot("inspect", path)
}

/// Opens a file for reading up to its current length, so that reading a growing log ends. If the
/// file has become a link or a pipe since the walk, this neither follows it nor blocks on it.
pub fn open_project_file(path: &Path) -> io::Result<io::Take<File>> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let length = file.metadata()?.len();
    Ok(file.take(length))
}

/// Creates the folder `path` if the name is free, and returns whether a folder is now there. A link
/// to a folder does not count.
pub fn ensure_folder(path: &Path) -> Result<bool, Error> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            Ok(inspect(path)?.is_some_and(|existing| existing.is_dir()))
        }
        other => other.map(|()| true).cannot("create", path),
    }
}

/// Flushes `paths` to disk so that they survive a power cut. They must be on the same file system
/// as `root`.
pub fn flush(
    root: &Path,
    mut paths: impl ExactSizeIterator<Item = impl AsRef<Path>>,
) -> Result<(), Error> {
    if paths.len() <= MAX_SINGLE_FLUSHES {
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

/// Copies a stream and returns its length. Errors of reading and of writing are told apart, because
/// their remedies differ.
pub fn copy(
    mut from: impl Read,
    map_read_error: impl FnOnce(io::Error) -> Error,
    mut to: impl Write,
    map_write_error: impl Fn(io::Error) -> Error,
) -> Result<u64, Error> {
    let mut buffer = [0; 1 << 16];
    let mut copied = 0;
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(copied),
            Ok(count) => {
                to.write_all(&buffer[..count]).map_err(&map_write_error)?;
                copied += count as u64;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(map_read_error(error)),
        }
    }
}

/// A reader that hashes the bytes that are read through it.
pub struct HashingReader<'a, R>(pub R, pub &'a mut blake3::Hasher);

impl<R: Read> Read for HashingReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.update(&buffer[..count]);
        Ok(count)
    }
}

/// An advisory file lock, which is released on drop.
pub struct Lock(pub File);

impl Drop for Lock {
    /// Unlocks the file explicitly. Closing it is not enough, because a child that another thread
    /// has just forked shares the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
