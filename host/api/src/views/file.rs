//! The views of a job's logs and other files. [`ReadFile`](crate::requests::ReadFile) reads both.

use schedhost_core::JobId;
use serde::{Deserialize, Serialize};

/// The daemon's copy of one stream of a process's output, or of a set-up command's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogView {
    pub job: JobId,
    /// The position of the log's member in [`JobView::members`](super::JobView::members).
    pub member: usize,
    pub kind: LogKind,
    pub stream: OutputStream,
    /// The log's path within the job's folder.
    pub path: String,
    /// The number of bytes so far. A log only grows.
    pub size: u64,
    /// The offset of the last lines that the request asked for, or else 0.
    pub tail_offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogKind {
    Setup,
    /// The log of the member's process at this position.
    Process(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputStream {
    Stdout,
    Stderr,
}

/// An entry of a folder within a job's folder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileView {
    pub name: String,
    /// The size of a file, or `None` for a folder.
    pub size: Option<u64>,
}
