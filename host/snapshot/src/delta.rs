//! Computes the changes that turn one snapshot into another on a machine.

use std::path::PathBuf;

use crate::entry::{Entries, Node, SnapshotEntry};

/// The steps from an older snapshot to a newer: `remove`, `prune`, and then `send`.
#[derive(Clone, Debug, Default)]
pub struct Delta {
    /// The files and links that were deleted or changed, and folders that were
    /// replaced by a file or link.
    pub remove: Vec<PathBuf>,
    /// The deleted folders, deepest first. One in which a set-up command left files must stay.
    pub prune: Vec<PathBuf>,
    pub send: Vec<(PathBuf, SnapshotEntry)>,
}

impl Delta {
    pub(crate) fn between(from: &Entries, to: &Entries) -> Self {
        let mut delta = Self::default();
        for (path, old) in from {
            if delta.remove.last().is_some_and(|removed| path.starts_with(removed)) {
                continue;
            }
            match to.get(path) {
                Some(new) if new.node == old.node => {}
                None if old.node == Node::Folder => delta.prune.push(path.clone()),
                _ => delta.remove.push(path.clone()),
            }
        }
        delta.prune.reverse();
        for (path, new) in to {
            if from.get(path).is_none_or(|old| old.node != new.node) {
                delta.send.push((path.clone(), new.clone()));
            }
        }
        delta
    }

    /// Returns whether the two snapshots have the same contents.
    pub fn is_empty(&self) -> bool {
        self.remove.is_empty() && self.prune.is_empty() && self.send.is_empty()
    }

    /// Returns the number of files and links that are sent.
    pub fn files(&self) -> usize {
        self.send.iter().filter(|(_, entry)| entry.node != Node::Folder).count()
    }

    /// Returns the total size of the files that are sent.
    pub fn bytes(&self) -> u64 {
        self.send.iter().filter_map(|(_, entry)| entry.blob()).map(|blob| blob.size).sum()
    }
}
