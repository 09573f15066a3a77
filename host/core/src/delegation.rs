//! Jobs that an external scheduler runs, such as Slurm. `wit/delegation.wit` explains the
//! launcher's part.
//!
//! Such a job has one member, which claims no resources and runs on the submit host.

use std::{collections::BTreeMap, fmt, time::Duration};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// The longest name of an external job. `handover.name` in `wit/delegation.wit` promises this limit
/// to every launcher.
const MAX_NAME_LEN: usize = 49;
/// How many characters of the run's id are appended to a name to make it unique.
pub(crate) const NAME_SUFFIX_LEN: usize = 12;
/// The pause between status polls right after a change. It then grows to the launcher's own pause.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(3600);

/// One attempt's job in the external scheduler. It is recorded before it is submitted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExternalJob {
    pub name: String,
    pub commands: Commands,
    /// Whether the external scheduler is known to have received the job.
    pub is_accepted: bool,
    pub id: Option<String>,
    pub phase: ExternalPhase,
    pub detail: String,
    /// Why the job's status is unavailable just now.
    pub status_error: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Commands {
    pub files: BTreeMap<String, String>,
    pub submit: Vec<String>,
    pub status: Vec<String>,
    pub history: Option<Vec<String>>,
    pub logs: Option<Vec<String>>,
    pub cancel: Vec<String>,
    pub signal: Option<Vec<String>>,
    pub clean_up: Option<Vec<String>>,
    pub pause: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Handover {
    pub name: String,
    pub folder: String,
    pub log: String,
    pub image: Option<String>,
    pub max_run: Option<Duration>,
    pub may_restart: bool,
}

/// How one of the [`Commands`] ended.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CommandOutput {
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Receipt {
    Accepted(Option<String>),
    Refused(String),
    Unsure(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExternalPhase {
    #[default]
    Waiting,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    Preempted,
    Absent,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExternalStatus {
    pub phase: ExternalPhase,
    pub detail: String,
    pub id: Option<String>,
    pub exit_code: Option<i32>,
    pub ran: Option<Duration>,
    /// After a failure, the index of the process that failed first. `error_line` is its last error.
    pub failed_process: Option<usize>,
    pub error_line: Option<String>,
}

impl ExternalPhase {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running)
    }
}

impl ExternalJob {
    /// These paths are relative to the member's folder. `TASK` is the wrapper of the job's
    /// processes.
    pub const FILES: &str = "outside/files";
    pub const LOG: &str = "outside/log";
    pub const TASK: &str = "outside/task";

    /// Returns whether the job must be cancelled before its member is released. An absent job must
    /// be, because the external scheduler has never said that it ended.
    pub fn may_still_run(&self) -> bool {
        !self.phase.has_ended() || self.phase == ExternalPhase::Absent
    }
}

/// Prints a name such as `job 42`.
impl fmt::Display for ExternalJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job {}", self.id.as_ref().unwrap_or(&self.name))
    }
}

/// Why the host would not run the commands that a launcher gave.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum CommandsError {
    #[error("its {0} command is empty")]
    EmptyCommand(&'static str),
    #[error("its {0} command has a NUL byte")]
    NulInCommand(&'static str),
    #[error("{0:?} is not a plain file name")]
    InvalidFileName(String),
    #[error("its file {0} has a NUL byte")]
    NulInFile(String),
    #[error("it has no logs command, and its external scheduler shares no files")]
    NoLogs,
}

impl Commands {
    /// Returns the shortest time between two runs of the status command.
    pub fn shortest_pause(&self) -> Duration {
        self.pause.clamp(MIN_PAUSE, FIRST_PAUSE)
    }

    pub(crate) fn longest_pause(&self) -> Duration {
        self.pause.clamp(MIN_PAUSE, MAX_PAUSE)
    }

    /// Returns each command with its name.
    pub fn all(&self) -> impl Iterator<Item = (&'static str, &Vec<String>)> {
        let all = [
            ("submit", Some(&self.submit)),
            ("status", Some(&self.status)),
            ("history", self.history.as_ref()),
            ("logs", self.logs.as_ref()),
            ("cancel", Some(&self.cancel)),
            ("signal", self.signal.as_ref()),
            ("clean-up", self.clean_up.as_ref()),
        ];
        all.into_iter().filter_map(|(name, argv)| Some((name, argv?)))
    }

    /// Checks a launcher's answer before anything acts on it.
    pub fn check(&self, shares_files: bool) -> Result<(), CommandsError> {
        for (name, argv) in self.all() {
            if argv.first().is_none_or(String::is_empty) {
                return Err(CommandsError::EmptyCommand(name));
            } else if argv.iter().any(|word| word.contains('\0')) {
                return Err(CommandsError::NulInCommand(name));
            }
        }
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        for (name, text) in &self.files {
            if !name.starts_with(char::is_alphanumeric) || !name.chars().all(is_plain) {
                return Err(CommandsError::InvalidFileName(name.clone()));
            } else if text.contains('\0') {
                return Err(CommandsError::NulInFile(name.clone()));
            }
        }
        if self.logs.is_some() || shares_files { Ok(()) } else { Err(CommandsError::NoLogs) }
    }
}

/// Returns a DNS label that begins like the job's name, since Kubernetes accepts no other name.
pub(crate) fn external_name(job: &str, run_id: &str) -> String {
    let mut words = job.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut stem = words.join("-").to_ascii_lowercase();
    if !stem.starts_with(|c: char| c.is_ascii_lowercase()) {
        stem.insert_str(0, "job-");
    }
    stem.truncate(MAX_NAME_LEN - NAME_SUFFIX_LEN - 1);
    format!("{}-{}", stem.trim_end_matches('-'), &run_id[..NAME_SUFFIX_LEN])
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_name_becomes_a_dns_label() {
        let name = |job: &str| super::external_name(job, "0123456789abcdef");
        assert_eq!(name("My_Run[lr=0.1]"), "my-run-lr-0-1-0123456789ab");
        assert_eq!(name("3d"), "job-3d-0123456789ab");
        assert_eq!(name("日本語"), "job-0123456789ab");
        assert_eq!(name(&"x".repeat(99)).len(), 49);
        assert_eq!(name(&"ab-".repeat(30)).matches("--").count(), 0);
    }
}
