//! Finds the files that a member has created or changed.
//!
//! A finished folder has a file `ready`, which lists the files that the member started with.
//! Whatever differs from that baseline is the job's own work.

use std::{
    collections::HashSet,
    fs::{self, Metadata},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::Path,
};

use schedhost_protocol::member::{Area, Change, Changes, ListChanges, Outputs};
use walkdir::WalkDir;

use crate::{
    failure::Result,
    files::{basic, pattern, queries::kind_of},
};

pub const READY: &str = "ready";

pub fn finish(folder: &Path, outputs: &Outputs) -> Result {
    let mut baseline = Vec::new();
    walk(folder, outputs, |found| {
        baseline.extend(found.record());
        baseline.push(0);
    });
    basic::replace(&folder.join(READY), baseline)
}

pub fn list_changes(ListChanges { folder, outputs }: ListChanges) -> Result<Changes> {
    let Ok(real_project) = fs::canonicalize(folder.join("project")) else {
        return Ok(Changes::default());
    };
    let baseline = fs::read(folder.join(READY)).unwrap_or_default();
    let baseline: HashSet<&[u8]> = baseline.split(|&byte| byte == 0).collect();
    let mut changes = Vec::new();
    let mut has_too_many = false;
    let incomplete = walk(&folder, &outputs, |found| {
        let Some(kind) = kind_of(found.metadata) else { return };
        if baseline.contains(found.record().as_slice()) {
            return;
        }
        has_too_many |= changes.len() == Changes::MAX_CHANGES;
        if !has_too_many {
            changes.push(Change { area: found.area, path: found.path.into(), kind });
        }
    });
    if has_too_many {
        changes.clear();
    }
    Ok(Changes { changes, incomplete, has_too_many, real_project: real_project.into() })
}

struct Found<'a> {
    area: Area,
    path: &'a Path,
    metadata: &'a Metadata,
    /// Whether the file may be a hard link into a cache.
    is_shared: bool,
}

impl Found<'_> {
    /// Returns bytes that change when the file does. A shared file's time of status change is left
    /// out, since each new hard link changes that.
    fn record(&self) -> Vec<u8> {
        let file = self.metadata;
        let changed = if self.is_shared { (0, 0) } else { (file.ctime(), file.ctime_nsec()) };
        let facts = format!(
            "{:x} {} {} {}.{} {}.{}/",
            file.mode(),
            file.len(),
            file.ino(),
            file.mtime(),
            file.mtime_nsec(),
            changed.0,
            changed.1
        );
        [facts.as_bytes(), self.path.as_os_str().as_bytes()].concat()
    }
}

/// Visits every entry that may be a result, and returns the areas that could not be read in full.
fn walk(folder: &Path, outputs: &Outputs, mut visit: impl FnMut(Found)) -> Vec<Area> {
    let project = folder.join("project");
    let data = folder.join("data");
    let mut tops = Vec::new();
    for (index, output) in (0..).zip(&outputs.patterns) {
        let matches = pattern::expand(&project, &output.pattern).into_iter();
        tops.extend(matches.map(|top| (Area::Output(index), &project, top, output.is_in_data)));
    }
    if outputs.includes_everything {
        tops.push((Area::Project, &project, project.clone(), false));
        tops.extend(data.is_dir().then(|| (Area::Data, &data, data.clone(), true)));
    }

    let mut incomplete = Vec::new();
    for (area, root, top, is_shared) in tops {
        for entry in WalkDir::new(top) {
            // An output that is itself a link is followed, while links within a folder stay links.
            let found = entry.ok().and_then(|entry| match entry.depth() {
                0 => Some((fs::metadata(entry.path()).ok()?, entry)),
                _ => Some((entry.metadata().ok()?, entry)),
            });
            match &found {
                Some((metadata, entry)) => {
                    let path = entry.path().strip_prefix(root).unwrap_or(entry.path());
                    visit(Found { area, path, metadata, is_shared });
                }
                None if incomplete.last() == Some(&area) => {}
                None => incomplete.push(area),
            }
        }
    }
    incomplete
}
