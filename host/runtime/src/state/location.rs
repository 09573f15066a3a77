//! Follows a state folder that is moved or copied along with its project.
//!
//! A job records its project's path. The database therefore lists every path that the state folder
//! has had, so that a project still knows its own jobs after it has been renamed.

use std::path::{Path, PathBuf};

use anyhow::Result;
use schedhost_store::{Filter, Store, settings::LOCATIONS};

use super::privacy::DEFAULT_NAME;

/// Returns a canonical path that stays the same when the folder, or one above it, is removed.
pub(super) fn stable_path(folder: &Path) -> PathBuf {
    let resolve =
        |above: &Path| Some(above.canonicalize().ok()?.join(folder.strip_prefix(above).ok()?));
    folder.ancestors().skip(1).find_map(resolve).unwrap_or_else(|| folder.to_owned())
}

/// Adds the state folder's present path to the store's list. Returns the path that it had before,
/// if that was another.
pub(super) fn record(store: &Store, folder: &Path) -> Result<Option<PathBuf>> {
    let here = stable_path(folder);
    let mut locations = match store.setting(LOCATIONS)? {
        Some(locations) => locations,
        None => Vec::from_iter(guess_former_location(store)?),
    };
    // JSON cannot hold a path that is not UTF-8.
    if locations.last() == Some(&here) || here.to_str().is_none() {
        return Ok(None);
    }
    let former = locations.last().cloned();
    locations.retain(|location| *location != here);
    locations.push(here);
    store.put_setting(LOCATIONS, &locations)?;
    Ok(former)
}

/// Returns the paths under which `project` may have submitted jobs to this store.
pub fn paths_of_project(store: &Store, project: &Path) -> Result<Vec<PathBuf>> {
    let locations: Vec<PathBuf> = store.setting(LOCATIONS)?.unwrap_or_default();
    if locations.last() != Some(&project.join(DEFAULT_NAME)) {
        return Ok(vec![project.to_owned()]);
    }
    let inside_project = locations.iter().filter(|location| location.ends_with(DEFAULT_NAME));
    Ok(inside_project.filter_map(|location| location.parent()).map(Path::to_owned).collect())
}

/// Guesses where the folder used to be, because release 0.1.0 kept no list of locations. If the
/// first job's project folder is gone, the project was probably moved from there.
fn guess_former_location(store: &Store) -> Result<Option<PathBuf>> {
    let first = store.find(&Filter::default())?.last().transpose()?;
    let moved = first.filter(|job| !job.spec.project.exists());
    Ok(moved.map(|job| job.spec.project.join(DEFAULT_NAME)))
}
