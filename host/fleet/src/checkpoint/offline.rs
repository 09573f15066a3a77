//! Judges the snapshots that a machine took while the host was away, and copies the best.
//!
//! A snapshot is committed as if the host had been there to copy it. What the machine has now is
//! then judged against it, and not against a copy from before the host left.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::Duration,
};

use itertools::Itertools;
use schedhost_protocol::{
    checkpoint::{ListOfflineSnapshots, OFFLINE_SNAPSHOTS, OfflineSnapshot, SNAPSHOT_FILES},
    files::FileOperation,
};

use super::{
    download::Downloader,
    evidence::{NumberedSave, Rewrite},
    history::LastSynced,
    listing::Listing,
    names::{describe, is_essential, is_log},
    program::Program,
    remote::RemoteCheckpoint,
    slot::{Fetched, Integrity, Slot},
    survey::Survey,
    timing::Timing,
};
use crate::Error;

pub(super) struct OfflineCopy<'a> {
    pub remote: &'a RemoteCheckpoint,
    pub slot: &'a Slot,
    pub downloader: &'a mut Downloader,
    pub timing: Timing,
}

impl OfflineCopy<'_> {
    /// Leaves a failed program's snapshots to the last copy, which knows how it ended.
    pub async fn fetch_while_running(&mut self, program: &Program) -> Result<Fetched, Error> {
        let snapshots = self.list().await;
        if snapshots.is_empty() || program.has_failed().await? {
            return Ok(Fetched::Unchanged);
        }
        self.fetch_best(snapshots, None).await
    }

    /// Copies the newest whole save from before `last`, which is what an ended program has left.
    pub async fn fetch_before(&mut self, last: &Listing) -> Result<Fetched, Error> {
        let snapshots = self.list().await;
        if snapshots.is_empty() {
            return Ok(Fetched::Unchanged);
        }
        self.fetch_best(snapshots, Some(last)).await
    }

    /// A list that cannot be read counts as empty, so that the checkpoint itself is still copied.
    async fn list(&self) -> Vec<OfflineSnapshot> {
        let request = ListOfflineSnapshots(self.remote.member.path().into());
        let snapshots = self.remote.member.link().call(request).await.unwrap_or_default();
        snapshots.into_iter().flatten().collect()
    }

    async fn fetch_best(
        &mut self,
        snapshots: Vec<OfflineSnapshot>,
        last: Option<&Listing>,
    ) -> Result<Fetched, Error> {
        let removals = snapshots.iter().map(|it| FileOperation::Remove(self.folder(it.id).into()));
        let mut removals = removals.collect_vec();
        let mut whole = whole_snapshots(snapshots, &self.slot.last_synced(), last, self.timing);
        let mut fetched = Fetched::Unchanged;
        // A gang may have to go back one save, to the step that its slowest member reached.
        if !self.slot.is_in_gang {
            whole.reverse();
        }
        for snapshot in whole {
            match self.copy(snapshot).await {
                Ok(copied) => fetched = copied.after(fetched),
                Err(error) if error.is_host_disk_full() => return Err(error),
                // A damaged snapshot must not keep the host from the other one or from later saves.
                Err(error) => {
                    tracing::warn!("an offline snapshot cannot be copied: {error}");
                    removals.clear();
                    continue;
                }
            }
            if !self.slot.is_in_gang {
                break;
            }
        }
        // A snapshot that stays is tried again, until the host has something newer.
        self.remote.member.link().apply(removals).await.ok();
        Ok(fetched)
    }

    async fn copy(&mut self, snapshot: Snapshot) -> Result<Fetched, Error> {
        let source = self.folder(snapshot.id).join(SNAPSHOT_FILES).join(self.slot.name()?);
        let files = snapshot.listing.files().map(|(path, _)| path);
        let growing = files.filter(|path| snapshot.is_growing(path)).cloned().collect();
        let Snapshot { survey, listing, appended, .. } = snapshot;
        // The save before it may be unknown, and a pause within a save would then not show.
        let integrity = appended.first().map_or(Integrity::PresumedWhole, |path| {
            Integrity::InDoubt(format!("{} was being written", describe(path)))
        });
        match self.downloader.download_from(&source, false, &survey, listing, growing).await? {
            Some(draft) => self.slot.commit(&survey, vec![(draft, integrity)]).await,
            None => Ok(Fetched::Unchanged),
        }
    }

    fn folder(&self, id: u64) -> PathBuf {
        Path::new(&self.remote.member.file(OFFLINE_SNAPSHOTS)).join(id.to_string())
    }
}

/// An offline snapshot whose listing has been checked.
struct Snapshot {
    id: u64,
    survey: Survey,
    /// The survey's listing without temporary files.
    listing: Listing,
    appended: BTreeSet<PathBuf>,
}

impl Snapshot {
    fn new(snapshot: OfflineSnapshot, synced: &Listing) -> Option<Self> {
        let survey = Survey::new(snapshot.survey).ok()?;
        Some(Self {
            id: snapshot.id,
            listing: survey.listing.without_new_temporaries(synced),
            survey,
            appended: snapshot.appended.into_iter().map(|path| path.0).collect(),
        })
    }

    fn is_growing(&self, path: &Path) -> bool {
        is_log(path) || self.appended.contains(path)
    }

    fn is_newer_than(&self, synced: &Listing) -> bool {
        let write_times = |listing: &Listing, other: &Listing| {
            let files = listing.files();
            let own =
                files.filter(|(path, entry)| !self.is_growing(path) && !other.has(path, entry));
            own.filter_map(|(_, entry)| entry.modified()).collect_vec()
        };
        let Some(written) = write_times(&self.listing, synced).into_iter().max() else {
            return false;
        };
        // A restored file may have a time in the future, from another machine's clock.
        let is_later = |time: &Duration| *time > written && *time <= self.survey.machine_time;
        self.listing.has_data_except(is_log)
            && !write_times(synced, &self.listing).iter().any(is_later)
    }

    /// `is_save` says whether `earlier` was written by a save, and is not the project's own files.
    fn looks_unfinished(&self, earlier: &Listing, is_save: bool, timing: Timing) -> bool {
        let rewrite = Rewrite::find(&self.listing, earlier, |path, _, _| !self.is_growing(path));
        NumberedSave::newest(&self.listing, earlier).is_some_and(|save| save.flaw.is_some())
            || (is_save && rewrite.flaw(timing.longest_pause()).is_some())
    }
}

/// Returns the snapshots that are newer than the host's copy and look whole, oldest first.
fn whole_snapshots(
    snapshots: Vec<OfflineSnapshot>,
    last_synced: &LastSynced,
    last: Option<&Listing>,
    timing: Timing,
) -> Vec<Snapshot> {
    let synced = &last_synced.listing;
    let snapshots = snapshots.into_iter().filter_map(|snapshot| Snapshot::new(snapshot, synced));
    let mut whole: Vec<Snapshot> = Vec::new();
    for snapshot in snapshots.filter(|snapshot| snapshot.is_newer_than(synced)) {
        whole.pop_if(|earlier| completes(&snapshot.listing, &earlier.listing, timing));
        let earlier = whole.last().map_or(synced, |earlier| &earlier.listing);
        let is_save = !whole.is_empty() || !last_synced.version.is_empty();
        if !snapshot.looks_unfinished(earlier, is_save, timing) {
            whole.push(snapshot);
        }
    }
    if let Some(last) = last {
        whole.pop_if(|earlier| completes(last, &earlier.listing, timing));
        // The last copy judges that state better, because it knows how the program ended.
        whole.retain(|it| !it.listing.equals_except(last, |path| it.is_growing(path)));
    }
    whole
}

/// Returns whether `earlier` was a pause in a save that `later` went on with. Judged against it,
/// `later` would look like the unfinished one. But the file that `later` has rewritten is now much
/// closer in time to the weights that it has left unchanged.
fn completes(later: &Listing, earlier: &Listing, timing: Timing) -> bool {
    let rewrite = Rewrite::find(later, earlier, |_, _, _| true);
    let is_closer = || {
        let flaw = rewrite.file_not_reached(timing.longest_pause())?;
        let unchanged = later.0.get(&flaw.file).filter(|_| is_essential(&flaw.file))?.modified()?;
        let (old, new) = rewrite.times_of_last_file()?;
        Some(new.abs_diff(unchanged) < old.abs_diff(unchanged) / 2)
    };
    rewrite.truncated_file().is_none() && is_closer().unwrap_or(false)
}
