//! A file which says that the database was closed with every job finalized. While the database's
//! files are unchanged, `ps` can tell from the marker alone that it has nothing to list.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path};

use crate::records::VERSION;

const FILE: &str = "settled";

/// A failure is ignored, because the marker only saves time.
pub(crate) fn write(database: &Path) {
    if let Ok(fingerprint) = fingerprint(database) {
        fs::write(database.join(FILE), fingerprint).ok();
    }
}

pub(crate) fn remove(database: &Path) {
    fs::remove_file(database.join(FILE)).ok();
}

pub(crate) fn is_valid(database: &Path) -> bool {
    let Ok(recorded) = fs::read_to_string(database.join(FILE)) else { return false };
    fingerprint(database).is_ok_and(|current| current == recorded)
}

/// Returns text that changes with any write to the database's files.
fn fingerprint(database: &Path) -> io::Result<String> {
    let mut lines = vec![format!("version {VERSION}")];
    for entry in fs::read_dir(database)? {
        let entry = entry?;
        let name = entry.file_name();
        let file = entry.metadata()?;
        if name != FILE {
            let stamp = (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
            lines.push(format!("{name:?} {stamp:?}"));
        }
    }
    lines.sort();
    Ok(lines.join("\n"))
}
