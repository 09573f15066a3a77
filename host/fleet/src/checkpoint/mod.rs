//! Copies a member's checkpoint between its machine and the host: see docs/concepts/checkpoints.md.
//!
//! `periodic` and `last` decide when to copy and how far to trust the result, from a `survey` of
//! the `remote` checkpoint and the `evidence` in it. `download` makes a `draft`, which `slot` adds
//! to the `history` in the `store`. `choice` picks the copy that a member starts from, and `send`
//! puts it in place. `offline` brings in the snapshots that the machine took by itself.

mod choice;
mod download;
mod draft;
mod evidence;
mod history;
mod last;
mod listing;
mod names;
mod observations;
mod offline;
mod periodic;
mod program;
mod remote;
mod send;
mod slot;
mod store;
mod survey;
#[cfg(test)]
mod tests;
mod timing;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use choice::{Chooser, Restored};
use download::Downloader;
use last::LastCopy;
use offline::OfflineCopy;
use periodic::{PeriodicCopy, PeriodicState};
use program::Program;
use remote::RemoteCheckpoint;
use schedhost_core::{Checkpoint, Job, Member, OnLoss};
use schedhost_protocol::checkpoint::SnapshotPlan;
use send::Sender;
pub use slot::Fetched;
use slot::Slot;
use store::CheckpointStore;
use timing::Timing;
use tokio::time::{Instant, sleep};

use crate::{Error, Workspace};

/// Says how the machine is to take snapshots of a member's checkpoint while the host is away.
pub fn snapshot_plan(workspace: &Workspace, checkpoint: &Checkpoint) -> SnapshotPlan {
    SnapshotPlan {
        path: Path::new(&workspace.project_folder()).join(&checkpoint.path).into(),
        every: checkpoint.every,
        settling_time: Timing { every: checkpoint.every }.settling_time(),
    }
}

/// Syncs one member's checkpoint with the host. All state that matters is on disk, so each step may
/// be cancelled, and repeated by another `CheckpointSync`.
pub struct CheckpointSync {
    remote: Arc<RemoteCheckpoint>,
    slot: Arc<Slot>,
    program: Program,
    downloader: Downloader,
    periodic: PeriodicState,
    timing: Timing,
    /// The other slots that start together with this one, and should do so from the same step.
    peers: Vec<u32>,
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
        let peers = peers.collect();
        let slot = Slot {
            store: CheckpointStore(host_folder),
            number: slot,
            member_index: member.id.index,
            relative_path: checkpoint.path.clone(),
            is_in_gang,
            rejected: job.rejected_saves(),
        };
        let program = Program {
            member: workspace.folder().clone(),
            process_count: member.processes.len(),
            is_delegated: spec.delegation.is_some(),
        };
        Self::from_parts(&workspace, slot, program, Timing { every: checkpoint.every }, peers)
    }

    fn from_parts(
        workspace: &Workspace,
        slot: Slot,
        program: Program,
        timing: Timing,
        peers: Vec<u32>,
    ) -> Self {
        let member = workspace.folder().clone();
        let remote =
            Arc::new(RemoteCheckpoint { member, relative_path: slot.relative_path.clone() });
        let slot = Arc::new(slot);
        let downloader =
            Downloader::new(remote.clone(), slot.clone(), workspace.max_download_bytes());
        Self {
            remote,
            slot,
            program,
            downloader,
            periodic: PeriodicState::default(),
            timing,
            peers,
        }
    }

    /// Returns the pause between checks of the checkpoint.
    pub fn every(&self) -> Duration {
        self.timing.every
    }

    /// Returns how long a checkpoint must stay unchanged to be trusted.
    pub fn settling_time(&self) -> Duration {
        self.timing.settling_time()
    }

    pub async fn is_running(&self) -> bool {
        self.program.statuses().await.is_ok_and(|all| all.iter().any(|status| !status.has_ended()))
    }

    /// Gives the member its slot's checkpoint, or else the lowest slot's. Another slot's copy
    /// becomes the member's own only once the member has changed it.
    pub async fn restore(&self) -> Result<Restored, Error> {
        self.sender().restore().await
    }

    /// Gives the lowest slot's checkpoint to a member that is to [`mirror`](Self::mirror) it.
    pub async fn start_mirror(&self) -> Result<Restored, Error> {
        self.sender().start_mirror().await
    }

    /// Updates the member's folder to the lowest slot's checkpoint. Each file and each new folder
    /// appears whole, old ones are removed last, and the member's own files stay.
    pub async fn mirror(&self) -> Result<(), Error> {
        self.sender().mirror().await
    }

    /// Copies the checkpoint if it has changed and no save is half written.
    pub async fn fetch(&mut self) -> Result<Fetched, Error> {
        let remote = self.remote.clone();
        tokio::select! {
            fetched = self.fetch_offline_and_current() => fetched,
            never = remote.send_heartbeats() => match never {},
        }
    }

    async fn fetch_offline_and_current(&mut self) -> Result<Fetched, Error> {
        let Self { remote, slot, program, downloader, periodic, timing, .. } = self;
        let timing = *timing;
        let offline =
            OfflineCopy { remote, slot, downloader, timing }.fetch_while_running(program).await?;
        let mut current =
            PeriodicCopy { state: periodic, remote, slot, program, downloader, timing };
        Ok(current.fetch().await?.after(offline))
    }

    /// Copies what the member left. All the member's processes must have ended.
    pub async fn fetch_last(&mut self) -> Result<Fetched, Error> {
        let Self { remote, slot, program, downloader, timing, .. } = self;
        LastCopy { remote, slot, program, downloader, timing: *timing }.fetch().await
    }

    /// Asks the machine to hold back the signal of a time limit. Returns whether the member has
    /// been signalled already, by the machine or by an earlier host.
    pub async fn announce_stop(&self) -> Result<bool, Error> {
        self.program.announce_stop().await
    }

    /// Removes the copies on the host that are no longer needed.
    pub async fn finish(self) {
        // A partial download is not removed while the downloader holds it.
        drop(self.downloader);
        self.slot.tidy().await;
    }

    /// Waits, after the program has succeeded, for its background processes to finish saving. If
    /// that takes longer than `grace`, returns what was still being written.
    pub async fn await_background_writers(&self, grace: Duration) -> Result<Option<String>, Error> {
        let has_succeeded =
            self.program.statuses().await?.iter().all(|status| status.code == Some(0));
        let began = Instant::now();
        while has_succeeded && self.program.has_descendants().await? {
            let Some(why) = self.ongoing_write().await? else { break };
            if began.elapsed() > grace {
                self.program.mark_unfinished().await?;
                return Ok(Some(why));
            }
        }
        Ok(None)
    }

    /// Describes the writing that is still going on in the checkpoint, if there is any.
    async fn ongoing_write(&self) -> Result<Option<String>, Error> {
        let first = self.remote.survey().await?;
        sleep(self.timing.settling_time()).await;
        let second = self.remote.survey().await?;
        Ok(self.periodic.observations.activity(&first, &second, self.settling_time()))
    }

    fn sender(&self) -> Sender<'_> {
        let chooser = Chooser { slot: &self.slot, peers: &self.peers };
        Sender { remote: &self.remote, slot: &self.slot, chooser }
    }
}
