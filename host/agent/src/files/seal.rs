//! Guards cached files that jobs get hard links to, and so could change.
//!
//! A cache folder has a file `sealed`. Any file that is newer than that was written in place.

use std::{
    fs::{self, Metadata, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use schedhost_protocol::{RawPath, files::FindModified, member::FindChangedData};
use walkdir::WalkDir;

use super::basic::{self, modified, modified_of, read_text, touch, within};
use crate::failure::{Context, Result};

pub const SEALED: &str = "sealed";
/// The clocks of Linux's file systems tick at least this often.
const LONGEST_TICK: Duration = Duration::from_millis(20);

pub fn seal(root: &Path, folders: &[RawPath]) -> Result {
    let sealed = root.join(SEALED);
    touch(&sealed)?;
    let now = modified(&sealed);
    for (path, metadata) in folders.iter().flat_map(|folder| files(&root.join(&folder.0))) {
        if Some(modified_of(&metadata)) > now {
            basic::refresh(&path);
        }
    }
    touch(&sealed)?;
    // A write in the clock's present tick would not count as newer.
    let clock = basic::draft_of(&sealed);
    let began = Instant::now();
    while touch(&clock).is_ok()
        && modified(&clock) <= modified(&sealed)
        && began.elapsed() < LONGEST_TICK
    {
        thread::sleep(Duration::from_millis(1));
    }
    basic::remove(&clock)
}

/// Makes shared data read-only. Readers write to lock files, and create missing ones.
pub fn protect(data: &Path) -> Result {
    for (path, metadata) in files(data) {
        let is_empty_lock = path.extension() == Some("lock".as_ref()) && metadata.len() == 0;
        if is_empty_lock || path.ends_with("lock.mdb") {
            basic::remove(&path)?;
        } else if metadata.mode() & 0o222 != 0 {
            let read_only = Permissions::from_mode(metadata.mode() & 0o7555);
            fs::set_permissions(&path, read_only).cannot("protect", &path)?;
        }
    }
    Ok(())
}

pub fn total_bytes(data: &Path) -> u64 {
    files(data).map(|(_, metadata)| metadata.len()).sum()
}

pub fn find_modified(FindModified { root, folders }: FindModified) -> Result<Option<RawPath>> {
    let found = folders.iter().find_map(|folder| first_modified(&root, folder));
    Ok(found.and_then(|path| Some(path.strip_prefix(&root.0).ok()?.into())))
}

/// The marker `shared-N` names the cache folder, and the path there that the member's copy is
/// linked to. The reply is relative to that copy.
pub fn find_changed_data(
    FindChangedData { folder, index }: FindChangedData,
) -> Result<Option<RawPath>> {
    let marker = read_text(&folder.join(format!("shared-{index}")));
    let mut lines = marker.lines().map(Path::new);
    let (Some(cache), Some(data), Some(ready)) =
        (lines.next(), lines.next(), modified(&folder.join("ready")))
    else {
        return Ok(None);
    };
    // The cache tells whether anything was changed, unless it has been replaced since.
    let sealed = modified(&cache.join(SEALED)).filter(|&sealed| sealed <= ready);
    if sealed.is_some() && first_modified(cache, data).is_none() {
        return Ok(None);
    }
    // The member's own copy tells what: a shared file has several links, or is read-only.
    let is_changed = |(_, file): &(PathBuf, Metadata)| {
        let time = modified_of(file);
        time >= ready && Some(time) > sealed && (file.nlink() > 1 || file.mode() & 0o200 == 0)
    };
    let copy = folder.join(format!("data/{index}"));
    let found = files(&copy).find(is_changed);
    Ok(found.and_then(|(path, _)| Some(path.strip_prefix(&copy).ok()?.into())))
}

fn first_modified(root: &Path, folder: &Path) -> Option<PathBuf> {
    let sealed = modified(&root.join(SEALED))?;
    let found = files(&within(root, folder)).find(|(_, file)| modified_of(file) > sealed);
    found.map(|(path, _)| path)
}

fn files(top: &Path) -> impl Iterator<Item = (PathBuf, Metadata)> + use<> {
    let entries = WalkDir::new(top).follow_root_links(false).into_iter().flatten();
    let files = entries.filter(|entry| entry.file_type().is_file());
    files.filter_map(|entry| entry.metadata().ok().map(|found| (entry.into_path(), found)))
}
