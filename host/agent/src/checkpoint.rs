//! Inspects a checkpoint, and takes snapshots of it.

use std::{
    fs::{self, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::Path,
    time::Duration,
};

use schedhost_protocol::{
    Failure, RawPath,
    checkpoint::{
        Entries, Entry, HOST_MARKER, SnapshotCheckpoint, SnapshotKind, Survey, SurveyCheckpoint,
    },
};
use walkdir::WalkDir;

use crate::{
    failure::{Context, Result},
    files::{
        basic::{self, children},
        copy::{Files, copy_tree},
        queries::kind_of,
    },
    process::record,
};

/// A listing fails if a file is deleted while it is being made, so it is tried this many times.
const TRIES: usize = 8;
const MAX_OPEN_FILES: usize = 1000;

pub fn list(path: &Path) -> Result<Entries> {
    let mut listed = try_to_list(path);
    for _ in 1..TRIES {
        if listed.is_err() {
            listed = try_to_list(path);
        }
    }
    let entries = listed.cannot("list", path)?;
    if entries.len() > Entries::MAX_LENGTH {
        return Err(Failure::new(format!("it has over {} entries", Entries::MAX_LENGTH)));
    }
    Ok(Entries(entries))
}

/// Also tells the member's supervisor that it need not take snapshots by itself.
pub fn survey_for_host(request: &SurveyCheckpoint) -> Result<Survey> {
    basic::touch(&request.member_folder.join(HOST_MARKER)).ok();
    survey(request)
}

pub fn survey(request: &SurveyCheckpoint) -> Result<Survey> {
    let mut survey = survey_with(request, Entries::default());
    survey.entries = list(&request.path)?;
    Ok(survey)
}

pub fn snapshot(
    SnapshotCheckpoint { checkpoint, to, kind }: SnapshotCheckpoint,
) -> Result<[Survey; 2]> {
    if let Some(folder) = to.parent() {
        basic::remove(folder)?;
        fs::create_dir(folder).cannot("create", folder)?;
    }
    let before = survey(&checkpoint)?;
    let how = if kind == SnapshotKind::Links { Files::LinkedOnly } else { Files::Copied };
    copy_tree(&before.real_path, &to, how).ok();
    let after = survey_with(&checkpoint, list(&checkpoint.path)?);
    Ok([before, after])
}

fn survey_with(
    SurveyCheckpoint { path, member_folder }: &SurveyCheckpoint,
    entries: Entries,
) -> Survey {
    let real_path = fs::canonicalize(&path.0).unwrap_or_else(|_| path.0.clone());
    let statuses = record::process_folders(member_folder).into_iter().map(|it| it.join("status"));
    let free_bytes = |path: &Path| {
        let disk = rustix::fs::statvfs(path).ok()?;
        Some(disk.f_bavail.saturating_mul(disk.f_frsize))
    };
    Survey {
        entries,
        open: open_for_writing(&real_path),
        now: basic::now(),
        ended: statuses.filter_map(|status| basic::modified(&status)).max(),
        free_bytes: [&real_path, &member_folder.0]
            .into_iter()
            .filter_map(|it| free_bytes(it))
            .min(),
        real_path: real_path.into(),
    }
}

/// Lists a checkpoint. If it is itself a link, that is followed, while links within stay links.
fn try_to_list(root: &Path) -> io::Result<Vec<Entry>> {
    let Some(top) = fs::metadata(root).optional()? else { return Ok(Vec::new()) };
    let root = fs::canonicalize(root)?;
    let mut entries = Vec::from_iter(describe(&root, &root, &top));
    for entry in WalkDir::new(&root).min_depth(1).into_iter().take(Entries::MAX_LENGTH) {
        let entry = entry?;
        entries.extend(describe(&root, entry.path(), &entry.metadata()?));
    }
    Ok(entries)
}

fn describe(root: &Path, path: &Path, metadata: &Metadata) -> Option<Entry> {
    Some(Entry {
        path: path.strip_prefix(root).ok()?.into(),
        kind: kind_of(metadata)?,
        size: metadata.len(),
        inode: metadata.ino(),
        born: birth_time(path, metadata),
        modified: basic::modified_of(metadata),
    })
}

/// With musl, the standard library does not ask for the time of birth.
#[cfg(target_os = "linux")]
fn birth_time(path: &Path, _: &Metadata) -> Option<Duration> {
    use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
    let found = statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::BTIME).ok()?;
    let is_known = found.stx_mask & StatxFlags::BTIME.bits() != 0;
    let seconds = found.stx_btime.tv_sec.try_into().ok().filter(|_| is_known)?;
    Some(Duration::new(seconds, found.stx_btime.tv_nsec))
}

#[cfg(not(target_os = "linux"))]
fn birth_time(_: &Path, metadata: &Metadata) -> Option<Duration> {
    metadata.created().ok().map(basic::since_1970)
}

/// Returns the files below `root` that some process has open for writing. Only Linux tells.
fn open_for_writing(root: &Path) -> Vec<RawPath> {
    let processes = children("/proc".as_ref()).into_iter();
    let descriptors = processes.flat_map(|process| children(&process.join("fd")));
    let open_file = |descriptor: std::path::PathBuf| {
        let target = fs::read_link(&descriptor).ok()?;
        let path = target.strip_prefix(root).ok()?;
        // The link's own mode says how the file was opened.
        let is_written = fs::symlink_metadata(&descriptor).ok()?.mode() & 0o200 != 0;
        let is_deleted = path.as_os_str().as_encoded_bytes().ends_with(b" (deleted)");
        (is_written && !is_deleted).then(|| path.into())
    };
    descriptors.filter_map(open_file).take(MAX_OPEN_FILES).collect()
}
