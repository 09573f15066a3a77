//! Requests that list, watch and control jobs.

use schedhost_core::{JobId, Signal};
use serde::{Deserialize, Serialize};

use crate::{Selection, SessionCredentials, request::route, views::JobView};

/// Lists one page of the selected jobs, newest first. An id or name that no job has is an error.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ListJobs {
    pub selection: Selection,
    pub detail: Detail,
    /// The most jobs in the page. The default, and the maximum, is [`ListJobs::MAX_LIMIT`].
    pub limit: Option<usize>,
    /// The previous page's [`JobPage::next`].
    pub cursor: Option<PageCursor>,
}
route!("/jobs/list": ListJobs => JobPage);

impl ListJobs {
    pub const MAX_LIMIT: usize = 2000;
}

/// How much of each job's history is included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Detail {
    #[default]
    Summary,
    Rounds,
    RoundsAndNotes,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PageCursor {
    /// The next page has only jobs with lower ids.
    pub before: JobId,
    /// The newest job when the first page was made. Later submissions do not change the selection.
    pub newest: JobId,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct JobPage {
    pub jobs: Vec<JobView>,
    /// This is `None` on the last page.
    pub next: Option<PageCursor>,
    /// Whether some of the jobs have not ended, and no scheduler is keeping them up to date.
    pub is_stale: bool,
}

/// Starts a stream of [`Update`](crate::Update)s, which begins with each job's past and lasts until
/// either end closes the connection. Rounds are always sent from the first.
#[derive(Debug, Serialize, Deserialize)]
pub struct Watch {
    pub jobs: Vec<JobId>,
    /// Only events with higher numbers are sent.
    pub after: Option<u64>,
    /// Whether the jobs' logs are listed, and each is sent again whenever it grows.
    #[serde(default)]
    pub logs: bool,
}

/// Sends a signal to jobs. A signal that cancels them is on disk when the response comes, and any
/// other has been delivered.
#[derive(Debug, Serialize, Deserialize)]
pub struct SignalJobs {
    pub jobs: Vec<JobId>,
    pub signal: Signal,
    /// The reason that a cancelled job will show.
    pub reason: String,
}
route!("/jobs/signal": SignalJobs => ());

/// Queues again those of the jobs that failed or were cancelled.
#[derive(Serialize, Deserialize)]
pub struct ResumeJobs {
    pub jobs: Vec<JobId>,
    /// A new total of rounds. With it, local-SGD jobs that succeeded are queued again too.
    pub rounds: Option<u32>,
    pub credentials: SessionCredentials,
}
route!("/jobs/resume": ResumeJobs => ());
