//! The secret values that clients send to the daemon. These types have no `Debug`, so that they
//! cannot be logged.

use std::{collections::BTreeMap, sync::Arc};

use schedhost_core::JobId;
use schedhost_fleet::Variables;
use schedhost_ssh::Answers;
use serde::{Deserialize, Serialize};

/// The passwords and environments that a daemon holds in memory and never writes to disk.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SessionCredentials {
    pub submitters: Vec<Submitter>,
    /// The SSH passwords, by machine name.
    pub passwords: BTreeMap<String, String>,
    /// The user's answers to login prompts.
    pub answers: Answers,
    /// The environments of recent commands, which are searched for cloud credentials.
    pub environments: Vec<Arc<Variables>>,
}

/// The environment of a command that submitted these jobs, or attached to them later. The jobs'
/// secrets are taken from it, and their processes on the local machine inherit it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Submitter {
    pub jobs: Vec<JobId>,
    pub environment: Arc<Variables>,
}
