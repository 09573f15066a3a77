//! Learns from successive surveys which of a checkpoint's files are logs, and which are finished.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Duration,
};

use schedhost_core::format_duration;
use tokio::time::Instant;

use super::{
    evidence::NumberedSave,
    history::LastSynced,
    listing::{Listing, ListingEntry},
    names::{describe, is_log, is_temporary, is_weights},
    survey::Survey,
};

/// A file of the last save may be rewritten slowly, so it must grow this many times longer than a
/// new file before it counts as a log.
const REWRITE_FACTOR: u32 = 10;

/// What earlier surveys have shown. It is not stored, since a restarted scheduler learns it again.
#[derive(Default)]
pub(super) struct Observations {
    /// The files that have been open or growing at each survey, and since when.
    active: BTreeMap<PathBuf, Instant>,
    /// The files that have been active for long enough to be logs, whatever their names.
    pub appended: BTreeSet<PathBuf>,
    previous: Listing,
}

impl Observations {
    pub fn add(&mut self, survey: &Survey, last_synced: &LastSynced, max_wait: Duration) {
        let mut active = BTreeMap::new();
        let mut appended = BTreeSet::new();
        for (path, entry) in survey.listing.files() {
            let before = self.previous.0.get(path);
            let before = before.filter(|it| it.is_same_file(entry) && it.size <= entry.size);
            let has_grown = before.is_some_and(|it| it.size < entry.size);
            if is_weights(path) || is_temporary(path) || path.as_os_str().is_empty() {
                continue;
            }
            if before.is_some() && self.appended.contains(path) {
                appended.insert(path.clone());
            } else if has_grown || survey.open.contains(path) {
                let since = before.and(self.active.get(path)).copied().unwrap_or_else(Instant::now);
                let factor =
                    if last_synced.listing.0.contains_key(path) { REWRITE_FACTOR } else { 1 };
                if since.elapsed() >= max_wait.saturating_mul(factor) {
                    appended.insert(path.clone());
                }
                active.insert(path.clone(), since);
            }
        }
        self.active = active;
        self.appended = appended;
        self.previous = survey.listing.clone();
    }

    pub fn is_growing(&self, path: &Path) -> bool {
        is_log(path) || self.appended.contains(path)
    }

    /// Describes the first of the `open` files that is needed whole, if there is one.
    fn open_file<'a>(&self, mut open: impl Iterator<Item = &'a PathBuf>) -> Option<String> {
        let path = open.find(|path| !self.is_growing(path))?;
        Some(format!("{} is held open for writing", describe(path)))
    }

    pub fn is_same(&self, one: &Listing, other: &Listing) -> bool {
        one.equals_except(other, |path| self.is_growing(path))
    }

    /// Describes any sign, between two surveys, that the program is saving.
    pub fn activity(
        &self,
        first: &Survey,
        second: &Survey,
        settling_time: Duration,
    ) -> Option<String> {
        let has_changed = !self.is_same(&first.listing, &second.listing);
        let changing = || format!("it changes within every {}", format_duration(settling_time));
        let open = self.open_file(first.open.union(&second.open));
        open.or_else(|| has_changed.then(changing))
    }

    /// Returns whether a file that was new in `first` has been replaced or deleted by `second`.
    /// That distinguishes a program that saves repeatedly from one that is in a single long save.
    pub fn shows_repeated_saves(
        &self,
        first: &Survey,
        second: &Survey,
        last_synced: &LastSynced,
    ) -> bool {
        let is_finished = |(path, entry): &(&PathBuf, &ListingEntry)| {
            !last_synced.listing.has(path, entry)
                && !first.open.contains(*path)
                && !self.is_growing(path)
                && !is_temporary(path)
        };
        let mut finished = first.listing.files().filter(is_finished);
        finished.any(|(path, entry)| {
            second.listing.0.get(path).is_none_or(|it| !it.is_same_file(entry))
        })
    }

    /// Returns the part of a changing checkpoint that is not being written, or why there is none.
    pub fn finished_part(
        &self,
        survey: &Survey,
        last_synced: &LastSynced,
    ) -> Result<Listing, String> {
        let mut listing = survey.listing.without_new_temporaries(&last_synced.listing);
        let mut left_out = None;
        if let Some(save) = NumberedSave::newest(&listing, &last_synced.listing) {
            let open = survey.open.iter().filter(|path| save.contains(path));
            left_out = self.open_file(open).or(save.flaw.clone().map(|flaw| flaw.why));
            if left_out.is_some() {
                listing.0.retain(|path, _| !save.contains(path));
            }
        }
        if let Some(why) =
            self.open_file(survey.open.iter().filter(|it| listing.0.contains_key(*it)))
        {
            return Err(why);
        }
        if !listing.has_new_file(&last_synced.listing, |path| self.is_growing(path)) {
            return Err(left_out.unwrap_or_else(|| "a save is being written".into()));
        }
        Ok(listing)
    }
}
