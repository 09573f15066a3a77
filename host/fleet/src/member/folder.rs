//! Names, claims and retires one member's folder on its machine.

use std::sync::Arc;

use schedhost_core::{MemberId, Timestamp};

use crate::{Error, Machine, Watch, facts::Facts, link::Link, quote::sh, session::Lane};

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

    pub fn process_folder(&self, index: usize) -> String {
        format!("{}/{index}", self.path)
    }

    pub fn watch_process(&self, index: usize) -> Watch {
        self.machine.watch(&self.process_folder(index))
    }

    /// Returns the number that all the member's descendants carry: see `descendants` in
    /// `sh/library.sh`.
    pub fn mark(&self) -> u64 {
        let owner_id = self.machine.owner_id();
        let hash = blake3::hash(format!("{owner_id}/{}", self.member_name).as_bytes());
        let random = hash.as_bytes().first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        // As a limit in KiB, the mark exceeds any memory, yet in bytes it fits shell arithmetic.
        1 << 51 | random >> 13
    }

    /// Returns shell text that creates the folder's parent.
    pub fn create_parent_script(&self) -> String {
        let members = self.path.rsplit_once('/').map_or("", |(members, _)| members);
        sh!("[ -d {0} ] || mkdir -p {0}\n", members)
    }

    /// Makes this member the owner of a folder that is named after an earlier member.
    pub async fn claim(&self) -> Result<(), Error> {
        if self.path.ends_with(&self.member_name) {
            return Ok(());
        }
        // The folder appears together with its `owner` file, so that nobody mistakes it for the
        // folder of the slot's first member.
        let script = sh!(
            r#"folder={0}; new=${{folder%/*}}/.{1}-new; owner={2}
            [ -d "$folder" ] || {{ mkdir -p "$new"; write_in_place "$new/owner" "$owner"; mv "$new" "$folder"; }}
            grep -qsxF {1} "$folder/owner" || fail "an earlier attempt still has the folder $folder""#,
            self.path,
            self.member_name,
            format!("{}\n", self.member_name)
        );
        self.link().run(Lane::Quick, &script).await.map(drop)
    }

    /// Moves the folder among the ended ones, of which only the newest are kept.
    pub async fn retire(&self) -> Result<(), Error> {
        self.machine.retire(&self.path, &self.member_name).await
    }

    /// Exempts the folder from all clean-up.
    pub async fn keep(&self) -> Result<(), Error> {
        self.link().run(Lane::Quick, &sh!("true >{}/keep || true", self.path)).await.map(drop)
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
