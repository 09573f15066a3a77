//! The store's errors. Each message says what the user can do.

use std::{
    io,
    path::{Path, PathBuf},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the job database {}: {why}", path.display())]
    Io { path: PathBuf, why: io::Error },
    #[error(
        "the disk of the job database {} is full; make room there, and the jobs that were queued \
         or running will continue",
        .0.display()
    )]
    Full(PathBuf),
    #[error(
        "the job database {} must be converted for this version of schedhost, and its disk is \
         full; nothing was changed; make room there for a second copy of it, and try again",
        .0.display()
    )]
    NoRoomToMigrate(PathBuf),
    #[error("the job database {} is open in another process; try again", .0.display())]
    Locked(PathBuf),
    #[error(
        "the job database {} is damaged ({why}); \
         logs and outputs are stored beside it, `schedhost down --all` finds what it rented, \
         and moving it aside starts a new one",
        path.display()
    )]
    Damaged { path: PathBuf, why: String },
    #[error(
        "the archived jobs in {} are damaged ({why}); their logs and outputs and all other jobs \
         are intact; move that folder aside to continue without their records",
        path.display()
    )]
    DamagedArchive { path: PathBuf, why: String },
    #[error(
        "the metric series in {} are damaged ({why}); the jobs' records, latest metrics and logs \
         are intact; remove that folder to continue without those series",
        path.display()
    )]
    DamagedSeries { path: PathBuf, why: String },
    #[error(
        "the job database {} has a record of version {version}, and this schedhost reads version \
         {supported}; upgrade schedhost",
        path.display()
    )]
    NewerVersion { path: PathBuf, version: u8, supported: u8 },
    #[error("cannot store a record: {0}")]
    Unstorable(serde_json::Error),
}

impl Error {
    pub(crate) fn damaged(path: &Path, why: impl ToString) -> Self {
        Self::Damaged { path: path.to_owned(), why: why.to_string() }
    }

    pub(crate) fn from_io(path: &Path, why: io::Error) -> Self {
        match why.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Self::Full(path.to_owned())
            }
            _ => Self::Io { path: path.to_owned(), why },
        }
    }

    pub(crate) fn from_sled(path: &Path, error: sled::Error) -> Self {
        match error {
            // sled has no error kind for a held lock, so only the text shows it.
            sled::Error::Io(why) if why.to_string().starts_with("could not acquire lock") => {
                Self::Locked(path.to_owned())
            }
            sled::Error::Io(why) => Self::from_io(path, why),
            sled::Error::Corruption { .. } => Self::damaged(path, "a checksum is wrong"),
            // sled blames its own earlier versions, which schedhost has never used.
            sled::Error::Unsupported(_) => {
                Self::damaged(path, "its files are not in the expected format")
            }
            other => Self::damaged(path, other),
        }
    }

    /// Damage to the archive has another remedy than damage to the live database.
    pub(crate) fn in_archive(self) -> Self {
        match self {
            Self::Damaged { path, why } => Self::DamagedArchive { path, why },
            other => other,
        }
    }

    /// Damage to the metric series loses no job, and has its own remedy.
    pub(crate) fn in_series(self) -> Self {
        match self {
            Self::Damaged { path, why } => Self::DamagedSeries { path, why },
            other => other,
        }
    }
}
