//! Data sets, which are too large to copy or hash.

use std::{
    fs, io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

use crate::error::{Context, Error};

/// A data set: a file or folder that stays where it is.
#[derive(Clone, Debug)]
pub struct Listing {
    /// A hash in hex that changes with any file's relative name, size or mtime.
    pub id: String,
    /// Whether the data set is one file rather than a folder.
    pub is_file: bool,
    /// Relative paths and sizes, sorted. A single file is one entry with an empty path.
    pub files: Vec<(PathBuf, u64)>,
}

/// Lists the regular files at `path`. No ignore rules apply, and links are followed.
pub fn list(path: &Path) -> Result<Listing, Error> {
    let root = fs::metadata(path).cannot("read the data set", path)?;
    if !root.is_file() && !root.is_dir() {
        return Err(Error::NotData(path.to_owned()));
    }
    let mut hasher = blake3::Hasher::new();
    let mut files = Vec::new();
    for entry in WalkDir::new(path).follow_links(true).sort_by_file_name() {
        let entry = entry.map_err(|error| explain(error, path))?;
        if !entry.file_type().is_file() {
            continue;
        }
        let metadata = entry.metadata().map_err(|error| explain(error, path))?;
        let name = entry.path().strip_prefix(path).unwrap_or(entry.path());
        hasher.update(name.as_os_str().as_bytes()).update(b"\0");
        hasher.update(&metadata.len().to_le_bytes());
        hasher.update(&metadata.mtime().to_le_bytes()).update(&metadata.mtime_nsec().to_le_bytes());
        files.push((name.to_owned(), metadata.len()));
    }
    Ok(Listing { id: hasher.finalize().to_string(), is_file: root.is_file(), files })
}

fn explain(error: walkdir::Error, root: &Path) -> Error {
    let path = error.path().unwrap_or(root).to_owned();
    match error.into_io_error() {
        Some(cause) if cause.kind() == io::ErrorKind::NotFound && path.is_symlink() => {
            Error::Io { action: "follow the link", path, cause }
        }
        Some(cause) => Error::Io { action: "read", path, cause },
        None => Error::Loop(path),
    }
}
