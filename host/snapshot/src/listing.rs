//! Lists data sets by their file metadata, because they are too large to copy or hash.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::error::{Context, Error};

/// The state of a data set at one moment. The data set itself stays where it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    /// Whether the data set is one file rather than a folder.
    pub is_file: bool,
    /// The keys are relative paths, which serde would refuse as a `PathBuf` unless they were UTF-8.
    files: BTreeMap<OsString, Stamp>,
    folders: BTreeSet<OsString>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Stamp {
    size: u64,
    mtime: (i64, i64),
    /// Tools such as `cp -p` and `rsync` set a file's mtime, but nothing can set its ctime.
    ctime: (i64, i64),
}

impl Listing {
    /// Returns a hex hash that changes whenever a file does. The hash is also the listing's id in
    /// the blob store.
    pub fn id(&self) -> String {
        blake3::hash(&self.encode()).to_string()
    }

    /// Returns the relative paths and sizes of the files, in a fixed order. A data set that is a
    /// single file has one entry with an empty path.
    pub fn files(&self) -> impl Iterator<Item = (&Path, u64)> {
        self.files.iter().map(|(path, stamp)| (Path::new(path), stamp.size))
    }

    /// Returns a hash of each file's size and times, in the order of [`files`](Self::files).
    pub fn stamps(&self) -> impl Iterator<Item = [u8; 16]> {
        self.files.values().map(|stamp| {
            let mut hash = [0; 16];
            let bytes = postcard::to_allocvec(stamp).expect("plain data encodes into memory");
            hash.copy_from_slice(&blake3::hash(&bytes).as_bytes()[..16]);
            hash
        })
    }

    /// Returns the relative paths of the folders. Empty folders matter too, because PyTorch's
    /// `ImageFolder` numbers its classes by their folders.
    pub fn folders(&self) -> impl Iterator<Item = &Path> {
        self.folders.iter().map(Path::new)
    }

    pub fn bytes(&self) -> u64 {
        self.files().map(|(_, size)| size).sum()
    }

    /// Returns the files that have been changed or removed in `later`.
    pub fn changed_in<'a>(&'a self, later: &'a Self) -> impl Iterator<Item = &'a Path> {
        let changed =
            self.files.iter().filter(|(path, stamp)| later.files.get(*path) != Some(stamp));
        changed.map(|(path, _)| Path::new(path))
    }

    /// Returns every file and folder that is not the same in both listings.
    pub fn differences<'a>(&'a self, later: &'a Self) -> impl Iterator<Item = &'a Path> {
        let added = later.files.keys().filter(|path| !self.files.contains_key(*path));
        let folders = self.folders.symmetric_difference(&later.folders);
        self.changed_in(later).chain(added.chain(folders).map(Path::new))
    }

    /// Returns the bytes that are uploaded as a blob.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("plain data encodes into memory")
    }
}

/// Lists the regular files and folders at `path`. No ignore rules apply, and links are followed.
pub fn list(path: &Path) -> Result<Listing, Error> {
    let root = fs::metadata(path).cannot("read the data set", path)?;
    if !root.is_file() && !root.is_dir() {
        return Err(Error::NotData(path.to_owned()));
    }
    let mut listing =
        Listing { is_file: root.is_file(), files: BTreeMap::new(), folders: BTreeSet::new() };
    for entry in WalkDir::new(path).follow_links(true) {
        let entry = entry.map_err(|error| convert_walk_error(error, path))?;
        let name: PathBuf = entry.path().strip_prefix(path).unwrap_or(entry.path()).into();
        if entry.file_type().is_file() {
            let metadata = entry.metadata().map_err(|error| convert_walk_error(error, path))?;
            let stamp = Stamp {
                size: metadata.len(),
                mtime: (metadata.mtime(), metadata.mtime_nsec()),
                ctime: (metadata.ctime(), metadata.ctime_nsec()),
            };
            listing.files.insert(name.into(), stamp);
        } else if entry.file_type().is_dir() && entry.depth() > 0 {
            listing.folders.insert(name.into());
        }
    }
    Ok(listing)
}

fn convert_walk_error(error: walkdir::Error, root: &Path) -> Error {
    let path = error.path().unwrap_or(root).to_owned();
    match error.into_io_error() {
        Some(cause) if cause.kind() == io::ErrorKind::NotFound && path.is_symlink() => {
            Error::Io { action: "follow the link", path, cause }
        }
        Some(cause) => Error::Io { action: "read", path, cause },
        None => Error::Loop(path),
    }
}
