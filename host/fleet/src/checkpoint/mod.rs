//! Copies a member's checkpoint between its machine and the host: see docs/checkpoints.md.
//!
//! `periodic` and `last` decide when to copy and how far to trust the result, from a `survey` and
//! the `evidence` in it. `download` and `commit` add the copy to a slot's `history`, which `store`
//! stores. `choice` picks the copy that a member starts from, and `send` puts it in place.

mod choice;
mod commit;
mod download;
mod evidence;
mod history;
mod interrupt;
mod last;
mod listing;
mod names;
mod periodic;
mod send;
mod store;
mod survey;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    path::{Component, Path, PathBuf},
    time::Duration,
};

use history::StoredCopy;
use listing::Listing;
use periodic::Observations;
use schedhost_core::{Checkpoint, Job, Member, OnLoss};
use store::{CheckpointStore, LastSynced, Version};

use crate::{Error, Status, Workspace, error::blocking};

const FUNCTIONS: &str = include_str!("../../sh/checkpoint.sh");
/// A program is taken to pause between the files of one save for at most this many settling times.
const SETTLING_TIMES_PER_PAUSE: u32 = 15;

/// Syncs one member's checkpoint with the host. All state that matters is on disk, so each step may
/// be cancelled, and repeated by another `CheckpointSync`.
pub struct CheckpointSync {
    workspace: Workspace,
    checkpoint: Checkpoint,
    store: CheckpointStore,
    member: usize,
    slot: u32,
    processes: usize,
    /// Whether a launcher's own command carries signals to the member, as for a container.
    is_contained: bool,
    /// Whether an external scheduler runs the member's processes.
    is_delegated: bool,
    is_in_gang: bool,
    /// The other slots that start together with this one, and should do so from the same step.
    peers: Vec<u32>,
    /// The saves that attempts have failed on.
    rejected: BTreeSet<String>,
    observations: Observations,
    /// The files of a copy that a change interrupted, which the next copy need not download again.
    partial_download: Option<(Version, Listing)>,
}

pub enum Fetched {
    /// A new copy is committed.
    Saved {
        /// Whether the copy holds a new save that the job can resume from.
        is_progress: bool,
        /// What is or may be wrong with the copy, as the end of a sentence about the checkpoint.
        doubt: Option<String>,
        /// Names the entries that were left out.
        warnings: Vec<String>,
    },
    /// There is nothing new to copy.
    Unchanged,
    /// A save is being written. The text says how that was detected.
    Unsettled(String),
}

impl CheckpointSync {
    /// Creates the sync. `host_folder` is the folder on the host for all of the job's checkpoints.
    pub fn new(
        workspace: Workspace,
        job: &Job,
        member: &Member,
        checkpoint: &Checkpoint,
        host_folder: PathBuf,
    ) -> Self {
        let spec = &job.spec;
        let slot = member.slot();
        let restarts_with_gang =
            |slot| spec.local_sgd.is_none() && spec.on_loss(slot) == OnLoss::Restart;
        let is_starting = job.open_attempt().is_some_and(|attempt| attempt.launched.is_none());
        let is_in_gang = spec.slot_count() > 1 && restarts_with_gang(slot);
        let peers = (0..spec.slot_count()).filter(|&other| {
            is_starting && is_in_gang && other != slot && restarts_with_gang(other)
        });
        Self {
            workspace,
            checkpoint: checkpoint.clone(),
            store: CheckpointStore(host_folder),
            member: member.id.index,
            slot,
            processes: member.processes.len(),
            is_contained: member.processes.iter().any(|process| process.plan.signal.is_some()),
            is_delegated: spec.delegation.is_some(),
            is_in_gang,
            peers: peers.collect(),
            rejected: job.rejected_saves(),
            observations: Observations::default(),
            partial_download: None,
        }
    }

    /// Returns the pause between checks of the checkpoint.
    pub fn every(&self) -> Duration {
        self.checkpoint.every
    }

    /// Returns how long a checkpoint must stay unchanged to be trusted.
    pub fn settling_time(&self) -> Duration {
        (self.every() / 5).max(self.every().min(Duration::from_secs(1)))
    }

    fn longest_pause(&self) -> Duration {
        self.settling_time().saturating_mul(SETTLING_TIMES_PER_PAUSE)
    }

    pub async fn is_running(&self) -> bool {
        self.statuses().await.iter().any(|status| !status.has_ended())
    }

    /// Removes the copies on the host that are no longer needed.
    pub async fn finish(mut self) {
        self.partial_download = None;
        self.tidy().await;
    }

    async fn tidy(&self) {
        let store = self.store.clone();
        tokio::task::spawn_blocking(move || store.tidy()).await.ok();
    }

    async fn statuses(&self) -> Vec<Status> {
        let watches = (0..self.processes).map(|index| self.workspace.process(index).watch());
        futures::future::join_all(watches.map(async |mut watch| watch.until(|_| true).await)).await
    }

    fn last_synced(&self) -> LastSynced {
        self.store.last_synced(self.member).unwrap_or_default()
    }

    fn record_synced(&self, version: Option<&Version>, listing: Listing) -> Result<(), Error> {
        let last_synced = LastSynced::new(version, listing);
        self.store.set_last_synced(self.member, &last_synced).map_err(Error::at(&self.store.0))
    }

    /// Returns the copy that was last synced, possibly another slot's, if the host still has it.
    fn last_synced_copy(&self, last_synced: &LastSynced) -> Option<StoredCopy> {
        let slots = std::iter::once(self.slot).chain(self.store.slots());
        slots
            .flat_map(|slot| self.store.history(slot).0)
            .find(|copy| last_synced.is_of(&copy.version))
    }

    /// Returns the checkpoint's path on the machine.
    fn remote(&self) -> PathBuf {
        Path::new(&self.workspace.project_folder()).join(&self.checkpoint.path)
    }

    /// Returns the last part of the checkpoint's path. Fails if the path leaves the project.
    fn name(&self) -> Result<&OsStr, Error> {
        let path = &self.checkpoint.path;
        let is_below = path.components().all(|part| matches!(part, Component::Normal(_)));
        let outside =
            || Error::new(format!("{} is not below the project's folder", path.display()));
        path.file_name().filter(|_| is_below).ok_or_else(outside)
    }

    async fn list_version(&self, version: &Version) -> Result<Listing, Error> {
        let root = version.join(self.name()?);
        blocking(move || Listing::of(&root).map_err(Error::at(&root))).await
    }
}
