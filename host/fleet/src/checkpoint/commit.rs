//! Adds a downloaded version to its slot's history.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use itertools::Itertools;

use super::{
    CheckpointSync, Fetched,
    download::Draft,
    history::{History, Record, StoredCopy},
    listing::{Listing, ListingEntry},
    names::{is_in_numbered_save, is_log, is_weights, may_be_unchanged_by_a_save, pattern},
    store::{LastSynced, version_name},
    survey::Survey,
};
use crate::Error;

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

impl CheckpointSync {
    /// Commits the drafts, oldest first, in one step. The last is what the machine has now.
    ///
    /// Nothing is awaited before the commit, so a task that was cancelled commits nothing.
    pub(super) async fn commit(
        &self,
        survey: &Survey,
        drafts: Vec<(Draft, Integrity)>,
    ) -> Result<Fetched, Error> {
        let last_synced = self.last_synced();
        let before = self.store.history(self.slot);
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

    pub(super) fn commit_history(&self, history: &History) -> Result<(), Error> {
        let shown = history.best(&self.rejected).map(|copy| &copy.version);
        self.store.commit(self.slot, history, shown).map_err(Error::at(&self.store.0))
    }

    /// Returns whether the member has changed only logs in a copy that is another slot's. Such a
    /// copy must not become the member's own, or the member would never again get the other's
    /// saves.
    pub(super) fn is_only_borrowed(&self, listing: &Listing, last_synced: &LastSynced) -> bool {
        let is_own =
            self.store.history(self.slot).0.iter().any(|copy| last_synced.is_of(&copy.version));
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
