//! The exchange between the scheduler and the task that works for an external job's member.
//!
//! The task reports an event and waits. The scheduler answers with a command, whose result is the
//! next event. `Action::Start` begins an exchange with `ReadyToFollow`, and `Action::Stop` begins
//! one with `ReadyToCancel`.

use std::time::Duration;

use crate::{ExternalJob, ExternalStatus, Plan, Receipt};

/// What the runtime has done for an external job, and what it saw.
#[derive(Clone, Debug, PartialEq)]
pub enum ExternalJobEvent {
    /// The job has been planned. The plan lists the processes whose logs will be downloaded.
    Planned(Plan, Box<ExternalJob>),
    ReadyToFollow,
    Submitted(Receipt),
    /// This is the result of `PollQueued` or `PollRunning`.
    Polled(Observation),
    /// The logs are downloaded. The status is that of `Collect`, with the details of a failure.
    Collected(ExternalStatus),
    /// The submit command can no longer start. This has its receipt, if it has ever been started.
    ReadyToCancel(Option<Receipt>),
    /// This is the result of `Cancel`: that of the cancel command, and then the job's status.
    CancelSent(Result<(), String>, Observation),
    /// This is the result of `PollCancelled`.
    PolledAfterCancel(Observation),
}

/// What the runtime is to do next for an external job. A command waits for its `pause` first.
#[derive(Clone, Debug, PartialEq)]
pub enum ExternalCommand {
    /// Run the submit command, unless the submit host has ever started it, and read its receipt.
    Submit,
    PollQueued {
        pause: Duration,
    },
    /// Download the new part of the job's log, and then poll.
    PollRunning {
        pause: Duration,
    },
    /// Download the rest of the logs of a job that has ended with this status.
    Collect(ExternalStatus),
    /// Run the cancel command, and then poll.
    Cancel {
        pause: Duration,
    },
    PollCancelled {
        pause: Duration,
    },
    /// Stop cancelling the job, and go on to release the member.
    FinishCancelling,
    /// Go on to release the member, since no job was submitted.
    SkipCancelling,
}

/// What one poll has found out about an external job.
#[derive(Clone, Debug, PartialEq)]
pub enum Observation {
    /// The status command listed the job.
    Listed(ExternalStatus),
    /// The status command did not list the job, so the other sources were read too.
    Unlisted {
        /// What the launcher made of the status command's output.
        status: ExternalStatus,
        /// The result of the history command, if the launcher has one.
        history: Option<Result<ExternalStatus, String>>,
        /// The job's exit markers, if its nodes share files with the submit host.
        exit_markers: Option<Result<ExitMarkers, String>>,
    },
    /// The status command failed for this reason.
    Failed(String),
}

/// What a job's processes recorded on the shared disk about how they ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExitMarkers {
    AllSucceeded,
    Failed {
        process: usize,
        code: i32,
    },
    Unfinished,
    /// No process has written anything.
    None,
}
