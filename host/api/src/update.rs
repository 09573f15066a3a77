//! The lines of the event stream.

use schedhost_core::JobId;
use serde::{Deserialize, Serialize};

use crate::views::{EventView, JobView, LogView, RoundView};

/// One line of the event stream. A job's events, rounds and logs come before the view that results
/// from them, so a client that sees a job end has had its whole history.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Update {
    /// The job as it is now. States that last only a moment may be skipped.
    Job(Box<JobView>),
    Event {
        job: JobId,
        event: EventView,
    },
    Round {
        job: JobId,
        round: RoundView,
    },
    /// A log exists or has grown. Its process may be missing from the job until the next view.
    Log(LogView),
    /// Every event of the watched jobs up to this number has been sent. A client that reconnects
    /// passes it as [`Watch::after`](crate::requests::Watch::after), and then misses nothing.
    Cursor(u64),
    /// The scheduler is exiting for this reason, and no other should be started in its place.
    Halted(String),
}
