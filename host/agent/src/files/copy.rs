//! Copies a file or a folder with its links, modes and times.

use std::{
    fs::{self, File, FileTimes, FileType, Metadata},
    io::{self, Read},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, symlink},
    panic,
    path::{Path, PathBuf},
    thread,
};

use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

use super::basic::{self, open};
use crate::failure::{Context, Result};

/// A further thread pays off for each this many files, up to `MAX_THREADS`.
const FILES_PER_THREAD: usize = 200;
const MAX_THREADS: usize = 4;
/// The unit in which a file's blocks are counted.
const BLOCK_BYTES: u64 = 512;

#[derive(Clone, Copy, PartialEq)]
pub enum Files {
    Copied,
    /// Files become hard links where the file system allows that, and copies elsewhere.
    Linked,
    /// Files become hard links or are left out, so that the copy takes no room.
    LinkedOnly,
}

/// Copies `from` to `to`, which must not exist. Sockets and the like are left out.
pub fn copy_tree(from: &Path, to: &Path, how: Files) -> Result {
    let kind = fs::symlink_metadata(from).cannot("read", from)?.file_type();
    let mut pending = vec![(from.to_owned(), to.to_owned(), kind)];
    let mut folders = Vec::new();
    let mut files = Vec::new();
    while let Some((from, to, kind)) = pending.pop() {
        if !kind.is_dir() {
            files.push((from, to, kind));
            continue;
        }
        fs::create_dir(&to).cannot("create", &to)?;
        for entry in fs::read_dir(&from).cannot("read", &from)? {
            let entry = entry.cannot("read", &from)?;
            let kind = entry.file_type().cannot("read", &from)?;
            pending.push((entry.path(), to.join(entry.file_name()), kind));
        }
        folders.push((from, to));
    }
    copy_in_parallel(&files, how)?;
    for (from, to) in folders.iter().rev() {
        if let (Ok(original), Ok(copy)) = (fs::metadata(from), File::open(to)) {
            copy_attributes(&original, &copy);
        }
    }
    Ok(())
}

/// Replaces the file `to`, in one step, with a hard link to `from` or else with a copy.
pub fn replace_with_link(from: &Path, to: &Path) -> Result {
    let draft = to.with_extension("link");
    basic::remove(&draft)?;
    copy_tree(from, &draft, Files::Linked)?;
    basic::rename(&draft, to)
}

fn copy_in_parallel(files: &[(PathBuf, PathBuf, FileType)], how: Files) -> Result {
    let copy_all = |files: &[(PathBuf, PathBuf, FileType)]| {
        files.iter().try_for_each(|(from, to, kind)| copy_entry(from, to, *kind, how))
    };
    if files.len() < 2 * FILES_PER_THREAD {
        return copy_all(files);
    }
    let cpus = thread::available_parallelism().map_or(1, usize::from);
    let threads = (files.len() / FILES_PER_THREAD).min(MAX_THREADS).min(cpus);
    // Neighbours stay together, because only one file can be created in a folder at a time.
    thread::scope(|scope| {
        let parts = files.chunks(files.len().div_ceil(threads));
        let workers: Vec<_> = parts.map(|part| scope.spawn(move || copy_all(part))).collect();
        workers
            .into_iter()
            .try_for_each(|it| it.join().unwrap_or_else(|it| panic::resume_unwind(it)))
    })
}

fn copy_entry(from: &Path, to: &Path, kind: FileType, how: Files) -> Result {
    if kind.is_symlink() {
        return symlink(fs::read_link(from).cannot("read", from)?, to).cannot("create", to);
    }
    if !kind.is_file() {
        return Ok(());
    }
    let is_linked = how != Files::Copied && fs::hard_link(from, to).is_ok();
    if is_linked || how == Files::LinkedOnly {
        return Ok(());
    }
    let mut original = open(from).cannot("read", from)?;
    let metadata = original.metadata().cannot("read", from)?;
    let mode = metadata.permissions().mode();
    let mut copy =
        File::options().write(true).create_new(true).mode(mode).open(to).cannot("write", to)?;
    if metadata.blocks() < metadata.len() / BLOCK_BYTES {
        copy_sparse(&original, &copy, metadata.len()).cannot("write", to)?;
    } else if metadata.len() > 0 {
        io::copy(&mut original, &mut copy).cannot("write", to)?;
    }
    copy_attributes(&metadata, &copy);
    Ok(())
}

/// Copies a file without filling its holes, since a database may reserve far more than it uses.
fn copy_sparse(mut original: &File, mut copy: &File, length: u64) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match seek(original, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return copy.set_len(length),
            start => start?,
        };
        end = seek(original, SeekFrom::Hole(start))?;
        seek(original, SeekFrom::Start(start))?;
        seek(copy, SeekFrom::Start(start))?;
        io::copy(&mut (&mut original).take(end - start), &mut copy)?;
    }
}

/// Some file systems refuse to set times and modes, and only `make` would miss them.
pub fn copy_attributes(original: &Metadata, copy: &File) {
    copy.set_permissions(original.permissions()).ok();
    original.modified().and_then(|time| copy.set_times(FileTimes::new().set_modified(time))).ok();
}
