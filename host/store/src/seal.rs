//! A note that the database was closed with every job settled. Opening it takes time in proportion
//! to its history, and while its files are as they were left, the note is all that `ps` needs.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path};

use crate::{
    Store,
    record::{Key, Table, VERSION},
};

const FILE: &str = "settled";

impl Store {
    /// For the last user of the database. Without it nothing is lost but time.
    pub fn close(self) {
        self.refresh_backup();
        let is_settled = self.db.scan_prefix(Key::from(Table::Unsettled)).next().is_none();
        let (path, is_stored) = (self.path.clone(), self.db.flush().is_ok());
        drop(self);
        if is_settled && is_stored {
            describe(&path).and_then(|files| fs::write(path.join(FILE), files)).ok();
        }
    }

    /// Whether a closed database is known to have no unsettled job, and to be untouched since.
    pub fn is_settled(path: &Path) -> bool {
        let note = fs::read_to_string(path.join(FILE));
        note.is_ok_and(|note| describe(path).is_ok_and(|files| files == note))
    }
}

/// Before the database is opened.
pub(crate) fn break_seal(path: &Path) {
    fs::remove_file(path.join(FILE)).ok();
}

/// Text that any write to the database's files changes.
fn describe(path: &Path) -> io::Result<String> {
    let mut lines = vec![format!("version {VERSION}")];
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        let (name, file) = (entry.file_name(), entry.metadata()?);
        if name != FILE {
            let stamp = (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
            lines.push(format!("{name:?} {stamp:?}"));
        }
    }
    lines.sort();
    Ok(lines.join("\n"))
}
