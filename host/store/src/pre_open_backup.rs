//! A copy of a database that is made before it is opened. sled truncates a damaged log while it
//! opens it, so without the copy the records after the damage would be lost for good.

use std::{
    fs::{self, DirBuilder},
    io, iter,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

/// This file marks a damaged database of which a copy has been kept.
const KEPT_MARKER: &str = "kept";

/// The copy is deleted when this is dropped, unless it has been kept.
pub(crate) struct PreOpenBackup(PathBuf);

impl PreOpenBackup {
    /// Returns `None` if there is no database yet, or no room: a full disk must not lock users out.
    pub fn create(database: &Path) -> Option<Self> {
        let backup = Self(database.with_extension("opening"));
        fs::remove_dir_all(&backup.0).ok();
        copy(database, &backup.0).ok()?;
        Some(backup)
    }

    /// Keeps the copy as `db.damaged`, or under a numbered name if that is taken. Only the first copy
    /// of a damaged database is kept, because later ones are made after sled has truncated it.
    pub fn keep(self, database: &Path) {
        if database.join(KEPT_MARKER).exists() {
            return;
        }
        let numbered = (2..).map(|number| format!("damaged-{number}"));
        let extensions = iter::once("damaged".into()).chain(numbered);
        let mut paths = extensions.map(|extension| self.0.with_extension(extension));
        if let Some(path) = paths.find(|path| !path.exists())
            && fs::rename(&self.0, path).is_ok()
        {
            fs::write(database.join(KEPT_MARKER), "").ok();
        }
    }

    /// Lets a copy be kept again, should a database that was repaired be damaged anew.
    pub fn mark_as_sound(database: &Path) {
        fs::remove_file(database.join(KEPT_MARKER)).ok();
    }
}

impl Drop for PreOpenBackup {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).ok();
    }
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return fs::copy(from, to).map(drop);
    }
    DirBuilder::new().mode(0o700).create(to)?;
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        copy(&from.join(&name), &to.join(name))?;
    }
    Ok(())
}
