//! Requests for text that the daemon makes from jobs' histories and logs.
//!
//! A scheduler that lacked a job's secrets could not mask them in its logs. So the client sends the
//! values that it has, and no log is quoted unless all of the job's secrets can be masked.

use schedhost_core::JobId;
use schedhost_fleet::Secrets;
use serde::{Deserialize, Serialize};

use crate::request::route;

/// Asks for the end of the log that most likely explains why a job failed.
#[derive(Serialize, Deserialize)]
pub struct GetErrorOutput {
    pub job: JobId,
    pub secrets: Secrets,
}
route!("/reports/error-output": GetErrorOutput => Option<String>);

#[derive(Serialize, Deserialize)]
pub struct GetHtmlReport {
    pub jobs: Vec<JobId>,
    pub secrets: Secrets,
}
route!("/reports/html": GetHtmlReport => String);

/// Asks for the jobs' Gantt chart and a summary of where their time went, as plain text.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetTrace {
    pub jobs: Vec<JobId>,
    /// The width of the terminal, in columns.
    pub width: u16,
}
route!("/reports/trace": GetTrace => String);
