//! Copying a member's checkpoint between its machine and the host: see docs/checkpoints.md.
//!
//! `periodic` and `last` decide when to copy and how far to trust the result, from a `survey` and
//! the `evidence` in it. `download` and `commit` add the copy to a slot's `history`, which `shelf`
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
mod shelf;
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
use shelf::{CheckpointStore, LastSynced, Version};

use crate::{Error, Status, Workspace, error::blocking};

const FUNCTIONS: &str = include_str!("../../sh/checkpoint.sh");
/// A program is taken to pause between the files of one save for at most this many settling times.
const SETTLING_TIMES_PER_PAUSE: u32 = 15;

/// It keeps what matters on disk, so each of its steps may be cancelled, and repeated by another.
pub struct CheckpointSync {
    workspace: Workspace,
    checkpoint: Checkpoint,
    shelf: CheckpointStore,
    member: usize,
    slot: u32,
    processes: usize,
    /// Whether a launcher's own command carries signals to it.
    is_contained: bool,
    /// Whether an outside engine runs its processes.
    is_delegated: bool,
    is_in_gang: bool,
    /// The other slots that start together with this one, and should do so from the same step.
    peers: Vec<u32>,
    /// The saves that attempts have failed on.
    rejected: BTreeSet<String>,
    seen: Observations,
    /// The files of a copy that was overtaken by a change, which the next need not download again.
    spare: Option<(Version, Listing)>,
}

pub enum Fetched {
    /// A new copy is committed.
    Saved {
        /// Whether it holds a new save that the job can resume from.
        is_progress: bool,
        /// What is wrong with it, or may be, as the end of a sentence about the checkpoint.
        doubt: Option<String>,
        /// Names the entries that were left out.
        warnings: Vec<String>,
    },
    /// There is nothing new to copy.
    Unchanged,
    /// A save is being written. The text says how that showed.
    Unsettled(String),
}

impl CheckpointSync {
    /// `home` is the folder on the host for all of the job's checkpoints.
    pub fn new(
        workspace: Workspace,
        job: &Job,
        member: &Member,
        checkpoint: &Checkpoint,
        home: PathBuf,
    ) -> Self {
        let (spec, slot) = (&job.spec, member.slot());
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
            shelf: CheckpointStore(home),
            member: member.id.index,
            slot,
            processes: member.processes.len(),
            is_contained: member.processes.iter().any(|process| process.plan.signal.is_some()),
            is_delegated: spec.delegation.is_some(),
            is_in_gang,
            peers: peers.collect(),
            rejected: job.rejected_saves(),
            seen: Observations::default(),
            spare: None,
        }
    }

    /// The pause between looks.
    pub fn every(&self) -> Duration {
        self.checkpoint.every
    }

    /// How long a checkpoint must stay unchanged to be trusted.
    pub fn settling_time(&self) -> Duration {
        (self.every() / 5).max(self.every().min(Duration::from_secs(1)))
    }

    fn longest_pause(&self) -> Duration {
        self.settling_time().saturating_mul(SETTLING_TIMES_PER_PAUSE)
    }

    pub async fn is_running(&self) -> bool {
        self.statuses().await.iter().any(|status| !status.has_ended())
    }

    /// Frees the host's disk of copies that are of no more use.
    pub async fn finish(mut self) {
        self.spare = None;
        self.tidy().await;
    }

    async fn tidy(&self) {
        let shelf = self.shelf.clone();
        tokio::task::spawn_blocking(move || shelf.tidy()).await.ok();
    }

    async fn statuses(&self) -> Vec<Status> {
        let watches = (0..self.processes).map(|index| self.workspace.process(index).watch());
        futures::future::join_all(watches.map(async |mut watch| watch.until(|_| true).await)).await
    }

    fn memo(&self) -> LastSynced {
        self.shelf.memo(self.member).unwrap_or_default()
    }

    fn remember(&self, version: Option<&Version>, listing: Listing) -> Result<(), Error> {
        let memo = LastSynced::new(version, listing);
        self.shelf.put_memo(self.member, &memo).map_err(Error::at(&self.shelf.0))
    }

    /// The copy that the memo describes, which may be another slot's, if the host still has it.
    fn copy_in_memo(&self, memo: &LastSynced) -> Option<StoredCopy> {
        let slots = std::iter::once(self.slot).chain(self.shelf.slots());
        slots.flat_map(|slot| self.shelf.history(slot).0).find(|copy| memo.is_of(&copy.version))
    }

    /// Its path on the machine.
    fn remote(&self) -> PathBuf {
        Path::new(&self.workspace.project_folder()).join(&self.checkpoint.path)
    }

    /// The last part of its path, all of which must lie below the project's folder.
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
