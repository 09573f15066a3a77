//! What drafting is given: a client's request, and what the caller knows of the project.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZero,
    path::{Path, PathBuf},
};

use schedhost_core::{JobSpec, PluginRef};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::config::{
    Job,
    values::{Text, Variable},
};

/// One job table, as a client sends it. The order of `keys.roles` and `keys.matrix` matters, so the
/// JSON must be read straight into this type, and not through a map that sorts its keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JobRequest {
    pub name: String,
    /// Text to show in brackets after the name, which tells apart tables that share their name.
    #[serde(default)]
    pub variant: Option<String>,
    /// The job's keys, with the flags already applied.
    pub keys: Job,
    #[serde(default)]
    pub defaults: JobDefaults,
    #[serde(default)]
    pub files: FileFacts,
    /// Whether the job runs on the scheduler's own machine, and claims nothing there.
    #[serde(default)]
    pub mock: bool,
}

/// What a project gives each job that does not say otherwise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JobDefaults {
    pub env: BTreeMap<Variable, Text>,
    pub on: Vec<String>,
    /// Whether a job that says nothing about GPUs sees all of its machine's, instead of none.
    pub sees_all_gpus: bool,
    /// Into how many shares each GPU is cut, for a job that asks for a whole number of them.
    pub gpu_sharers: Option<NonZero<u8>>,
}

/// What the client found when it looked for the files that a job's keys name. The default says
/// that nothing is missing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FileFacts {
    /// The scripts, package lists and programs that are not in the project's folder.
    pub missing: BTreeSet<PathBuf>,
    /// For each data set's `path` as written, its absolute form or why it cannot be read. A path
    /// that has no entry must be absolute already.
    pub data_paths: BTreeMap<PathBuf, Result<PathBuf, String>>,
}

/// What the caller knows of the project that the jobs belong to.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// The project's folder, which is recorded in each spec and never read.
    pub folder: &'a Path,
    /// The names of the project's own machines, in the config's order.
    pub machines: &'a [String],
    /// The name of the machine that mock jobs run on.
    pub mock_machine: &'a str,
    pub launchers: &'a dyn Launchers,
}

/// Answers the questions that need a launcher's code. An error is a message for the user.
pub trait Launchers {
    /// Returns the launcher that comes before a job's own, and plans one process for each member.
    fn plain(&self) -> PluginRef;

    /// Returns whether the launcher plans processes itself, and declares a setting of this name.
    fn takes_setting(&self, name: &str, setting: &str) -> Result<bool, String>;

    /// Finds a launcher by name, and checks that it accepts the settings.
    fn resolve(&self, name: &str, settings: Map<String, Value>) -> Result<PluginRef, String>;

    /// Returns the external scheduler that the launcher hands jobs to, if it does.
    fn external_scheduler(&self, launcher: &PluginRef)
    -> Result<Option<ExternalScheduler>, String>;

    /// Checks that a delegated job's launchers can plan it.
    fn check_delegated(&self, spec: &JobSpec) -> Result<(), String>;
}

pub struct ExternalScheduler {
    pub name: String,
    /// Whether the scheduler's nodes see the submit host's files.
    pub shares_files: bool,
}
