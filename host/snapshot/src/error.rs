//! Defines the crate's error type, and helpers that add a path to an I/O error.

use std::{
    io,
    path::{Path, PathBuf},
};

use bytesize::ByteSize;

/// The approximate disk space that a file, folder or link uses in addition to its contents. It
/// is also the least that [`Error::Full`] asks for.
pub(crate) const ENTRY_OVERHEAD_BYTES: u64 = 4096;

/// The reason why files could not be captured, sent or downloaded.
///
/// Messages quote paths with escapes, because some of the paths come from a remote machine.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {path:?}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot read {path:?}: {cause}; make it readable, or list it in .schedhostignore")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("cannot use the ignore rules of {origin}: {cause}; shorten or simplify them")]
    IgnoreRules { origin: String, cause: ignore::Error },
    #[error(
        "the project holds more than {limit}, most of it in {largest}; list what jobs do not need \
         in .schedhostignore, and declare data sets with `data`"
    )]
    ProjectTooLarge { limit: String, largest: String },
    #[error(
        "{path:?} is over {limit}, too large to be read whole; check that it is the right file"
    )]
    FileTooLarge { path: PathBuf, limit: String },
    #[error("{0:?} is not among the stored snapshots and files; submit the job again")]
    Missing(String),
    #[error("{0:?} is damaged; delete it and submit the job again")]
    Damaged(PathBuf),
    #[error("{0:?} is in another version's format; use that schedhost, or submit the job again")]
    Format(PathBuf),
    #[error("the link {0:?} leads back to a folder that holds it; remove it from the data set")]
    Loop(PathBuf),
    #[error("{0:?} is neither a file nor a folder; a data set must be one of those")]
    NotData(PathBuf),
    #[error("the archive from the machine is unusable: {}", .0.to_string().escape_debug())]
    Archive(io::Error),
    #[error("it comes to more than the job's `max_download` of {}; raise that", ByteSize(*.0))]
    DownloadTooLarge(u64),
    #[error("it has too many files, or too long names, to download; have the job pack them")]
    TooManyFiles,
    #[error(
        "the host's disk is full at {folder:?}, where {} or more is needed; make room there",
        ByteSize(*needed)
    )]
    Full { folder: PathBuf, needed: u64 },
    #[error("cannot send the project: {0}")]
    Send(io::Error),
    #[error("the upload of the project is incomplete or malformed: {0}")]
    Upload(io::Error),
}

impl Error {
    /// Returns whether the blob store has nothing under the requested id. A malformed id also
    /// counts as missing.
    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Missing(_))
    }

    /// Wraps an I/O error for a file on the host. A full disk or quota becomes [`Error::Full`].
    pub fn io(action: &'static str, path: &Path, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::Full {
                folder: path.parent().unwrap_or(path).to_owned(),
                needed: ENTRY_OVERHEAD_BYTES,
            },
            _ => Self::Io { action, path: path.to_owned(), cause },
        }
    }
}

/// Attaches the path that an I/O error lacks.
pub(crate) trait Context<T> {
    fn cannot(self, action: &'static str, path: &Path) -> Result<T, Error>;
    /// Reports an unreadable project file, with the hint that the user can leave the file out.
    fn in_project(self, path: &Path) -> Result<T, Error>;
    /// Turns "not found" into `None`.
    fn optional(self) -> io::Result<Option<T>>;
}

impl<T> Context<T> for io::Result<T> {
    fn cannot(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::io(action, path, cause))
    }

    fn in_project(self, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::Unreadable { path: path.to_owned(), cause })
    }

    fn optional(self) -> io::Result<Option<T>> {
        match self {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }
}
