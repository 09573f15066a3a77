//! Says which jobs a request is about.

use std::path::PathBuf;

use schedhost_core::JobId;
use serde::{Deserialize, Serialize};

/// Selects the jobs that match any of `names` and have all of `tags`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    /// The ids or names of jobs. An empty list means every job.
    pub names: Vec<String>,
    pub tags: Vec<String>,
    pub scope: Scope,
    pub projects: Projects,
}

/// Narrows down the matching jobs. A job that is named by its id is always selected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    #[default]
    All,
    Unended,
    /// The jobs that have not ended, and those of the latest submission.
    Current,
}

/// The projects whose jobs are selected, in a state folder that projects share. A job that is named
/// by its id is always selected.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Projects {
    #[default]
    All,
    Only(PathBuf),
    /// This folder has no config file, so it is a project only if a job has been run from it.
    /// Otherwise every project's jobs count.
    OnlyIfUsed(PathBuf),
}

impl Selection {
    /// Selects jobs by id. `ids` must not be empty, because an empty list would select every job.
    pub fn of(ids: impl IntoIterator<Item = JobId>) -> Self {
        Self { names: ids.into_iter().map(|id| id.to_string()).collect(), ..Self::default() }
    }
}
