//! Copying a checkpoint while its program runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Duration,
};

use schedhost_core::brief;
use tokio::time::{Instant, sleep};

use super::{
    CheckpointSync, Fetched,
    commit::Verdict,
    evidence::{NumberedSave, Rewrite},
    listing::{Entry, Listing},
    names::{describe, is_ambiguous_log, is_log, is_temporary, is_weights},
    shelf::LastSynced,
    survey::{Snapshot, Survey},
};
use crate::Error;

/// A checkpoint that keeps changing is waited for this long, or for one period if that is longer.
const MIN_WAIT: Duration = Duration::from_secs(8);
/// A file of the last save may be rewritten slowly, so it takes this much longer to pass for a log.
const REWRITE_FACTOR: u32 = 10;
/// Changes to logs alone are copied once in this many periods.
const PERIODS_PER_LOG_COPY: u32 = 6;
/// The shares of the settling time that are tried in turn as a gap between two saves.
const GAPS: [f32; 10] = [0.5, 0.25, 0.25, 0.25, 0.12, 0.12, 0.06, 0.0, 0.0, 0.0];

/// What earlier surveys have shown. A scheduler that restarts learns it again.
#[derive(Default)]
pub(super) struct Observations {
    /// The files that have been open or growing at each survey, and since when.
    active: BTreeMap<PathBuf, Instant>,
    /// Those that have been so for long enough to be logs, whatever their names.
    appended: BTreeSet<PathBuf>,
    previous: Listing,
    /// Since when the checkpoint has been changing at each look.
    changing_since: Option<Instant>,
    /// Since when a save has looked unfinished.
    flawed_since: Option<Instant>,
    /// When the last copy was made, or else the first look.
    copied_at: Option<Instant>,
    /// What the next download needs, since the last was overtaken by a change.
    snapshot: Option<Snapshot>,
}

impl Observations {
    fn add(&mut self, survey: &Survey, memo: &LastSynced, wait: Duration) {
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
                let factor = if memo.listing.0.contains_key(path) { REWRITE_FACTOR } else { 1 };
                if since.elapsed() >= wait.saturating_mul(factor) {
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

    /// Says which file that is needed whole is open for writing, if any.
    fn open_file<'a>(&self, mut open: impl Iterator<Item = &'a PathBuf>) -> Option<String> {
        let path = open.find(|path| !self.is_growing(path))?;
        Some(format!("{} is held open for writing", describe(path)))
    }

    fn is_same(&self, one: &Listing, other: &Listing) -> bool {
        one.equals_except(other, |path| self.is_growing(path))
    }

    /// Whether a file that was new in `first` has been replaced or deleted by `second`. That tells
    /// a program that saves again and again from one that is in a single long save.
    fn shows_repeated_saves(&self, first: &Survey, second: &Survey, memo: &LastSynced) -> bool {
        let is_finished = |(path, entry): &(&PathBuf, &Entry)| {
            !memo.listing.has(path, entry)
                && !first.open.contains(*path)
                && !self.is_growing(path)
                && !is_temporary(path)
        };
        let mut finished = first.listing.files().filter(is_finished);
        finished.any(|(path, entry)| {
            second.listing.0.get(path).is_none_or(|it| !it.is_same_file(entry))
        })
    }

    /// The part of a changing checkpoint that is not being written, or else why there is none.
    fn finished_part(&self, survey: &Survey, memo: &LastSynced) -> Result<Listing, String> {
        let mut listing = survey.listing.without_new_temporaries(&memo.listing);
        let mut left_out = None;
        if let Some(save) = NumberedSave::newest(&listing, &memo.listing) {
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
        if !listing.has_new_file(&memo.listing, |path| self.is_growing(path)) {
            return Err(left_out.unwrap_or_else(|| "a save is being written".into()));
        }
        Ok(listing)
    }
}

impl CheckpointSync {
    /// Copies the checkpoint if it has changed and no save is half written.
    pub async fn fetch(&mut self) -> Result<Fetched, Error> {
        let memo = self.memo();
        let first = self.observe(&memo).await?;
        if !self.is_worth_copying(&first.listing, &memo) {
            self.seen.changing_since = None;
            self.seen.flawed_since = None;
            return Ok(Fetched::Unchanged);
        }
        sleep(self.settling_time()).await;
        let second = self.observe(&memo).await?;
        // A file that may be either a save or a log is copied only when it is closed and still.
        if second.listing.is_ambiguous()
            && (second.open.iter().any(|path| is_ambiguous_log(path))
                || !first.listing.equals_except(&second.listing, |path| !is_ambiguous_log(path)))
        {
            return Ok(Fetched::Unchanged);
        }
        let Some(why) = self.activity(&first, &second) else {
            self.seen.changing_since = None;
            return self.fetch_still(second, &memo).await;
        };
        let since = *self.seen.changing_since.get_or_insert_with(Instant::now);
        if since.elapsed() < self.wait() && !self.seen.shows_repeated_saves(&first, &second, &memo)
        {
            return Ok(Fetched::Unsettled(why));
        }
        self.fetch_between_saves(second, &memo, why).await
    }

    /// Says what is still writing to the checkpoint, if anything is.
    pub(super) async fn writer(&self) -> Result<Option<String>, Error> {
        let first = self.survey().await?;
        sleep(self.settling_time()).await;
        Ok(self.activity(&first, &self.survey().await?))
    }

    fn wait(&self) -> Duration {
        self.every().max(MIN_WAIT)
    }

    async fn observe(&mut self, memo: &LastSynced) -> Result<Survey, Error> {
        let survey = self.survey().await?;
        let wait = self.wait();
        self.seen.add(&survey, memo, wait);
        Ok(survey)
    }

    fn is_worth_copying(&mut self, listing: &Listing, memo: &LastSynced) -> bool {
        let copied_at = *self.seen.copied_at.get_or_insert_with(Instant::now);
        let are_logs_due = copied_at.elapsed() / PERIODS_PER_LOG_COPY >= self.every();
        // Logs alone wait for the first save, so that a job that shows a checkpoint has one.
        let has_new_logs =
            !memo.version.is_empty() && !listing.equals_except(&memo.listing, |_| false);
        let has_news = if listing.is_ambiguous() {
            !memo.listing.has_data_except(is_log)
                && listing.has_new_file(&memo.listing, |path| !is_ambiguous_log(path))
        } else {
            listing.has_data_except(is_log)
                && (!listing.equals_except(&memo.listing, is_log) || (has_new_logs && are_logs_due))
        };
        has_news && !self.is_only_borrowed(listing, memo)
    }

    /// Says how the program showed, between two surveys, that it is saving.
    fn activity(&self, first: &Survey, second: &Survey) -> Option<String> {
        let has_changed = !self.seen.is_same(&first.listing, &second.listing);
        let changing = || format!("it changes within every {}", brief(self.settling_time()));
        let open = self.seen.open_file(first.open.union(&second.open));
        open.or_else(|| has_changed.then(changing))
    }

    async fn fetch_still(&mut self, survey: Survey, memo: &LastSynced) -> Result<Fetched, Error> {
        let numbered = NumberedSave::newest(&survey.listing, &memo.listing);
        let flaw = numbered.and_then(|save| save.flaw).map(|flaw| flaw.why);
        let flaw = flaw.or_else(|| self.unfinished_rewrite(&survey.listing, memo));
        if let Some(flaw) = &flaw
            && self.may_be_a_pause()
        {
            return Ok(Fetched::Unsettled(flaw.clone()));
        }
        let is_changed = |path: &&PathBuf| survey.listing.0.get(*path) != memo.listing.0.get(*path);
        let appended = self.seen.appended.iter().find(|path| !is_log(path) && is_changed(path));
        let appended = appended.map(|path| format!("{} was being written", describe(path)));
        let verdict = flaw.or(appended).map_or(Verdict::Trusted, Verdict::InDoubt);

        let snapshot = self.seen.snapshot.filter(|_| survey.has_room_for_snapshot());
        if let Some(kind) = snapshot {
            let [_, after] = self.take_snapshot(kind).await?;
            if let Some(why) = self.activity(&survey, &after) {
                self.remove_snapshot().await;
                return Ok(Fetched::Unsettled(why));
            }
        }
        self.copy(&survey, survey.listing.clone(), snapshot, verdict).await
    }

    /// Catches a checkpoint that is never still in the longest gap that can be found.
    async fn fetch_between_saves(
        &mut self,
        mut survey: Survey,
        memo: &LastSynced,
        why: String,
    ) -> Result<Fetched, Error> {
        let kind = self.seen.snapshot.unwrap_or(Snapshot::Links);
        let snapshot = survey.has_room_for_snapshot().then_some(kind);
        let mut obstacle = why.clone();
        for share in GAPS {
            let part = self.seen.finished_part(&survey, memo);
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
                Some(before) => self.seen.finished_part(&before, memo),
                None => part,
            };
            survey = after;
            match (part, self.seen.finished_part(&survey, memo)) {
                (Ok(earlier), Ok(listing)) if self.seen.is_same(&earlier, &listing) => {
                    match self.unfinished_rewrite(&listing, memo) {
                        Some(flaw) if self.may_be_a_pause() => obstacle = flaw,
                        _ => {
                            return self
                                .copy(&survey, listing, snapshot, Verdict::InDoubt(why))
                                .await;
                        }
                    }
                }
                (_, Err(why)) => obstacle = why,
                _ => {}
            }
        }
        self.remove_snapshot().await;
        Ok(Fetched::Unsettled(obstacle))
    }

    fn unfinished_rewrite(&self, listing: &Listing, memo: &LastSynced) -> Option<String> {
        // The project's own files were not written by a save, so they are no guide to one.
        if memo.version.is_empty() {
            return None;
        }
        let rewrite =
            Rewrite::find(listing, &memo.listing, |path, _, _| !self.seen.is_growing(path));
        rewrite.flaw(self.longest_pause()).map(|flaw| flaw.why)
    }

    /// Whether a save that looks unfinished may yet be finished. After that it is copied, in doubt.
    fn may_be_a_pause(&mut self) -> bool {
        self.seen.flawed_since.get_or_insert_with(Instant::now).elapsed() < self.longest_pause()
    }

    async fn copy(
        &mut self,
        survey: &Survey,
        listing: Listing,
        snapshot: Option<Snapshot>,
        verdict: Verdict,
    ) -> Result<Fetched, Error> {
        let growing = listing.files().map(|(path, _)| path);
        let growing = growing.filter(|path| self.seen.is_growing(path)).cloned().collect();
        // A writer that has died leaves its file closed and still. The last copy judges that.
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
                self.seen.flawed_since = None;
                self.seen.copied_at = Some(Instant::now());
                self.commit(survey, vec![(draft, verdict)]).await
            }
            Some(Ok(Some(draft))) => {
                self.spare = Some((draft.version, draft.listing));
                Ok(Fetched::Unchanged)
            }
            None => Ok(Fetched::Unchanged),
            Some(Ok(None)) => {
                let next = if snapshot.is_some() { Snapshot::Copies } else { Snapshot::Links };
                self.seen.snapshot = Some(next);
                Ok(Fetched::Unsettled("it changes faster than it can be copied".into()))
            }
            Some(Err(error)) => {
                // Hard links fail across file systems, and for another user's files.
                if snapshot.is_some() {
                    self.seen.snapshot = Some(Snapshot::Copies);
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
