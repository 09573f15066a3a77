//! A copy of the database as it was found. sled cuts a damaged log short while it opens it, before
//! anybody can know that it was damaged.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

/// Removed when dropped, unless it is kept.
pub(crate) struct Spare(PathBuf);

impl Spare {
    /// None if there is no database yet, or no room: a full disk must not lock anybody out.
    pub fn of(database: &Path) -> Option<Self> {
        let spare = Self(database.with_extension("opening"));
        fs::remove_dir_all(&spare.0).ok();
        copy(database, &spare.0).ok().map(|()| spare)
    }

    /// An earlier one stays, since it shows the damage as it first was.
    pub fn keep(self) {
        fs::rename(&self.0, self.0.with_extension("damaged")).ok();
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
    fs::create_dir(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy(&from.join(&name), &to.join(name))
    })
}
