//! Entering a downloaded version in its slot's history.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use itertools::Itertools;

use super::{
    CheckpointSync, Fetched,
    download::Draft,
    history::{History, Record, StoredCopy},
    listing::{Entry, Listing},
    names::{is_in_numbered_save, is_log, is_occasional, is_weights, pattern},
    shelf::{LastSynced, version_name},
    survey::Survey,
};
use crate::Error;

/// The most patterns that a record keeps of a save's main files.
const MAX_MAIN_FILES: usize = 32;
/// No file that a program writes when it starts, such as its settings, is this large.
const LARGE_FILE: u64 = 1 << 20;

/// How far a downloaded version can be trusted.
pub(super) enum Verdict {
    Trusted,
    /// It looks whole, although the program did not end cleanly. The save before it is kept.
    PresumedWhole,
    /// It may be incomplete, for this reason. A member starts from it, with a fallback.
    InDoubt(String),
    /// It shows this sign of being incomplete. It is kept, but no member starts from it.
    Torn(String),
}

impl CheckpointSync {
    /// Commits the drafts, oldest first, in one step. The last is what the machine has now.
    ///
    /// Nothing is awaited before the commit, so a task that was cancelled commits nothing.
    pub(super) async fn commit(
        &self,
        survey: &Survey,
        drafts: Vec<(Draft, Verdict)>,
    ) -> Result<Fetched, Error> {
        let memo = self.memo();
        let before = self.shelf.history(self.slot);
        let mut history = before.clone();
        let (mut is_progress, mut doubt) = (false, None);
        for (draft, verdict) in &drafts {
            let mut record = Record {
                version: version_name(&draft.version),
                save: version_name(&draft.version),
                outside_links: draft.outside_links.clone(),
                ..Record::default()
            };
            let version = draft.version.clone();
            if !matches!(verdict, Verdict::Torn(_)) && !is_new_save(draft, &memo, &before) {
                match before.0.iter().find(|copy| memo.is_of(&copy.version)) {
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
            let written = written(draft, &memo.listing);
            let modified = written.iter().filter_map(|(_, entry)| entry.modified()).max();
            record.saved_at = modified.map(|time| survey.on_host_clock(time));
            record.main_files = main_files(&written);
            match verdict {
                Verdict::Trusted => {}
                Verdict::PresumedWhole => record.is_presumed_whole = true,
                Verdict::InDoubt(why) => {
                    record.doubt = Some(why.clone());
                    doubt = Some(format!("is in doubt, because {why}"));
                }
                Verdict::Torn(why) => {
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
                history.set_aside_passed_over(&memo, &self.rejected);
            }
            history.0.insert(0, StoredCopy { record, version });
        }
        // A gang may have to go back one save, to the step that its slowest member reached.
        history.prune(if self.is_in_gang { 2 } else { 1 });
        self.store(&history)?;
        drop((before, history));

        let Some((last, _)) = drafts.into_iter().next_back() else { return Ok(Fetched::Unchanged) };
        self.remember(Some(&last.version), last.listing)?;
        self.tidy().await;
        Ok(Fetched::Saved { is_progress, doubt, warnings: last.warnings })
    }

    pub(super) fn store(&self, history: &History) -> Result<(), Error> {
        let shown = history.best(&self.rejected).map(|copy| &copy.version);
        self.shelf.commit(self.slot, history, shown).map_err(Error::at(&self.shelf.0))
    }

    /// Whether the member has changed nothing but logs in a copy that is another slot's. That
    /// does not make it the member's own, or the member would never again get the other's saves.
    pub(super) fn is_only_borrowed(&self, listing: &Listing, memo: &LastSynced) -> bool {
        let is_own = self.shelf.history(self.slot).0.iter().any(|copy| memo.is_of(&copy.version));
        !memo.version.is_empty() && !is_own && listing.equals_except(&memo.listing, is_log)
    }
}

/// The files that the program has saved since `earlier`.
fn written<'a>(draft: &'a Draft, earlier: &Listing) -> Vec<(&'a PathBuf, &'a Entry)> {
    let changed = draft.listing.files().filter(|(path, entry)| !earlier.has(path, entry));
    let (growing, fixed): (Vec<_>, Vec<_>) =
        changed.filter(|(path, _)| !is_log(path)).partition(|(path, _)| draft.is_growing(path));
    if fixed.is_empty() { growing } else { fixed }
}

/// Whether a file's name alone shows that a save wrote it.
fn is_main(path: &Path) -> bool {
    is_in_numbered_save(path) || (is_weights(path) && !is_occasional(path))
}

/// The patterns of the weights and the numbered files, or else of the file that was written last.
fn main_files(written: &[(&PathBuf, &Entry)]) -> BTreeSet<String> {
    let mut main = written.iter().filter(|(path, _)| is_main(path)).collect_vec();
    if main.is_empty() {
        let rank = |path: &Path, entry: &Entry| (!is_occasional(path), entry.modified());
        main = written.iter().max_set_by_key(|(path, entry)| rank(path, entry));
    }
    main.into_iter().map(|(path, _)| pattern(path)).unique().take(MAX_MAIN_FILES).collect()
}

/// Whether the program has saved. One that writes its settings and then fails to load a save that
/// is in doubt has not, and must not hide that save behind a newer copy.
fn is_new_save(draft: &Draft, memo: &LastSynced, history: &History) -> bool {
    if draft.listing.equals_except(&memo.listing, is_log) {
        return false;
    }
    let mut records = history.0.iter().map(|copy| &copy.record);
    let newest = records.find(|record| !record.is_set_aside && !record.has_no_save);
    if newest.is_none_or(|record| !record.needs_fallback() || record.main_files.is_empty()) {
        return true;
    }
    let largest = memo.listing.files().map(|(_, entry)| entry.size).max().unwrap_or_default();
    written(draft, &memo.listing).iter().any(|(path, entry)| {
        is_main(path)
            || history.0.iter().any(|copy| copy.record.main_files.contains(&pattern(path)))
            || entry.size >= LARGE_FILE.max(largest / 2)
    })
}
