//! What a project's config file tells the daemon, apart from its jobs.

use std::{collections::BTreeMap, path::PathBuf};

use schedhost_core::{Budget, CloudSpec, PluginRef};
use schedhost_fleet::MachineSpec;
use serde::{Deserialize, Serialize};

/// The machines, clouds, budget and policies that one project configures.
#[derive(Clone, Serialize, Deserialize)]
pub struct Configuration {
    pub project: PathBuf,
    /// These machines replace those that the project configured earlier.
    pub machines: BTreeMap<String, MachineSpec>,
    pub clouds: BTreeMap<String, CloudSpec>,
    pub budget: Option<Budget>,
    pub placement: PolicyChoice,
    pub acquisition: PolicyChoice,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PolicyChoice {
    pub plugin: PluginRef,
    /// Whether the plugin replaces the policy even if the scheduler is serving or busy.
    pub force: bool,
}
