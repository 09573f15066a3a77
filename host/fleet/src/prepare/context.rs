//! Holds what the steps of one member's preparation share.

use std::{collections::BTreeMap, path::Path};

use schedhost_core::{JobSpec, Level};
use schedhost_protocol::command::{BaseEnvironment, FindProgram};
use schedhost_snapshot::{BlobStore, Snapshot};

use super::inputs::Inputs;
use crate::{
    Error, LogListener, Secrets,
    link::Link,
    member::{MemberFolder, Spawner},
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
    /// Is told whenever one of those logs grows.
    pub log_listener: Option<&'a LogListener>,
    /// Receives warnings, and the name of each step that may take a while.
    pub note: &'a (dyn Fn(Level, String) + Sync),
}

/// What every step of one member's preparation reads. No step changes it.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub member: &'a MemberFolder,
    pub spawner: Spawner<'a>,
    pub request: &'a Preparation<'a>,
    pub snapshot: &'a Snapshot,
    /// The cache folder with the machine's copy of the project.
    pub mirror: &'a str,
}

impl Context<'_> {
    pub fn link(&self) -> &Link {
        self.member.link()
    }

    /// Returns the environment that an installer or a set-up command starts from.
    pub fn job_variables(&self) -> BaseEnvironment {
        let mut variables = self.request.secrets.clone();
        variables.extend(self.request.spec.env.clone());
        self.spawner.base_environment(variables)
    }

    /// Returns the path of the first of these programs that the job would find.
    pub async fn find_program(&self, names: &[&str]) -> Result<Option<String>, Error> {
        let names = names.iter().map(|&name| name.to_owned()).collect();
        self.link().call(FindProgram { base: self.job_variables(), names }).await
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
