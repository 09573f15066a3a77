use std::{
    io,
    path::{Path, PathBuf},
};

use crate::record::VERSION;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the job database {}: {why}", path.display())]
    Io { path: PathBuf, why: io::Error },
    #[error(
        "the disk of the job database {} is full; make room there, and all that was queued or \
         running is taken up again",
        .0.display()
    )]
    Full(PathBuf),
    #[error("the job database {} is open in another process; try again", .0.display())]
    Locked(PathBuf),
    #[error(
        "the job database {} is damaged ({why}); \
         logs and outputs lie beside it, `schedhost down --all` finds what it rented, \
         and moving it aside starts a new one",
        path.display()
    )]
    Damaged { path: PathBuf, why: String },
    #[error(
        "the job database {} has a record of version {version}, and this schedhost reads version \
         {VERSION}; upgrade schedhost",
        path.display()
    )]
    OtherVersion { path: PathBuf, version: u8 },
    #[error("cannot store a record: {0}")]
    Unstorable(serde_json::Error),
}

impl Error {
    pub(crate) fn from_sled(path: &Path, error: sled::Error) -> Self {
        let path = path.to_owned();
        match error {
            // sled gives this no kind of its own.
            sled::Error::Io(why) if why.to_string().starts_with("could not acquire lock") => {
                Self::Locked(path)
            }
            sled::Error::Io(why) if is_full(&why) => Self::Full(path),
            sled::Error::Io(why) => Self::Io { path, why },
            sled::Error::Corruption { .. } => {
                Self::Damaged { path, why: "a checksum is wrong".into() }
            }
            other => Self::Damaged { path, why: other.to_string() },
        }
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
