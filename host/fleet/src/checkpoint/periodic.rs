//! Copies a checkpoint while its program runs.

use std::{path::PathBuf, time::Duration};

use schedhost_protocol::checkpoint::SnapshotKind;
use tokio::time::{Instant, sleep};

use super::{
    download::Downloader,
    evidence::{NumberedSave, Rewrite},
    history::LastSynced,
    listing::Listing,
    names::{describe, is_ambiguous_log, is_log},
    observations::Observations,
    program::Program,
    remote::RemoteCheckpoint,
    slot::{Fetched, Integrity, Slot},
    survey::Survey,
    timing::Timing,
};
use crate::Error;

/// A checkpoint that keeps changing is waited for this long, or for one period if that is longer.
const MIN_WAIT: Duration = Duration::from_secs(8);
/// Changes to logs alone are copied once in this many periods.
const PERIODS_PER_LOG_COPY: u32 = 6;
/// The shares of the settling time that are tried in turn as a gap between two saves.
const GAPS: [f32; 10] = [0.5, 0.25, 0.25, 0.25, 0.12, 0.12, 0.06, 0.0, 0.0, 0.0];

/// What one periodic check leaves for the next. A restarted scheduler starts without it.
#[derive(Default)]
pub(super) struct PeriodicState {
    pub observations: Observations,
    /// Since when the checkpoint has been changing at each check.
    changing_since: Option<Instant>,
    /// Since when a save has looked unfinished.
    flawed_since: Option<Instant>,
    /// The time of the last copy, or else of the first check.
    copied_at: Option<Instant>,
    /// The snapshot that the next download needs, because files changed during the last one.
    snapshot: Option<SnapshotKind>,
}

/// One periodic check of a checkpoint.
pub(super) struct PeriodicCopy<'a> {
    pub state: &'a mut PeriodicState,
    pub remote: &'a RemoteCheckpoint,
    pub slot: &'a Slot,
    pub program: &'a Program,
    pub downloader: &'a mut Downloader,
    pub timing: Timing,
}

impl PeriodicCopy<'_> {
    /// Copies the checkpoint if it has changed and no save is half written.
    pub async fn fetch(&mut self) -> Result<Fetched, Error> {
        let last_synced = self.slot.last_synced();
        let first = self.observe(&last_synced).await?;
        let copied_at = *self.state.copied_at.get_or_insert_with(Instant::now);
        if !self.is_worth_copying(&first.listing, &last_synced, copied_at) {
            self.state.changing_since = None;
            self.state.flawed_since = None;
            return Ok(Fetched::Unchanged);
        }
        sleep(self.timing.settling_time()).await;
        let second = self.observe(&last_synced).await?;
        // A file that may be either a save or a log is copied only when it is closed and unchanged.
        if second.listing.is_ambiguous()
            && (second.open.iter().any(|path| is_ambiguous_log(path))
                || !first.listing.equals_except(&second.listing, |path| !is_ambiguous_log(path)))
        {
            return Ok(Fetched::Unchanged);
        }
        let Some(why) = self.activity(&first, &second) else {
            self.state.changing_since = None;
            return self.fetch_settled(second, &last_synced).await;
        };
        let since = *self.state.changing_since.get_or_insert_with(Instant::now);
        if since.elapsed() < self.max_wait()
            && !self.state.observations.shows_repeated_saves(&first, &second, &last_synced)
        {
            return Ok(Fetched::Unsettled(why));
        }
        self.fetch_between_saves(second, &last_synced, why).await
    }

    fn max_wait(&self) -> Duration {
        self.timing.every.max(MIN_WAIT)
    }

    async fn observe(&mut self, last_synced: &LastSynced) -> Result<Survey, Error> {
        let survey = self.remote.survey().await?;
        let max_wait = self.max_wait();
        self.state.observations.add(&survey, last_synced, max_wait);
        Ok(survey)
    }

    fn is_worth_copying(
        &self,
        listing: &Listing,
        last_synced: &LastSynced,
        copied_at: Instant,
    ) -> bool {
        let are_logs_due = copied_at.elapsed() / PERIODS_PER_LOG_COPY >= self.timing.every;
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
        has_changes && !self.slot.is_only_borrowed(listing, last_synced)
    }

    fn activity(&self, first: &Survey, second: &Survey) -> Option<String> {
        self.state.observations.activity(first, second, self.timing.settling_time())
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
            if flawed_for < self.timing.longest_pause() {
                return Ok(Fetched::Unsettled(flaw.clone()));
            }
        }
        let is_changed =
            |path: &&PathBuf| survey.listing.0.get(*path) != last_synced.listing.0.get(*path);
        let appended =
            self.state.observations.appended.iter().find(|path| !is_log(path) && is_changed(path));
        let appended = appended.map(|path| format!("{} was being written", describe(path)));
        let integrity = flaw.or(appended).map_or(Integrity::Trusted, Integrity::InDoubt);

        let snapshot = self.state.snapshot.filter(|_| survey.has_room_for_snapshot());
        if let Some(kind) = snapshot {
            let [_, after] = self.remote.take_snapshot(kind).await?;
            if let Some(why) = self.activity(&survey, &after) {
                self.remote.remove_snapshot().await;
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
        let kind = self.state.snapshot.unwrap_or(SnapshotKind::Links);
        let snapshot = survey.has_room_for_snapshot().then_some(kind);
        let mut obstacle = why.clone();
        for share in GAPS {
            let part = self.state.observations.finished_part(&survey, last_synced);
            sleep(self.timing.settling_time().mul_f32(share)).await;
            let (before, after) = match (&part, snapshot) {
                (Ok(_), Some(kind)) => {
                    let [before, after] = self.remote.take_snapshot(kind).await?;
                    (Some(before), after)
                }
                _ => (None, self.remote.survey().await?),
            };
            // With no gap to wait for, the nearer of the two earlier surveys is enough.
            let part = match before.filter(|_| share == 0.0) {
                Some(before) => self.state.observations.finished_part(&before, last_synced),
                None => part,
            };
            survey = after;
            match (part, self.state.observations.finished_part(&survey, last_synced)) {
                (Ok(earlier), Ok(listing))
                    if self.state.observations.is_same(&earlier, &listing) =>
                {
                    if let Some(flaw) = self.unfinished_rewrite(&listing, last_synced) {
                        let flawed_for = self.record_flaw();
                        if flawed_for < self.timing.longest_pause() {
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
        self.remote.remove_snapshot().await;
        Ok(Fetched::Unsettled(obstacle))
    }

    fn unfinished_rewrite(&self, listing: &Listing, last_synced: &LastSynced) -> Option<String> {
        // The project's own files were not written by a save, so they are no guide to one.
        if last_synced.version.is_empty() {
            return None;
        }
        let rewrite = Rewrite::find(listing, &last_synced.listing, |path, _, _| {
            !self.state.observations.is_growing(path)
        });
        rewrite.flaw(self.timing.longest_pause()).map(|flaw| flaw.why)
    }

    /// Records that a save looks unfinished, and returns for how long it has. Within the longest
    /// pause the save may yet be finished. After that it is copied, and marked as in doubt.
    fn record_flaw(&mut self) -> Duration {
        self.state.flawed_since.get_or_insert_with(Instant::now).elapsed()
    }

    async fn copy(
        &mut self,
        survey: &Survey,
        listing: Listing,
        snapshot: Option<SnapshotKind>,
        integrity: Integrity,
    ) -> Result<Fetched, Error> {
        let growing = listing.files().map(|(path, _)| path);
        let growing =
            growing.filter(|path| self.state.observations.is_growing(path)).cloned().collect();
        // A writer that has died leaves its file closed and unchanged, so `fetch_last` must judge
        // it.
        let downloaded = if self.program.has_failed().await? {
            None
        } else {
            Some(self.downloader.download(survey, listing, growing, snapshot).await)
        };
        if snapshot.is_some() {
            self.remote.remove_snapshot().await;
        }
        match downloaded {
            Some(Ok(Some(draft))) if !self.program.has_failed().await? => {
                self.state.flawed_since = None;
                self.state.copied_at = Some(Instant::now());
                self.slot.commit(survey, vec![(draft, integrity)]).await
            }
            Some(Ok(Some(draft))) => {
                self.downloader.keep_partial(draft);
                Ok(Fetched::Unchanged)
            }
            None => Ok(Fetched::Unchanged),
            Some(Ok(None)) => {
                let next =
                    if snapshot.is_some() { SnapshotKind::Copies } else { SnapshotKind::Links };
                self.state.snapshot = Some(next);
                Ok(Fetched::Unsettled("it changes faster than it can be copied".into()))
            }
            Some(Err(error)) => {
                // Hard links fail across file systems, and for another user's files.
                if snapshot.is_some() {
                    self.state.snapshot = Some(SnapshotKind::Copies);
                }
                Err(error)
            }
        }
    }
}
