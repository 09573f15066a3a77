//! A copy of the database as it was found. sled cuts a damaged log short while it opens it, before
//! anybody can know that it was damaged.

use std::{
    fs::{self, DirBuilder},
    io, iter,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

/// In a database of which a copy has been kept.
const KEPT: &str = "kept";

/// Removed when dropped, unless it is kept.
pub(crate) struct Spare(PathBuf);

impl Spare {
    /// None if there is no database yet, or no room: a full disk must not lock anybody out.
    pub fn of(database: &Path) -> Option<Self> {
        let spare = Self(database.with_extension("opening"));
        fs::remove_dir_all(&spare.0).ok();
        copy(database, &spare.0).ok().map(|()| spare)
    }

    /// Only the first copy of a database is kept, since it shows the damage as it was. Those of
    /// earlier databases stay too.
    pub fn keep(self, database: &Path) {
        if database.join(KEPT).exists() {
            return;
        }
        let numbered = (2..).map(|number| format!("damaged-{number}"));
        let mut places =
            iter::once("damaged".into()).chain(numbered).map(|end| self.0.with_extension(end));
        if places
            .find(|place| !place.exists())
            .is_some_and(|place| fs::rename(&self.0, place).is_ok())
        {
            fs::write(database.join(KEPT), "").ok();
        }
    }

    /// For a database that is sound, perhaps again.
    pub fn forget(database: &Path) {
        fs::remove_file(database.join(KEPT)).ok();
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).ok();
    }
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return fs::copy(from, to).map(drop);
    }
    DirBuilder::new().mode(0o700).create(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy(&from.join(&name), &to.join(name))
    })
}
