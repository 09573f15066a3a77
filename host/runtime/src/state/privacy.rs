//! Keeps other Unix users out of a state folder, whoever created it.

use std::{
    fs::{self, DirBuilder, Metadata, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::Path,
};

/// The name of a project's own state folder.
pub(super) const DEFAULT_NAME: &str = ".schedhost";
const FOLDERS: [&str; 4] = ["db", "jobs", "rentals", "snapshots"];
const FILES: [&str; 4] = [".gitignore", "lock", "scheduler.log", "socket"];

/// Creates the folder if it is missing, and closes it to other users.
///
/// `SCHEDHOST_STATE_DIR` may name a folder that has other uses, such as a home folder or a group's
/// scratch space. Its mode is then left alone, and only our own entries are closed.
pub(super) fn create(folder: &Path) -> io::Result<()> {
    create_private(folder)?;
    let mut has_other_uses = false;
    let mut ours = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_name().to_str().is_some_and(is_our_name) {
            ours.push(entry.path());
        } else {
            has_other_uses = true;
        }
    }
    let metadata = folder.metadata()?;
    let is_sticky = metadata.mode() & 0o1000 != 0;
    let is_dedicated = folder.ends_with(DEFAULT_NAME) || !(has_other_uses || is_sticky);
    if is_dedicated && is_owned(&metadata) {
        restrict_to_owner(folder);
        let ignore_file = folder.join(".gitignore");
        if !ignore_file.exists() {
            // On a full disk, `ps` and `kill` must still work.
            fs::write(ignore_file, "*\n").ok();
        }
        return Ok(());
    }
    for name in FOLDERS {
        create_private(&folder.join(name))?;
    }
    for path in ours.iter().filter(|path| !path.ends_with(".gitignore")) {
        restrict_to_owner(path);
    }
    Ok(())
}

pub(crate) fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Takes away all access by others to something that this user owns. A failure is ignored, because
/// some file systems have no modes.
pub(crate) fn restrict_to_owner(path: &Path) {
    if let Ok(metadata) = path.metadata()
        && is_owned(&metadata)
        && metadata.mode() & 0o077 != 0
    {
        fs::set_permissions(path, Permissions::from_mode(metadata.mode() & 0o7700)).ok();
    }
}

fn is_owned(metadata: &Metadata) -> bool {
    metadata.uid() == rustix::process::geteuid().as_raw()
}

fn is_our_name(name: &str) -> bool {
    let database_prefixes = [
        "db.archive",
        "db.damaged",
        "db.opening",
        "db.rebuilding",
        "db.replaced",
        "db.reserve",
        "db.series",
    ];
    FOLDERS.contains(&name)
        || FILES.contains(&name)
        || database_prefixes.iter().any(|start| name.starts_with(start))
}
