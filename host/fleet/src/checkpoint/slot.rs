//! Keeps the host's copies of one slot's checkpoint, and adds downloaded versions to them.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    path::{Path, PathBuf},
};

use itertools::Itertools;

use super::{
    draft::Draft,
    history::{History, LastSynced, Record, StoredCopy, Version},
    listing::{Listing, ListingEntry, checkpoint_name},
    names::{is_in_numbered_save, is_log, is_weights, may_be_unchanged_by_a_save, pattern},
    store::{CheckpointStore, version_name},
    survey::Survey,
};
use crate::{Error, error::blocking};

/// The most patterns that a record keeps of a save's main files.
const MAX_MAIN_FILES: usize = 32;
/// No file that a program writes when it starts, such as its settings, is this large.
const LARGE_FILE: u64 = 1 << 20;

/// How far a downloaded version can be trusted.
pub(super) enum Integrity {
    Trusted,
    /// The save looks whole, although the program did not end cleanly. The save before it is kept.
    PresumedWhole,
    /// The save may be incomplete, for this reason. A member starts from it, with a fallback.
    InDoubt(String),
    /// The save shows this sign of being incomplete. It is kept, but no member starts from it.
    Torn(String),
}

/// The outcome of one try to copy a checkpoint to the host.
pub enum Fetched {
    /// A new copy is committed.
    Saved {
        /// Whether the copy holds a new save that the job can resume from.
        is_progress: bool,
        /// What is or may be wrong with the copy, as the end of a sentence about the checkpoint.
        doubt: Option<String>,
        /// Names the entries that were left out.
        warnings: Vec<String>,
    },
    /// There is nothing new to copy.
    Unchanged,
    /// A save is being written. The text says how that was detected.
    Unsettled(String),
}

impl Fetched {
    /// Combines this outcome with that of the try just before it.
    pub(super) fn after(self, earlier: Self) -> Self {
        let Self::Saved { is_progress: was_progress, warnings: earlier_warnings, .. } = &earlier
        else {
            return self;
        };
        let Self::Saved { is_progress, doubt, warnings } = self else { return earlier };
        let warnings = earlier_warnings.iter().cloned().chain(warnings).unique().collect();
        Self::Saved { is_progress: is_progress || *was_progress, doubt, warnings }
    }
}

/// One member's view of its slot's copies on the host.
pub(super) struct Slot {
    pub store: CheckpointStore,
    pub number: u32,
    pub member_index: usize,
    /// The checkpoint's path within the project.
    pub relative_path: PathBuf,
    pub is_in_gang: bool,
    /// The saves that attempts have failed on.
    pub rejected: BTreeSet<String>,
}

impl Slot {
    /// Returns the name that the checkpoint has within each version.
    pub fn name(&self) -> Result<&OsStr, Error> {
        checkpoint_name(&self.relative_path)
    }

    pub async fn tidy(&self) {
        let store = self.store.clone();
        tokio::task::spawn_blocking(move || store.tidy()).await.ok();
    }

    pub fn last_synced(&self) -> LastSynced {
        self.store.last_synced(self.member_index).unwrap_or_default()
    }

    pub fn record_synced(&self, version: Option<&Version>, listing: Listing) -> Result<(), Error> {
        let last_synced = LastSynced::new(version, listing);
        self.store
            .set_last_synced(self.member_index, &last_synced)
            .map_err(Error::at(&self.store.0))
    }

    /// Returns the copy that was last synced, possibly another slot's, if the host still has it.
    pub fn last_synced_copy(&self, last_synced: &LastSynced) -> Option<StoredCopy> {
        let slots = std::iter::once(self.number).chain(self.store.slots());
        slots
            .flat_map(|slot| self.store.history(slot).0)
            .find(|copy| last_synced.is_of(&copy.version))
    }

    pub async fn list_version(&self, version: &Version) -> Result<Listing, Error> {
        let root = version.join(self.name()?);
        blocking(move || Listing::of(&root).map_err(Error::at(&root))).await
    }

    /// Commits the drafts, oldest first, in one step. The last is what the machine has now.
    ///
    /// Nothing is awaited before the commit, so a task that was cancelled commits nothing.
    pub async fn commit(
        &self,
        survey: &Survey,
        drafts: Vec<(Draft, Integrity)>,
    ) -> Result<Fetched, Error> {
        let last_synced = self.last_synced();
        let before = self.store.history(self.number);
        let mut history = before.clone();
        let mut is_progress = false;
        let mut doubt = None;
        for (draft, integrity) in &drafts {
            let mut record = Record {
                version: version_name(&draft.version),
                save: version_name(&draft.version),
                outside_links: draft.outside_links.clone(),
                ..Record::default()
            };
            let version = draft.version.clone();
            if !matches!(integrity, Integrity::Torn(_))
                && !is_new_save(draft, &last_synced, &before)
            {
                match before.0.iter().find(|copy| last_synced.is_of(&copy.version)) {
                    Some(base) => {
                        let Record { version, outside_links, .. } = record;
                        record = Record { version, outside_links, ..base.record.clone() };
                    }
                    None => record.has_no_save = true,
                }
                record.has_ambiguous_logs = record.has_no_save && draft.listing.is_ambiguous();
                history.update(StoredCopy { record, version });
                continue;
            }
            let written = written(draft, &last_synced.listing);
            let modified = written.iter().filter_map(|(_, entry)| entry.modified()).max();
            record.saved_at = modified.map(|time| survey.on_host_clock(time));
            record.main_files = main_files(&written);
            match integrity {
                Integrity::Trusted => {}
                Integrity::PresumedWhole => record.is_presumed_whole = true,
                Integrity::InDoubt(why) => {
                    record.doubt = Some(why.clone());
                    doubt = Some(format!("is in doubt, because {why}"));
                }
                Integrity::Torn(why) => {
                    record.is_set_aside = true;
                    let place = version.join(self.name()?);
                    doubt = Some(format!(
                        "was cut short: {why}. It will not be restored, and is kept in {}",
                        place.display()
                    ));
                }
            }
            if !record.is_set_aside && !is_progress {
                is_progress = true;
                history.set_aside_passed_over(&last_synced, &self.rejected);
            }
            history.0.insert(0, StoredCopy { record, version });
        }
        // A gang may have to go back one save, to the step that its slowest member reached.
        history.prune(if self.is_in_gang { 2 } else { 1 });
        self.commit_history(&history)?;
        drop((before, history));

        let Some((last, _)) = drafts.into_iter().next_back() else { return Ok(Fetched::Unchanged) };
        self.record_synced(Some(&last.version), last.listing)?;
        self.tidy().await;
        Ok(Fetched::Saved { is_progress, doubt, warnings: last.warnings })
    }

    pub fn commit_history(&self, history: &History) -> Result<(), Error> {
        let shown = history.best(&self.rejected).map(|copy| &copy.version);
        self.store.commit(self.number, history, shown).map_err(Error::at(&self.store.0))
    }

    /// Returns whether the member has changed only logs in a copy that is another slot's. Such a
    /// copy must not become the member's own, or the member would never again get the other's
    /// saves.
    pub fn is_only_borrowed(&self, listing: &Listing, last_synced: &LastSynced) -> bool {
        let is_own =
            self.store.history(self.number).0.iter().any(|copy| last_synced.is_of(&copy.version));
        !last_synced.version.is_empty()
            && !is_own
            && listing.equals_except(&last_synced.listing, is_log)
    }
}

/// Returns the files that the program has saved since `earlier`.
fn written<'a>(draft: &'a Draft, earlier: &Listing) -> Vec<(&'a PathBuf, &'a ListingEntry)> {
    let changed = draft.listing.files().filter(|(path, entry)| !earlier.has(path, entry));
    let (growing, fixed): (Vec<_>, Vec<_>) =
        changed.filter(|(path, _)| !is_log(path)).partition(|(path, _)| draft.is_growing(path));
    if fixed.is_empty() { growing } else { fixed }
}

/// Returns whether a file's name alone shows that a save wrote it.
fn is_main(path: &Path) -> bool {
    is_in_numbered_save(path) || (is_weights(path) && !may_be_unchanged_by_a_save(path))
}

/// Returns the patterns of the weights and numbered files, or else of the file written last.
fn main_files(written: &[(&PathBuf, &ListingEntry)]) -> BTreeSet<String> {
    let mut main = written.iter().filter(|(path, _)| is_main(path)).collect_vec();
    if main.is_empty() {
        let rank = |path: &Path, entry: &ListingEntry| {
            (!may_be_unchanged_by_a_save(path), entry.modified())
        };
        main = written.iter().max_set_by_key(|(path, entry)| rank(path, entry));
    }
    main.into_iter().map(|(path, _)| pattern(path)).unique().take(MAX_MAIN_FILES).collect()
}

/// Returns whether the draft holds a new save. A program that writes its settings and then fails to
/// load a save that is in doubt has not saved, and must not hide that save behind a newer copy.
fn is_new_save(draft: &Draft, last_synced: &LastSynced, history: &History) -> bool {
    if draft.listing.equals_except(&last_synced.listing, is_log) {
        return false;
    }
    let mut records = history.0.iter().map(|copy| &copy.record);
    let newest = records.find(|record| !record.is_set_aside && !record.has_no_save);
    if newest.is_none_or(|record| !record.needs_fallback() || record.main_files.is_empty()) {
        return true;
    }
    let largest =
        last_synced.listing.files().map(|(_, entry)| entry.size).max().unwrap_or_default();
    written(draft, &last_synced.listing).iter().any(|(path, entry)| {
        is_main(path)
            || history.0.iter().any(|copy| copy.record.main_files.contains(&pattern(path)))
            || entry.size >= LARGE_FILE.max(largest / 2)
    })
}
