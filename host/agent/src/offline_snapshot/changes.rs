//! Compares the states of a checkpoint.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::Duration,
};

use schedhost_protocol::{
    RawPath,
    checkpoint::{Entry, OfflineSnapshot, Survey},
    checkpoint_names::{is_log, is_text},
    member::FileKind,
};

/// The files and links that make up a save, which leaves out whatever is only appended to.
#[derive(PartialEq)]
pub struct Save<'a>(BTreeMap<&'a Path, &'a Entry>);

impl<'a> Save<'a> {
    pub fn new(survey: &'a Survey, appended: &[RawPath]) -> Self {
        let mut entries = by_path(survey);
        entries.retain(|path, entry| entry.kind != FileKind::Folder && !is_log(path));
        for path in appended {
            entries.remove(path.0.as_path());
        }
        Self(entries)
    }

    pub fn of(snapshot: &'a OfflineSnapshot) -> Self {
        Self::new(&snapshot.survey, &snapshot.appended)
    }

    pub fn has_data_written_since(&self, time: Duration) -> bool {
        let is_data = |entry: &Entry| entry.kind == FileKind::File && entry.size > 0;
        self.0.values().any(|entry| is_data(entry) && entry.modified >= time)
    }

    pub fn has(&self, entry: &Entry) -> bool {
        self.0.get(entry.path.0.as_path()).is_some_and(|own| *own == entry)
    }

    pub fn changes_since(&self, earlier: &Save) -> Vec<&'a Entry> {
        self.0.values().copied().filter(|entry| !earlier.has(entry)).collect()
    }

    /// Returns whether this state, which came between the other two, looks like a pause in the save
    /// that `later` went on with. What it added is then still there, and it was more short-lived
    /// than the state before it.
    pub fn is_pause_between(&self, earlier: &Save, later: &Save) -> bool {
        self.changes_since(earlier).iter().all(|entry| later.has(entry))
            && self.time_until(later) < earlier.time_until(self)
    }

    fn time_until(&self, later: &Save) -> Duration {
        let began = self.0.values().map(|entry| entry.modified).max();
        let ended = later.changes_since(self).iter().map(|entry| entry.modified).min();
        ended.unwrap_or_default().saturating_sub(began.unwrap_or_default())
    }
}

/// Returns the text files that are open or have grown, and so are probably logs with unusual names.
pub fn appended_files(first: &Survey, second: &Survey) -> Vec<RawPath> {
    let before = by_path(first);
    let has_grown = |entry: &&Entry| {
        let old = before.get(entry.path.0.as_path());
        old.is_some_and(|old| old.inode == entry.inode && old.size < entry.size)
    };
    let grown = second.entries.0.iter().filter(has_grown).map(|entry| &entry.path);
    let active: BTreeSet<_> = grown.chain(&first.open).chain(&second.open).collect();
    active.into_iter().filter(|path| is_text(path) && !is_log(path)).cloned().collect()
}

/// Returns whether two surveys show one save, of which no file is open for writing.
pub fn is_settled(first: &Survey, second: &Survey, appended: &[RawPath]) -> bool {
    let mut open = first.open.iter().chain(&second.open);
    open.all(|path| is_log(path) || appended.contains(path))
        && Save::new(first, appended) == Save::new(second, appended)
}

pub fn by_path(survey: &Survey) -> BTreeMap<&Path, &Entry> {
    survey.entries.0.iter().map(|entry| (entry.path.0.as_path(), entry)).collect()
}
