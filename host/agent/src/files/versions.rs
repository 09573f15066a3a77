//! Finds and removes the versions of an upload or a build. Their folders are named `NAME-VERSION`.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use super::{
    basic::{read_text, remove},
    pattern::expand,
};
use crate::failure::Result;

pub fn others(version: &Path) -> Vec<PathBuf> {
    let name = version.file_name().and_then(|name| name.to_str()?.rsplit_once('-'));
    let (Some(folder), Some((stem, _))) = (version.parent(), name) else { return Vec::new() };
    let mut others = expand(folder, &format!("{stem}-*"));
    others.retain(|other| other != version);
    others
}

/// Returns the cache folders that any scheduler's members have said they use.
pub fn used_by_members(workdir: &Path) -> BTreeSet<PathBuf> {
    let lists = expand(workdir, "work/*/members/*/uses").into_iter().map(|file| read_text(&file));
    lists.flat_map(|list| list.lines().map(PathBuf::from).collect::<Vec<_>>()).collect()
}

pub fn drop_others(kept: &Path, workdir: &Path) -> Result {
    let others = others(kept);
    if others.is_empty() {
        return Ok(());
    }
    let in_use = used_by_members(workdir);
    others.iter().filter(|other| !in_use.contains(*other)).try_for_each(|other| discard(other))
}

/// Removes a version. What vouches for its contents goes first, in case this is interrupted.
fn discard(version: &Path) -> Result {
    ["done", "upload", "missing"].iter().try_for_each(|name| remove(&version.join(name)))?;
    remove(version)
}
