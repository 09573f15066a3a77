//! Why a job cannot be drafted.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// An error or a warning about one key of a job. It displays only its message, because only the
/// client knows whether the key came from a line of a config file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct KeyProblem {
    /// The path from the job's table to the key, such as `["roles", "ps", "gpus"]`.
    pub path: Vec<String>,
    pub message: String,
}

impl KeyProblem {
    pub(super) fn new(key: &str, message: impl Display) -> Self {
        Self::at(&[key], message)
    }

    pub(super) fn at(path: &[&str], message: impl Display) -> Self {
        Self {
            path: path.iter().map(|&key| key.to_owned()).collect(),
            message: message.to_string(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum DraftError {
    #[error(transparent)]
    Key(#[from] KeyProblem),
    #[error(
        "{0:?} is not a valid job name: a number would be mistaken for an id, and [ marks a \
         sweep's values"
    )]
    InvalidName(String),
    #[error("--mock runs a job here, and {scheduler} elsewhere; choose one")]
    MockIsDelegated { scheduler: String },
    #[error("these jobs wait for each other through `after`: {}", .0.join(", "))]
    DependencyCycle(Vec<String>),
}
