//! Keeps two requests, of one agent or of several, from working on the same thing.

use std::{fs::File, io::ErrorKind, path::Path};

use rustix::fs::{FlockOperation, flock};

use crate::failure::{Context, Result};

/// A file that is locked until this is dropped, or until its process dies.
pub struct Lock(pub File);

impl Lock {
    /// Waits for the lock. The file and its folder are created if they are missing.
    pub fn wait(path: &Path) -> Result<Self> {
        let file = open(path)?;
        // Some network file systems have no locks. The host's own locks must do there.
        rustix::io::retry_on_intr(|| flock(&file, FlockOperation::LockExclusive)).ok();
        Ok(Self(file))
    }
}

impl Drop for Lock {
    /// Closing the file is not enough, because a child that is just being started shares it.
    fn drop(&mut self) {
        flock(&self.0, FlockOperation::Unlock).ok();
    }
}

fn open(path: &Path) -> Result<File> {
    let open = || {
        super::basic::without_links().read(true).write(true).create(true).truncate(false).open(path)
    };
    match (open(), path.parent()) {
        (Err(error), Some(folder)) if error.kind() == ErrorKind::NotFound => {
            std::fs::create_dir_all(folder).and_then(|()| open())
        }
        (opened, _) => opened,
    }
    .cannot("write", path)
}
