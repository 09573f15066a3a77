//! Copies a checkpoint while its program runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Duration,
};

use schedhost_core::format_duration;
use tokio::time::{Instant, sleep};

use super::{
    CheckpointSync, Fetched,
    commit::Integrity,
    evidence::{NumberedSave, Rewrite},
    listing::{Listing, ListingEntry},
    names::{describe, is_ambiguous_log, is_log, is_temporary, is_weights},
    store::LastSynced,
    survey::{Snapshot, Survey},
};
use crate::Error;

/// A checkpoint that keeps changing is waited for this long, or for one period if that is longer.
const MIN_WAIT: Duration = Duration::from_secs(8);
/// A file of the last save may be rewritten slowly, so it must grow this many times longer than a
/// new file before it counts as a log.
const REWRITE_FACTOR: u32 = 10;
/// Changes to logs alone are copied once in this many periods.
const PERIODS_PER_LOG_COPY: u32 = 6;
/// The shares of the settling time that are tried in turn as a gap between two saves.
const GAPS: [f32; 10] = [0.5, 0.25, 0.25, 0.25, 0.12, 0.12, 0.06, 0.0, 0.0, 0.0];

/// What earlier surveys have shown. It is not stored, since a restarted scheduler learns it again.
#[derive(Default)]
pub(super) struct Observations {
    /// The files that have been open or growing at each survey, and since when.
    active: BTreeMap<PathBuf, Instant>,
    /// The files that have been active for long enough to be logs, whatever their names.
    appended: BTreeSet<PathBuf>,
    previous: Listing,
    /// Since when the checkpoint has been changing at each check.
    changing_since: Option<Instant>,
    /// Since when a save has looked unfinished.
    flawed_since: Option<Instant>,
    /// The time of the last copy, or else of the first check.
    copied_at: Option<Instant>,
    /// The snapshot that the next download needs, because files changed during the last one.
    snapshot: Option<Snapshot>,
}

impl Observations {
    fn add(&mut self, survey: &Survey, last_synced: &LastSynced, max_wait: Duration) {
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

    fn is_growing(&self, path: &Path) -> bool {
        is_log(path) || self.appended.contains(path)
    }

    /// Describes the first of the `open` files that is needed whole, if there is one.
    fn open_file<'a>(&self, mut open: impl Iterator<Item = &'a PathBuf>) -> Option<String> {
        let path = open.find(|path| !self.is_growing(path))?;
        Some(format!("{} is held open for writing", describe(path)))
    }

    fn is_same(&self, one: &Listing, other: &Listing) -> bool {
        one.equals_except(other, |path| self.is_growing(path))
    }

    /// Returns whether a file that was new in `first` has been replaced or deleted by `second`.
    /// That distinguishes a program that saves repeatedly from one that is in a single long save.
    fn shows_repeated_saves(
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
    fn finished_part(&self, survey: &Survey, last_synced: &LastSynced) -> Result<Listing, String> {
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

impl CheckpointSync {
    /// Copies the checkpoint if it has changed and no save is half written.
    pub async fn fetch(&mut self) -> Result<Fetched, Error> {
        let last_synced = self.last_synced();
        let first = self.observe(&last_synced).await?;
        let copied_at = *self.observations.copied_at.get_or_insert_with(Instant::now);
        if !self.is_worth_copying(&first.listing, &last_synced, copied_at) {
            self.observations.changing_since = None;
            self.observations.flawed_since = None;
            return Ok(Fetched::Unchanged);
        }
        sleep(self.settling_time()).await;
        let second = self.observe(&last_synced).await?;
        // A file that may be either a save or a log is copied only when it is closed and unchanged.
        if second.listing.is_ambiguous()
            && (second.open.iter().any(|path| is_ambiguous_log(path))
                || !first.listing.equals_except(&second.listing, |path| !is_ambiguous_log(path)))
        {
            return Ok(Fetched::Unchanged);
        }
        let Some(why) = self.activity(&first, &second) else {
            self.observations.changing_since = None;
            return self.fetch_settled(second, &last_synced).await;
        };
        let since = *self.observations.changing_since.get_or_insert_with(Instant::now);
        if since.elapsed() < self.max_wait()
            && !self.observations.shows_repeated_saves(&first, &second, &last_synced)
        {
            return Ok(Fetched::Unsettled(why));
        }
        self.fetch_between_saves(second, &last_synced, why).await
    }

    /// Describes the writing that is still going on in the checkpoint, if there is any.
    pub(super) async fn ongoing_write(&self) -> Result<Option<String>, Error> {
        let first = self.survey().await?;
        sleep(self.settling_time()).await;
        Ok(self.activity(&first, &self.survey().await?))
    }

    fn max_wait(&self) -> Duration {
        self.every().max(MIN_WAIT)
    }

    async fn observe(&mut self, last_synced: &LastSynced) -> Result<Survey, Error> {
        let survey = self.survey().await?;
        let max_wait = self.max_wait();
        self.observations.add(&survey, last_synced, max_wait);
        Ok(survey)
    }

    fn is_worth_copying(
        &self,
        listing: &Listing,
        last_synced: &LastSynced,
        copied_at: Instant,
    ) -> bool {
        let are_logs_due = copied_at.elapsed() / PERIODS_PER_LOG_COPY >= self.every();
        // Logs alone wait for the first save, so that a job that shows a checkpoint has one.
        let has_new_logs = !last_synced.version.is_empty()
            && !listing.equals_except(&last_synced.listing, |_| false);
        let has_changes = if listing.is_ambiguous() {
            !last_synced.listing.has_data_except(is_log)
                && listing.has_new_file(&last_synced.listing, |path| !is_ambiguous_log(path))
        } else {
            listing.has_data_except(is_log)
                && (!listing.equals_except(&last_synced.listing, is_log)
                    || (has_new_logs && are_logs_due))
        };
        has_changes && !self.is_only_borrowed(listing, last_synced)
    }

    /// Describes any sign, between two surveys, that the program is saving.
    fn activity(&self, first: &Survey, second: &Survey) -> Option<String> {
        let has_changed = !self.observations.is_same(&first.listing, &second.listing);
        let changing =
            || format!("it changes within every {}", format_duration(self.settling_time()));
        let open = self.observations.open_file(first.open.union(&second.open));
        open.or_else(|| has_changed.then(changing))
    }

    async fn fetch_settled(
        &mut self,
        survey: Survey,
        last_synced: &LastSynced,
    ) -> Result<Fetched, Error> {
        let numbered = NumberedSave::newest(&survey.listing, &last_synced.listing);
        let flaw = numbered.and_then(|save| save.flaw).map(|flaw| flaw.why);
        let flaw = flaw.or_else(|| self.unfinished_rewrite(&survey.listing, last_synced));
        if let Some(flaw) = &flaw {
            let flawed_for = self.record_flaw();
            if flawed_for < self.longest_pause() {
                return Ok(Fetched::Unsettled(flaw.clone()));
            }
        }
        let is_changed =
            |path: &&PathBuf| survey.listing.0.get(*path) != last_synced.listing.0.get(*path);
        let appended =
            self.observations.appended.iter().find(|path| !is_log(path) && is_changed(path));
        let appended = appended.map(|path| format!("{} was being written", describe(path)));
        let integrity = flaw.or(appended).map_or(Integrity::Trusted, Integrity::InDoubt);

        let snapshot = self.observations.snapshot.filter(|_| survey.has_room_for_snapshot());
        if let Some(kind) = snapshot {
            let [_, after] = self.take_snapshot(kind).await?;
            if let Some(why) = self.activity(&survey, &after) {
                self.remove_snapshot().await;
                return Ok(Fetched::Unsettled(why));
            }
        }
        self.copy(&survey, survey.listing.clone(), snapshot, integrity).await
    }

    /// Copies a checkpoint that never stops changing, in the longest gap that can be found.
    async fn fetch_between_saves(
        &mut self,
        mut survey: Survey,
        last_synced: &LastSynced,
        why: String,
    ) -> Result<Fetched, Error> {
        let kind = self.observations.snapshot.unwrap_or(Snapshot::Links);
        let snapshot = survey.has_room_for_snapshot().then_some(kind);
        let mut obstacle = why.clone();
        for share in GAPS {
            let part = self.observations.finished_part(&survey, last_synced);
            sleep(self.settling_time().mul_f32(share)).await;
            let (before, after) = match (&part, snapshot) {
                (Ok(_), Some(kind)) => {
                    let [before, after] = self.take_snapshot(kind).await?;
                    (Some(before), after)
                }
                _ => (None, self.survey().await?),
            };
            // With no gap to wait for, the nearer of the two earlier surveys is enough.
            let part = match before.filter(|_| share == 0.0) {
                Some(before) => self.observations.finished_part(&before, last_synced),
                None => part,
            };
            survey = after;
            match (part, self.observations.finished_part(&survey, last_synced)) {
                (Ok(earlier), Ok(listing)) if self.observations.is_same(&earlier, &listing) => {
                    if let Some(flaw) = self.unfinished_rewrite(&listing, last_synced) {
                        let flawed_for = self.record_flaw();
                        if flawed_for < self.longest_pause() {
                            obstacle = flaw;
                            continue;
                        }
                    }
                    return self.copy(&survey, listing, snapshot, Integrity::InDoubt(why)).await;
                }
                (_, Err(why)) => obstacle = why,
                _ => {}
            }
        }
        self.remove_snapshot().await;
        Ok(Fetched::Unsettled(obstacle))
    }

    fn unfinished_rewrite(&self, listing: &Listing, last_synced: &LastSynced) -> Option<String> {
        // The project's own files were not written by a save, so they are no guide to one.
        if last_synced.version.is_empty() {
            return None;
        }
        let rewrite = Rewrite::find(listing, &last_synced.listing, |path, _, _| {
            !self.observations.is_growing(path)
        });
        rewrite.flaw(self.longest_pause()).map(|flaw| flaw.why)
    }

    /// Records that a save looks unfinished, and returns for how long it has. Within the longest
    /// pause the save may yet be finished. After that it is copied, and marked as in doubt.
    fn record_flaw(&mut self) -> Duration {
        self.observations.flawed_since.get_or_insert_with(Instant::now).elapsed()
    }

    async fn copy(
        &mut self,
        survey: &Survey,
        listing: Listing,
        snapshot: Option<Snapshot>,
        integrity: Integrity,
    ) -> Result<Fetched, Error> {
        let growing = listing.files().map(|(path, _)| path);
        let growing = growing.filter(|path| self.observations.is_growing(path)).cloned().collect();
        // A writer that has died leaves its file closed and unchanged, so `fetch_last` must judge
        // it.
        let downloaded = if self.has_failed().await {
            None
        } else {
            Some(self.download(survey, listing, growing, snapshot).await)
        };
        if snapshot.is_some() {
            self.remove_snapshot().await;
        }
        match downloaded {
            Some(Ok(Some(draft))) if !self.has_failed().await => {
                self.observations.flawed_since = None;
                self.observations.copied_at = Some(Instant::now());
                self.commit(survey, vec![(draft, integrity)]).await
            }
            Some(Ok(Some(draft))) => {
                self.partial_download = Some((draft.version, draft.listing));
                Ok(Fetched::Unchanged)
            }
            None => Ok(Fetched::Unchanged),
            Some(Ok(None)) => {
                let next = if snapshot.is_some() { Snapshot::Copies } else { Snapshot::Links };
                self.observations.snapshot = Some(next);
                Ok(Fetched::Unsettled("it changes faster than it can be copied".into()))
            }
            Some(Err(error)) => {
                // Hard links fail across file systems, and for another user's files.
                if snapshot.is_some() {
                    self.observations.snapshot = Some(Snapshot::Copies);
                }
                Err(error)
            }
        }
    }

    async fn has_failed(&self) -> bool {
        let statuses = self.statuses().await;
        statuses.iter().any(|it| it.was_started() && it.has_ended() && it.code != Some(0))
    }
}
