//! Carrying a member's checkpoint between its machine and the host: see docs/checkpoints.md.

mod fetch;
mod interrupt;
mod listing;
mod send;
mod shelf;
#[cfg(test)]
mod tests;

use std::{
    ffi::OsStr,
    path::{Component, Path, PathBuf},
    time::Duration,
};

pub use fetch::Fetched;
use itertools::Itertools;
use listing::{Listing, MAX_ENTRIES};
use schedhost_core::{Checkpoint, Member};
use shelf::{Memo, Shelf, Version};

use crate::{
    Error, Status, Workspace,
    error::{blocking, tame},
    quote::sh,
    session::Lane,
};

const FUNCTIONS: &str = include_str!("../../sh/checkpoint.sh");

/// It keeps what it knows on disk, so each of its steps may be cancelled, and repeated by another.
pub struct Courier {
    workspace: Workspace,
    checkpoint: Checkpoint,
    shelf: Shelf,
    member: usize,
    slot: u32,
    processes: usize,
    /// Whether a launcher's own command carries signals to it.
    is_contained: bool,
    /// The files of a copy that was overtaken by a change, which the next need not fetch again.
    spare: Option<(Version, Listing)>,
}

/// One look at the member's checkpoint.
#[derive(PartialEq)]
struct Survey {
    listing: Listing,
    /// A file of it that is open for writing.
    open: Option<String>,
}

impl Courier {
    /// `home` is the folder on the host for all of the job's checkpoints.
    pub fn new(
        workspace: Workspace,
        member: &Member,
        checkpoint: &Checkpoint,
        home: PathBuf,
    ) -> Self {
        Self {
            workspace,
            checkpoint: checkpoint.clone(),
            shelf: Shelf(home),
            member: member.id.index,
            slot: member.slot(),
            processes: member.processes.len(),
            is_contained: member.processes.iter().any(|process| process.plan.signal.is_some()),
            spare: None,
        }
    }

    /// The pause between looks.
    pub fn every(&self) -> Duration {
        self.checkpoint.every
    }

    /// How long a checkpoint must be still to count as whole.
    pub fn moment(&self) -> Duration {
        (self.every() / 5).max(self.every().min(Duration::from_secs(1)))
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

    async fn survey(&self) -> Result<Survey, Error> {
        let script = &(FUNCTIONS.to_owned() + &sh!("survey {}", self.remote().display()));
        let machine = &self.workspace.machine;
        let output = machine
            .persist(|session| async move { session.run(Lane::Transfer, script).await })
            .await?;
        let parse = |(open, entries): (&[u8], _)| {
            let open = tame(open).trim_end_matches('/').rsplit('/').next().map(str::to_owned);
            Some(Survey { listing: Listing::parse(entries)?, open: open.filter(|n| !n.is_empty()) })
        };
        let parts = output.splitn(2, |&byte| byte == 0).collect_tuple();
        parts.and_then(parse).ok_or_else(|| {
            Error::new(format!(
                "its list of files made no sense, or has over {MAX_ENTRIES} or too long a name"
            ))
        })
    }

    fn memo(&self) -> Memo {
        self.shelf.memo(self.member).unwrap_or_default()
    }

    fn remember(&self, version: Option<&Version>, listing: Listing) -> Result<(), Error> {
        let memo = Memo::new(version, listing);
        self.shelf.put_memo(self.member, &memo).map_err(Error::at(&self.shelf.0))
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
