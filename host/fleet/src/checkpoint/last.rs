//! The last copy of a checkpoint, which is taken however the program ended.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    Courier, Fetched,
    commit::Verdict,
    evidence::{NumberedSave, Rewrite},
    interrupt::End,
    listing::Listing,
    names::is_log,
    shelf::Memo,
    survey::Survey,
};
use crate::Error;

/// A write fails for lack of space when a disk has less than this left.
const FULL_DISK: u64 = 256 << 10;

impl Courier {
    /// Waits, after the program has succeeded, for what it started to finish saving. If that takes
    /// longer than `grace`, it says what was still being written.
    pub async fn await_background_writers(&self, grace: Duration) -> Result<Option<String>, Error> {
        let has_succeeded = self.statuses().await.iter().all(|status| status.code == Some(0));
        let began = Instant::now();
        while has_succeeded && self.workspace.sweep("0").await? {
            let Some(why) = self.writer().await? else { break };
            if began.elapsed() > grace {
                self.mark_unfinished().await?;
                return Ok(Some(why));
            }
        }
        Ok(None)
    }

    /// Copies what the member left, once all that it started has gone.
    pub async fn fetch_last(&mut self) -> Result<Fetched, Error> {
        let end = self.end().await?;
        // The stop may have cut short a download from a snapshot.
        self.remove_snapshot().await;
        let fetched = self.fetch_after(&end).await?;
        // A program that has succeeded needs no fallback, unless a peer makes its gang restart.
        if end == End::Succeeded && !self.is_in_gang {
            let mut history = self.shelf.history(self.slot);
            if history.0.len() > 1 {
                history.0 = history.best(&self.rejected).cloned().into_iter().collect();
                self.store(&history)?;
            }
        }
        Ok(fetched)
    }

    async fn fetch_after(&mut self, end: &End) -> Result<Fetched, Error> {
        let (survey, memo) = (self.survey().await?, self.memo());
        let listing = match end {
            End::Succeeded => survey.listing.clone(),
            _ => survey.listing.without_new_temporaries(&memo.listing),
        };
        // An emptied checkpoint must not replace a save, even if its logs are left.
        let has_save = memo.listing.has_data_except(is_log) && !memo.version.is_empty();
        let has_data = listing.has_data_except(|path| has_save && is_log(path));
        // A program may delete its old save before it writes the next.
        let has_only_deleted = *end != End::Succeeded
            && listing
                .contents()
                .all(|(path, entry)| is_log(path) || memo.listing.has(path, entry))
            && !listing.equals_except(&memo.listing, is_log);
        if !has_data
            || has_only_deleted
            || listing.equals_except(&memo.listing, |_| false)
            || self.is_only_borrowed(&listing, &memo)
        {
            return Ok(Fetched::Unchanged);
        }

        let numbered = NumberedSave::newest(&listing, &memo.listing);
        let rewrite_flaw = self.rewrite_flaw(end, &survey, &listing, &memo);
        let numbered_flaw = numbered
            .as_ref()
            .filter(|save| self.was_under_way(end, &survey, save.modified))
            .and_then(|save| save.flaw.clone());
        // Leaving out the last numbered save does not mend a file outside it.
        let numbered = numbered.filter(|_| rewrite_flaw.is_none());
        let verdict = judge(end, rewrite_flaw.or(numbered_flaw));
        let logs = listing.files().map(|(path, _)| path).filter(|path| is_log(path));
        let logs = logs.cloned().collect();
        let Some(whole) = self.download(&survey, listing, logs, None).await? else {
            return Ok(Fetched::Unsettled("it still changes, although the job has ended".into()));
        };

        // The saves before the last may never have been copied, and are then its best fallback.
        let mut drafts = Vec::new();
        if let Some(save) = numbered.filter(|_| !matches!(verdict, Verdict::Trusted)) {
            let mut rest = whole.listing.clone();
            rest.0.retain(|path, _| !save.contains(path));
            if NumberedSave::is_any_new(&rest, &memo.listing) {
                let why = format!("it is what the program left, without {}", save.name());
                drafts.push((self.part_of(&whole, rest).await?, Verdict::InDoubt(why)));
            }
        }
        drafts.push((whole, verdict));
        self.commit(&survey, drafts).await
    }

    /// Finds a sign that the program ended while it was writing over its previous save.
    fn rewrite_flaw(
        &self,
        end: &End,
        survey: &Survey,
        listing: &Listing,
        memo: &Memo,
    ) -> Option<String> {
        // The project's own files were not written by a save, so they are no guide to one.
        if memo.version.is_empty() {
            return None;
        }
        // A renamed file is whole, but a kill or a temporary file shows that more may have been due.
        let has_temporary = listing.0.len() < survey.listing.0.len();
        let renames_count = *end == End::Killed || has_temporary;
        let rewrite = Rewrite::find(listing, &memo.listing, |_, old, new| {
            renames_count || old.is_same_file(new)
        });
        if !self.was_under_way(end, survey, rewrite.modified()?) {
            return None;
        }
        let is_disk_full = survey.free_bytes.is_some_and(|free| free < FULL_DISK);
        let full_disk = is_disk_full.then(|| "the machine's disk was full".to_owned());
        rewrite.flaw(self.gap_within_save(end)).or(full_disk)
    }

    /// Whether a save that was last written to at `modified` may have been going on at the end.
    fn was_under_way(&self, end: &End, survey: &Survey, modified: Duration) -> bool {
        survey.ended.is_none_or(|ended| ended.saturating_sub(modified) < self.gap_within_save(end))
    }

    /// A kill comes at any moment, even in a long pause between the files of one save.
    fn gap_within_save(&self, end: &End) -> Duration {
        if *end == End::Killed { self.longest_pause() } else { self.settling_time() }
    }
}

fn judge(end: &End, flaw: Option<String>) -> Verdict {
    match (end, flaw) {
        (End::Succeeded, _) | (End::Stopped, None) => Verdict::Trusted,
        (End::Stopped, Some(flaw)) => Verdict::InDoubt(flaw),
        (End::Failed | End::Killed, Some(flaw)) => Verdict::Torn(flaw),
        (End::Failed, None) => Verdict::InDoubt("the program did not exit cleanly".into()),
        (End::Killed, None) => Verdict::InDoubt("the program was killed".into()),
    }
}
