//! Tracks the host's copies of one slot's checkpoint, and which of them a member may start from.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use schedhost_core::Timestamp;
use serde::{Deserialize, Serialize};

use super::listing::Listing;

/// The most copies in doubt that are kept ahead of a trusted one.
const MAX_IN_DOUBT: usize = 3;
/// The most copies that stay set aside when an attempt ends without success.
const MAX_SET_ASIDE: usize = 3;
/// Two slots' saves count as one step if they are this many times closer than the next save is.
const CLOSENESS: u32 = 4;

/// A version's folder, which is not removed while this is held.
pub(super) type Version = Arc<PathBuf>;

/// What a member's checkpoint was when it last agreed with a version, or with the snapshot.
#[derive(Clone, Default)]
pub(super) struct LastSynced {
    /// The version's folder name, which is empty for the project's snapshot.
    pub version: OsString,
    pub listing: Listing,
}

impl LastSynced {
    pub fn new(version: Option<&Version>, listing: Listing) -> Self {
        let id = version.and_then(|version| version.file_name());
        Self { version: id.unwrap_or_default().to_owned(), listing }
    }

    pub fn is_of(&self, version: &Version) -> bool {
        version.file_name() == Some(&self.version)
    }
}

/// What is known about one copy. The default describes a trusted copy.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    /// The name of the copy's folder.
    pub version: String,
    /// Names the save that the copy holds. A copy in which only logs are newer keeps the name.
    pub save: String,
    /// Why the save may be incomplete.
    pub doubt: Option<String>,
    /// Whether the save only looks whole, since the program did not end cleanly.
    pub is_presumed_whole: bool,
    /// Whether the copy is kept only for the user to look at.
    pub is_set_aside: bool,
    /// Whether the program had written only logs and the like.
    pub has_no_save: bool,
    /// Whether the program may resume from one of those logs, such as `model.out`.
    pub has_ambiguous_logs: bool,
    /// When the save was written, on the host's clock.
    pub saved_at: Option<Timestamp>,
    /// The patterns of the save's main files, by which a later save is recognised.
    pub main_files: BTreeSet<String>,
    /// The targets of links that lead out of the checkpoint, which are never made on the host.
    pub outside_links: BTreeMap<String, String>,
}

impl Record {
    /// Returns whether the save before this one must be kept.
    pub fn needs_fallback(&self) -> bool {
        self.doubt.is_some() || self.is_presumed_whole
    }
}

#[derive(Clone)]
pub(super) struct StoredCopy {
    pub record: Record,
    pub version: Version,
}

/// One slot's copies, with the newest first.
#[derive(Clone, Default)]
pub(super) struct History(pub Vec<StoredCopy>);

impl History {
    /// Returns the saves that a member may start from. `rejected` names those that attempts failed
    /// on.
    pub fn saves<'a>(
        &'a self,
        rejected: &'a BTreeSet<String>,
    ) -> impl Iterator<Item = &'a StoredCopy> {
        self.0.iter().filter(|StoredCopy { record, .. }| {
            !record.is_set_aside && !record.has_no_save && !rejected.contains(&record.save)
        })
    }

    /// Returns the newest save, or else the logs that the program wrote before any save.
    pub fn best<'a>(&'a self, rejected: &'a BTreeSet<String>) -> Option<&'a StoredCopy> {
        self.saves(rejected).next().or_else(|| self.0.iter().find(|copy| copy.record.has_no_save))
    }

    /// Returns the logs that count as a save, since the program has written nothing more like one.
    pub fn ambiguous_logs(&self) -> Option<&StoredCopy> {
        let has_only_logs = self.0.iter().all(|copy| copy.record.has_no_save);
        self.0.first().filter(|copy| has_only_logs && copy.record.has_ambiguous_logs)
    }

    /// Returns the save that was made together with `other`, which is another slot's newest, unless
    /// that save is this slot's newest too.
    pub fn older_match<'a>(
        &'a self,
        other: &Record,
        rejected: &'a BTreeSet<String>,
    ) -> Option<&'a StoredCopy> {
        let then = other.saved_at?;
        let distance = |copy: &StoredCopy| -> Option<Duration> {
            let at = copy.record.saved_at?;
            Some(at.since(then).max(then.since(at)))
        };
        let mut saves = self.saves(rejected);
        let lead = saves.next()?.record.saved_at?.since(then);
        saves
            .filter(|copy| !copy.record.main_files.is_disjoint(&other.main_files))
            .filter(|copy| distance(copy).is_some_and(|distance| distance < lead / CLOSENESS))
            .min_by_key(|copy| distance(copy))
    }

    /// Sets aside the saves that a member did not start from, once it has made a new one. They are
    /// the `rejected` ones, and any that are newer than the copy that the member last synced.
    pub fn set_aside_passed_over(&mut self, last_synced: &LastSynced, rejected: &BTreeSet<String>) {
        let newer =
            self.0.iter().position(|copy| last_synced.is_of(&copy.version)).unwrap_or_default();
        for (index, StoredCopy { record, .. }) in self.0.iter_mut().enumerate() {
            record.is_set_aside |= index < newer || rejected.contains(&record.save);
        }
    }

    /// Replaces the copy that holds the same save, or adds `copy` as the newest if there is none.
    pub fn update(&mut self, copy: StoredCopy) {
        match self.0.iter_mut().find(|known| known.record.save == copy.record.save) {
            Some(known) => *known = copy,
            None => self.0.insert(0, copy),
        }
    }

    /// Forgets all but the best copy and those that a warning has promised to keep.
    pub fn drop_fallbacks(&mut self, rejected: &BTreeSet<String>) {
        let best = self.best(rejected).map(|copy| copy.record.version.clone());
        self.0.retain(|StoredCopy { record, .. }| {
            record.is_set_aside
                || rejected.contains(&record.save)
                || best.as_ref() == Some(&record.version)
        });
    }

    /// Forgets the oldest copies that were set aside, so that repeated failures do not fill the
    /// disk.
    pub fn limit_set_aside(&mut self) {
        let mut count = 0;
        self.0.retain(|StoredCopy { record, .. }| {
            count += usize::from(record.is_set_aside);
            !record.is_set_aside || count <= MAX_SET_ASIDE
        });
    }

    /// Forgets the copies that no fallback can reach. It keeps `trusted` trusted ones, and all
    /// that were set aside.
    pub fn prune(&mut self, trusted: usize) {
        let mut in_doubt = 0;
        let mut trusted_kept = 0;
        let mut has_logs = false;
        self.0.retain(|StoredCopy { record, .. }| {
            let has_newer_save = in_doubt + trusted_kept > 0;
            if record.is_set_aside {
                true
            } else if record.has_no_save {
                let is_kept = !has_newer_save && !has_logs;
                has_logs |= is_kept;
                is_kept
            } else if trusted_kept >= trusted {
                false
            } else if record.needs_fallback() {
                in_doubt += 1;
                in_doubt <= MAX_IN_DOUBT
            } else {
                trusted_kept += 1;
                true
            }
        });
    }
}
