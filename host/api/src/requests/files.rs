//! Requests for a job's logs and other files, and for the start of a snapshot's upload.

use std::path::PathBuf;

use schedhost_core::JobId;
use serde::{Deserialize, Serialize};

use crate::{
    request::route,
    views::{FileView, LogView},
};

/// Lists the logs that these jobs have so far. They are ordered by job and member. A member's set-up
/// logs come first, oldest first, and then its processes' logs.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListLogs {
    pub jobs: Vec<JobId>,
    /// Asks for the offset of each log's last lines. Each redraw of a line counts as a line.
    pub tail: Option<usize>,
}
route!("/logs/list": ListLogs => Vec<LogView>);

/// Lists one page of a folder within a job's folder, ordered by name.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListFiles {
    pub job: JobId,
    /// A relative path, such as `outputs`. The job's folder itself is the empty path.
    pub path: String,
    /// The previous page's [`FilePage::next`].
    pub cursor: Option<String>,
}
route!("/files/list": ListFiles => FilePage);

#[derive(Debug, Serialize, Deserialize)]
pub struct FilePage {
    pub files: Vec<FileView>,
    /// This is `None` on the last page.
    pub next: Option<String>,
}

/// Downloads a log, an output, a checkpoint's file or a model, or a part of one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadFile {
    pub job: JobId,
    /// A path within the job's folder.
    pub path: String,
    #[serde(default)]
    pub offset: u64,
    /// The most bytes to read. With `None`, the file is read to its end.
    pub length: Option<u64>,
}

/// Asks which of a project's files the daemon has already, so that an upload can leave them out.
#[derive(Debug, Serialize, Deserialize)]
pub struct LastCapture {
    /// The project's canonical path on the client's machine.
    pub project: PathBuf,
}
