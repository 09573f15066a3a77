//! Describes what is to be uploaded.

use std::{
    fs::{self, File},
    hash::{Hash, Hasher},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use crate::Error;

/// Roughly the bytes that an entry takes in a batch, beyond its name and its contents.
const ENTRY_OVERHEAD_BYTES: u64 = 32;

#[derive(Hash)]
pub(crate) struct UploadEntry {
    /// The path on the machine, relative to the destination folder.
    pub path: PathBuf,
    pub contents: Contents,
}

#[derive(Hash)]
pub(crate) enum Contents {
    Folder,
    /// Sets a folder's time, in seconds since 1970. It must come after the folder's entries.
    FolderTime(u64),
    File {
        source: PathBuf,
        size: u64,
        origin: FileOrigin,
    },
    Growing(Arc<GrowingFile>),
    Link(PathBuf),
    /// A second name for an earlier entry's file.
    SameAs(PathBuf),
    /// A file that is part of this program.
    Embedded {
        bytes: std::borrow::Cow<'static, [u8]>,
        is_executable: bool,
    },
}

/// A file on the host that is still being written, from its start to its end.
pub struct GrowingFile {
    pub file: File,
    /// The size that the file will have.
    pub size: u64,
    /// Blocks until the file has this many bytes, and fails if it never will.
    pub wait_for: Box<dyn Fn(u64) -> io::Result<()> + Send + Sync>,
}

/// The contents are not known yet, so it is the entry's path that must identify an upload.
impl Hash for GrowingFile {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.size.hash(state);
    }
}

impl GrowingFile {
    pub(super) fn read(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        (self.wait_for)(offset + length)?;
        let mut bytes = vec![0; length as usize];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }
}

#[derive(Hash)]
pub(crate) enum FileOrigin {
    /// The source is in the blob store, and must have this hash.
    Blob { hash: [u8; 32], is_executable: bool, modified: u64 },
    /// The source is an ordinary file. It keeps its executable bit, and gets this time if given.
    Disk { modified: Option<SystemTime> },
}

impl UploadEntry {
    pub fn new(path: impl Into<PathBuf>, contents: Contents) -> Self {
        Self { path: path.into(), contents }
    }

    /// Returns the bytes that the entry adds to an upload.
    pub(super) fn cost(&self) -> u64 {
        let contents = match &self.contents {
            Contents::File { size, .. } => *size,
            Contents::Growing(file) => file.size,
            Contents::Embedded { bytes, .. } => bytes.len() as u64,
            Contents::Link(target) | Contents::SameAs(target) => target.as_os_str().len() as u64,
            Contents::Folder | Contents::FolderTime(_) => 0,
        };
        ENTRY_OVERHEAD_BYTES + self.path.as_os_str().len() as u64 + contents
    }
}

impl Contents {
    /// Describes a file or a link on the host as it is now, with its time.
    pub fn of(source: &Path) -> Result<Self, Error> {
        let found = fs::symlink_metadata(source).map_err(Error::at(source))?;
        if found.is_symlink() {
            return fs::read_link(source).map(Self::Link).map_err(Error::at(source));
        }
        let origin = FileOrigin::Disk { modified: found.modified().ok() };
        Ok(Self::File { source: source.to_owned(), size: found.len(), origin })
    }
}

/// Returns an id for these entries. It may differ between releases, which only costs a resumption.
pub(super) fn identify(entries: &[UploadEntry]) -> String {
    let mut hasher = std::hash::DefaultHasher::new();
    entries.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
