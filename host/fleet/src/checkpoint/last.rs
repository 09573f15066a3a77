//! Takes the last copy of a checkpoint, however the program ended, and judges whether it is whole.

use std::time::Duration;

use super::{
    download::Downloader,
    evidence::{Flaw, NumberedSave, Rewrite, is_much_shorter, was_renamed},
    history::LastSynced,
    listing::Listing,
    names::{is_ambiguous_log, is_essential, is_log, is_trainer_state, is_weights},
    offline::OfflineCopy,
    program::{End, Program},
    remote::RemoteCheckpoint,
    slot::{Fetched, Integrity, Slot},
    survey::Survey,
    timing::Timing,
};
use crate::Error;

/// A write fails for lack of space when a disk has less than this left.
const FULL_DISK_BYTES: u64 = 256 << 10;

/// The copy that is taken once a member has ended.
pub(super) struct LastCopy<'a> {
    pub remote: &'a RemoteCheckpoint,
    pub slot: &'a Slot,
    pub program: &'a Program,
    pub downloader: &'a mut Downloader,
    pub timing: Timing,
}

impl LastCopy<'_> {
    /// Copies what the member left. All the member's processes must have ended.
    pub async fn fetch(&mut self) -> Result<Fetched, Error> {
        let end = self.program.end().await?;
        // The stop may have cut short a download from a snapshot.
        self.remote.remove_snapshot().await;
        let survey = self.remote.survey().await?;
        // An offline snapshot goes first, since it is the best guide to whether the rest is whole.
        let offline = match end {
            End::Succeeded if !self.slot.is_in_gang => Fetched::Unchanged,
            _ => {
                let Self { remote, slot, downloader, timing, .. } = self;
                let mut copy = OfflineCopy { remote, slot, downloader, timing: *timing };
                copy.fetch_before(&survey.listing).await?
            }
        };
        let fetched = self.fetch_after(&end, survey).await?.after(offline);
        let mut history = self.slot.store.history(self.slot.number);
        let count = history.0.len();
        if end != End::Succeeded {
            history.limit_set_aside();
        } else if !self.slot.is_in_gang {
            // A program that has succeeded needs no fallback, unless a peer makes its gang restart.
            history.drop_fallbacks(&self.slot.rejected);
        }
        if history.0.len() < count {
            self.slot.commit_history(&history)?;
        }
        Ok(fetched)
    }

    async fn fetch_after(&mut self, end: &End, survey: Survey) -> Result<Fetched, Error> {
        let last_synced = self.slot.last_synced();
        let listing = match end {
            End::Succeeded => survey.listing.clone(),
            _ => survey.listing.without_new_temporaries(&last_synced.listing),
        };
        // An emptied checkpoint must not replace a save, even if its logs are left.
        let has_save =
            last_synced.listing.has_data_except(is_log) && !last_synced.version.is_empty();
        let has_data = listing.has_data_except(|path| has_save && is_log(path));
        // A program may delete its old save before it writes the next.
        let has_only_deleted = *end != End::Succeeded
            && listing
                .contents()
                .all(|(path, entry)| is_log(path) || last_synced.listing.has(path, entry))
            && !listing.equals_except(&last_synced.listing, is_log);
        if !has_data
            || has_only_deleted
            || (matches!(end, End::Failed | End::Killed)
                && has_cut_ambiguous_log(&listing, &last_synced))
            || listing.equals_except(&last_synced.listing, |_| false)
            || self.slot.is_only_borrowed(&listing, &last_synced)
        {
            return Ok(Fetched::Unchanged);
        }

        let numbered = NumberedSave::newest(&listing, &last_synced.listing);
        let rewrite = self.judge_rewrite(end, &survey, &listing, &last_synced);
        let is_rewrite_torn = matches!(rewrite, Some(Integrity::Torn(_)));
        let of_numbered = numbered.as_ref().and_then(|save| {
            let flaw = save.flaw.clone()?;
            let was_under_way = self.was_under_way(end, &survey, save.modified);
            judge_flaw(end, flaw, was_under_way)
        });
        // Leaving out the last numbered save does not mend a file outside it.
        let numbered = numbered.filter(|_| !is_rewrite_torn);
        let flawed = if is_rewrite_torn { rewrite } else { of_numbered.or(rewrite) };
        let integrity = match (end, flawed) {
            (End::Succeeded, _) | (End::Stopped, None) => Integrity::Trusted,
            (End::Stopped, Some(Integrity::Torn(why))) => Integrity::InDoubt(why),
            (_, Some(integrity)) => integrity,
            _ if self.looks_whole(end, &survey, &listing, &last_synced) => Integrity::PresumedWhole,
            (End::Failed, None) => Integrity::InDoubt("the program did not exit cleanly".into()),
            (End::Killed, None) => Integrity::InDoubt("the program was killed".into()),
        };
        let logs = listing.files().map(|(path, _)| path).filter(|path| is_log(path));
        let logs = logs.cloned().collect();
        let Some(whole) = self.downloader.download(&survey, listing, logs, None).await? else {
            return Ok(Fetched::Unsettled("it still changes, although the job has ended".into()));
        };

        // The saves before the last may never have been copied, and are then its best fallback.
        let mut drafts = Vec::new();
        if let Some(save) = numbered.filter(|_| !matches!(integrity, Integrity::Trusted)) {
            let mut rest = whole.listing.clone();
            rest.0.retain(|path, _| !save.contains(path));
            if NumberedSave::is_any_new(&rest, &last_synced.listing) {
                let why = format!("it is what the program left, without {}", save.name());
                drafts
                    .push((self.downloader.part_of(&whole, rest).await?, Integrity::InDoubt(why)));
            }
        }
        drafts.push((whole, integrity));
        self.slot.commit(&survey, drafts).await
    }

    /// Finds a sign that the program ended while it was writing over its previous save.
    fn judge_rewrite(
        &self,
        end: &End,
        survey: &Survey,
        listing: &Listing,
        last_synced: &LastSynced,
    ) -> Option<Integrity> {
        // The project's own files were not written by a save, so they are no guide to one.
        if last_synced.version.is_empty() {
            return None;
        }
        // A renamed file is whole, but a kill or a temporary file shows that more may have been
        // due.
        let has_temporary = listing.0.len() < survey.listing.0.len();
        let renames_count = *end == End::Killed || has_temporary;
        let rewrite = Rewrite::find(listing, &last_synced.listing, |_, old, new| {
            renames_count || old.is_same_file(new)
        });
        let was_under_way =
            rewrite.modified().is_some_and(|modified| self.was_under_way(end, survey, modified));
        if was_under_way && survey.free_bytes.is_some_and(|free| free < FULL_DISK_BYTES) {
            return Some(Integrity::Torn("the machine's disk was full".into()));
        }
        let flaw = rewrite.flaw(self.gap_within_save(end));
        let integrity = flaw.and_then(|flaw| judge_flaw(end, flaw, was_under_way));
        if *end != End::Failed || matches!(integrity, Some(Integrity::Torn(_))) {
            return integrity;
        }
        self.judge_renames(survey, listing, last_synced).or(integrity)
    }

    /// Finds a sign that an exception came between the renames of one save.
    fn judge_renames(
        &self,
        survey: &Survey,
        listing: &Listing,
        last_synced: &LastSynced,
    ) -> Option<Integrity> {
        let renames =
            Rewrite::find(listing, &last_synced.listing, |_, old, new| !old.is_same_file(new));
        // New weights beside old ones load without an error, so even a long pause must count.
        let flaw = renames.file_not_reached(self.timing.longest_pause())?;
        let is_recent = ended_within(survey, renames.modified()?, self.timing.longest_pause());
        let is_torn = is_trainer_state(&flaw.file) || (is_recent && is_weights(&flaw.file));
        Some(if is_torn { Integrity::Torn(flaw.why) } else { Integrity::InDoubt(flaw.why) })
    }

    /// Returns whether a save with no flaw was renamed into place, or had settled before the
    /// program ended.
    fn looks_whole(
        &self,
        end: &End,
        survey: &Survey,
        listing: &Listing,
        last_synced: &LastSynced,
    ) -> bool {
        let has_temporary = listing.0.len() < survey.listing.0.len();
        let mut written = listing
            .files()
            .filter(|(path, entry)| !is_log(path) && !last_synced.listing.has(path, entry));
        // A kill may end a stalled write, which in a first save nothing else would show.
        let may_settle = *end != End::Killed || !last_synced.version.is_empty();
        let has_settled =
            |time| may_settle && !ended_within(survey, time, self.timing.settling_time());
        !has_temporary
            && written.all(|(path, entry)| {
                was_renamed(path, listing, &last_synced.listing)
                    || (entry.size > 0 && entry.modified().is_some_and(has_settled))
            })
    }

    /// Returns whether a save last written to at `modified` may have been in progress at the end.
    fn was_under_way(&self, end: &End, survey: &Survey, modified: Duration) -> bool {
        ended_within(survey, modified, self.gap_within_save(end))
    }

    /// Returns the longest gap to allow between the files of one save. It is longer after a kill,
    /// which can come at any moment, even in a long pause.
    fn gap_within_save(&self, end: &End) -> Duration {
        if *end == End::Killed { self.timing.longest_pause() } else { self.timing.settling_time() }
    }
}

/// Returns whether the program may have ended less than `gap` after `time`.
fn ended_within(survey: &Survey, time: Duration, gap: Duration) -> bool {
    survey.ended.is_none_or(|ended| ended.saturating_sub(time) < gap)
}

/// Decides how serious a flaw is. A save that lacks only a report may be whole, since an evaluation
/// may have crashed after it.
fn judge_flaw(end: &End, flaw: Flaw, was_under_way: bool) -> Option<Integrity> {
    if is_trainer_state(&flaw.file) || (was_under_way && is_essential(&flaw.file)) {
        return Some(Integrity::Torn(flaw.why));
    }
    (was_under_way || *end != End::Stopped).then_some(Integrity::InDoubt(flaw.why))
}

/// Returns whether a file that may be the only save has been cut short. No fallback is kept for
/// such a file.
fn has_cut_ambiguous_log(listing: &Listing, last_synced: &LastSynced) -> bool {
    let mut files = listing.files().filter(|(path, _)| is_ambiguous_log(path));
    !last_synced.version.is_empty()
        && !listing.has_data_except(is_log)
        && files.any(|(path, new)| {
            let old = last_synced.listing.0.get(path);
            old.is_some_and(|old| old.is_same_file(new) && is_much_shorter(new.size, old.size))
        })
}
