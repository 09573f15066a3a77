//! Holds what the steps of one member's preparation share.

use std::{collections::BTreeMap, path::Path};

use schedhost_core::{JobSpec, Level};
use schedhost_snapshot::{BlobStore, Snapshot};

use super::inputs::Inputs;
use crate::{
    Error, Secrets,
    member::{InheritedEnvironment, MemberFolder, Spawner},
    session::Lane,
};

/// A request to prepare one member.
pub struct Preparation<'a> {
    pub spec: &'a JobSpec,
    pub blob_store: &'a BlobStore,
    /// The host's own variables for this member. The job's variables override them.
    pub variables: BTreeMap<String, String>,
    /// The indexes of the member's devices.
    pub devices: &'a [u32],
    pub secrets: &'a Secrets,
    /// The outputs of the jobs that this one depends on.
    pub inputs: &'a Inputs,
    /// Whether the member cannot progress without the host, so a watchdog may stop its machine.
    pub waits_for_host: bool,
    /// The folder on the host for the logs of setup commands.
    pub logs: &'a Path,
    /// Receives warnings, and the name of each step that may take a while.
    pub note: &'a (dyn Fn(Level, String) + Sync),
}

/// What every step of one member's preparation reads. No step changes it.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub member: &'a MemberFolder,
    pub inherited: &'a InheritedEnvironment,
    pub spawner: Spawner<'a>,
    pub request: &'a Preparation<'a>,
    pub snapshot: &'a Snapshot,
    /// The cache folder with the machine's copy of the project.
    pub mirror: &'a str,
}

impl Context<'_> {
    pub async fn run(&self, lane: Lane, script: &str) -> Result<String, Error> {
        self.member.link().run(lane, script).await
    }

    /// Tells the user of a step that may take a while.
    pub fn announce(&self, activity: impl Into<String>) {
        (self.request.note)(Level::Info, activity.into());
    }

    /// Returns a text that identifies a project path and its contents, if it has any.
    pub fn fingerprint(&self, path: &Path) -> String {
        format!("{} {}", path.display(), self.snapshot.fingerprint(path).unwrap_or_default())
    }
}
