//! Takes a snapshot of a member's checkpoint, if it holds a new save that has settled.

use std::{path::Path, time::Duration};

use schedhost_protocol::{
    RawPath,
    checkpoint::{OfflineSnapshot, SnapshotPlan, Survey, SurveyCheckpoint},
    process::{Member, ProcessStatus, marker},
};

use super::{
    changes::{Save, appended_files, by_path, is_settled},
    store::Store,
};
use crate::{
    checkpoint,
    files::{basic, lock::Lock},
    member::outputs::READY,
    process::record,
};

/// The supervisor and the processes that enforce time limits take turns by locking this file.
const LOCK_FILE: &str = "offline-snapshots.lock";
/// A snapshot leaves this much room for logs and the like, besides the room for the next save.
const SPARE_BYTES: u64 = 64 << 20;

pub struct Snapshotter {
    member: Member,
    checkpoint: SurveyCheckpoint,
    store: Store,
}

impl Snapshotter {
    pub fn new(member: &Member, plan: &SnapshotPlan) -> Self {
        let checkpoint =
            SurveyCheckpoint { path: plan.path.clone(), member_folder: member.folder.clone() };
        Self { member: member.clone(), checkpoint, store: Store::of(&member.folder) }
    }

    /// Returns whether the checkpoint was still being written, so that the next try must be soon.
    /// `await_settling` waits between two surveys.
    pub fn try_snapshot(&self, await_settling: impl FnOnce()) -> bool {
        let Some(first) = self.survey() else { return false };
        if !self.is_new(&first, &appended_files(&first, &first), self.store.list().last()) {
            return false;
        }
        await_settling();
        let Some(second) = self.survey() else { return false };
        let appended = appended_files(&first, &second);
        if !is_settled(&first, &second, &appended) {
            return true;
        }
        self.copy(second, appended);
        false
    }

    fn survey(&self) -> Option<Survey> {
        self.is_wanted().then(|| checkpoint::survey(&self.checkpoint).ok()).flatten()
    }

    /// A writer that has died leaves its file closed and unchanged, so nothing is copied once a
    /// process has failed or the member is being stopped.
    fn is_wanted(&self) -> bool {
        let folders = record::process_folders(&self.member.folder);
        let mut statuses: Vec<_> = folders.iter().map(|it| record::read_status(it)).collect();
        // The folder may have passed to a later member.
        statuses.retain(|status| status.mark == Some(self.member.mark));
        let has_failed = |status: &ProcessStatus| status.has_ended() && status.code != Some(0);
        statuses.iter().any(|status| !status.has_ended())
            && !statuses.iter().any(has_failed)
            && !self.member.folder.join(marker::STOPPED).exists()
    }

    fn is_new(
        &self,
        survey: &Survey,
        appended: &[RawPath],
        last: Option<&OfflineSnapshot>,
    ) -> bool {
        let save = Save::new(survey, appended);
        // The host already has what the member started with.
        let started = basic::modified(&self.member.folder.join(READY)).unwrap_or_default();
        save.has_data_written_since(started)
            && last.is_none_or(|last| !save.changes_since(&Save::of(last)).is_empty())
    }

    /// A failure is not reported, since nobody is there to be told. The next period tries again.
    fn copy(&self, survey: Survey, appended: Vec<RawPath>) {
        let Some(name) = self.checkpoint.path.file_name().map(Path::new) else { return };
        let Ok(_lock) = Lock::wait(&self.member.folder.join(LOCK_FILE)) else { return };
        if !self.is_wanted() {
            return;
        }
        let snapshots = self.store.list();
        let newest = snapshots.last();
        if !self.is_new(&survey, &appended, newest) {
            return;
        }
        let id = next_id(survey.now, newest);
        let snapshot = OfflineSnapshot { id, survey, appended };
        let fallback = choose_fallback(&snapshots, &snapshot);
        self.store.keep_only(&snapshots);
        if !has_room(&snapshot.survey, newest) {
            self.store.keep_only(fallback.into_iter().chain(newest));
            if !self.survey().is_some_and(|survey| has_room(&survey, newest)) {
                return;
            }
        }
        let is_valid = || {
            let after = self.survey();
            after.is_some_and(|after| is_settled(&snapshot.survey, &after, &snapshot.appended))
        };
        if self.store.add(&snapshot, name, newest, &|| self.is_wanted(), &is_valid).is_ok() {
            self.store.keep_only(fallback.into_iter().chain([&snapshot]));
        }
    }
}

/// An id is never used twice, even after the host has removed all snapshots.
fn next_id(now: Duration, newest: Option<&OfflineSnapshot>) -> u64 {
    let after_newest = newest.map_or(0, |newest| newest.id.saturating_add(1));
    after_newest.max(now.as_micros() as u64)
}

/// Chooses the snapshot to keep beside `new`. A save with several long pauses must not push out the
/// whole save before it.
fn choose_fallback<'a>(
    snapshots: &'a [OfflineSnapshot],
    new: &OfflineSnapshot,
) -> Option<&'a OfflineSnapshot> {
    match snapshots {
        [.., older, newest]
            if Save::of(newest).is_pause_between(&Save::of(older), &Save::of(new)) =>
        {
            Some(older)
        }
        _ => snapshots.last(),
    }
}

/// Returns whether a copy would leave enough disk space for the job's next save.
fn has_room(survey: &Survey, previous: Option<&OfflineSnapshot>) -> bool {
    let linked = previous.map(|previous| by_path(&previous.survey)).unwrap_or_default();
    let mut needed = SPARE_BYTES;
    for entry in &survey.entries.0 {
        let is_linked = linked.get(entry.path.0.as_path()).is_some_and(|old| *old == entry);
        let copies = if is_linked { 1 } else { 2 };
        needed = needed.saturating_add(entry.size.saturating_mul(copies));
    }
    survey.free_bytes.is_some_and(|free| free >= needed)
}
