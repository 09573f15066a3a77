//! Names, claims and retires one member's folder on its machine.

use std::sync::Arc;

use schedhost_core::{MemberId, Timestamp};
use schedhost_protocol::{
    files::FileOperation,
    member::ClaimFolder,
    process::{self, ReadStatuses, marker},
};

use crate::{Error, Machine, Status, Watch, facts::Facts, link::Link};

#[derive(Clone)]
pub(crate) struct MemberFolder {
    machine: Arc<Machine>,
    facts: Arc<Facts>,
    /// The member's own name, which its folder gets once it has ended.
    member_name: String,
    path: String,
}

impl MemberFolder {
    /// Waits for the machine, and creates nothing.
    pub async fn open(machine: Arc<Machine>, member: MemberId, submitted: Timestamp) -> Self {
        let facts = machine.link().facts().await;
        let member_name = member_name(member, submitted);
        let path = format!("{}/members/{member_name}", facts.root);
        Self { machine, facts, member_name, path }
    }

    /// Uses the folder that is named after `first`, the first member in its slot.
    pub fn in_slot_of(self, first: MemberId, submitted: Timestamp) -> Self {
        let path = format!("{}/members/{}", self.root(), member_name(first, submitted));
        self.at(path)
    }

    pub fn at(self, path: String) -> Self {
        Self { path, ..self }
    }

    pub fn machine(&self) -> &Arc<Machine> {
        &self.machine
    }

    pub fn link(&self) -> &Link {
        self.machine.link()
    }

    /// Returns the machine's facts as they were when the folder was opened.
    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    /// Returns the path of the member's copy of the project.
    pub fn project(&self) -> String {
        format!("{}/project", self.path)
    }

    /// Returns the path of a file in the member's folder.
    pub fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }

    pub fn process_folder(&self, index: usize) -> String {
        format!("{}/{index}", self.path)
    }

    pub fn watch_process(&self, index: usize) -> Watch {
        self.machine.watch(&self.process_folder(index))
    }

    /// Reads the statuses of the first `count` processes now.
    pub async fn read_statuses(&self, count: usize) -> Result<Vec<Status>, Error> {
        let folders = (0..count).map(|index| self.process_folder(index).into()).collect();
        Status::all(self.link().call(ReadStatuses(folders)).await?, count)
    }

    pub fn identity(&self) -> process::Member {
        process::Member { folder: (&self.path).into(), mark: self.mark() }
    }

    /// Returns the number by which the agent knows the member's descendants.
    pub fn mark(&self) -> u64 {
        let owner_id = self.machine.owner_id();
        let hash = blake3::hash(format!("{owner_id}/{}", self.member_name).as_bytes());
        let random = hash.as_bytes().first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        // As a limit in KiB, the mark exceeds any memory.
        1 << 51 | random >> 13
    }

    /// Makes this member the owner of a folder that is named after an earlier member.
    pub async fn claim(&self) -> Result<(), Error> {
        if self.path.ends_with(&self.member_name) {
            return Ok(());
        }
        let member_name = self.member_name.clone();
        self.link().call(ClaimFolder { folder: (&self.path).into(), member_name }).await
    }

    /// Moves the folder among the ended ones, of which only the newest are kept.
    pub async fn retire(&self) -> Result<(), Error> {
        self.machine.retire(&self.path, &self.member_name).await
    }

    /// Exempts the folder from all clean-up.
    pub async fn keep(&self) -> Result<(), Error> {
        let keep = FileOperation::Touch(self.file(marker::KEEP).into());
        self.link().apply([keep.ignoring_failure()]).await
    }

    /// A rented machine has one user and one state folder. Its members get a root that is the same
    /// on every rental, so that their paths also survive the move to a replacement.
    fn root(&self) -> String {
        if self.machine.spec().access.is_rented() {
            format!("{}/work/rented", self.facts.workdir)
        } else {
            self.facts.root.clone()
        }
    }
}

/// Returns where a member's copy of the project is once its folder has been retired.
pub fn retired_path(project_folder: &str, member: MemberId, submitted: Timestamp) -> String {
    match project_folder.rsplit_once("/members/") {
        Some((root, _)) => format!("{root}/ended/{}/project", member_name(member, submitted)),
        None => project_folder.to_owned(),
    }
}

/// Returns a name that no other member of any job has.
fn member_name(member: MemberId, submitted: Timestamp) -> String {
    format!("{member}-{:x}", submitted.0)
}
