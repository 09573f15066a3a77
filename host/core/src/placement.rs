//! The changes that a placement policy is sent, and the decisions that it returns.

use std::sync::Arc;

use crate::{JobId, JobSpec, MachineView, Misfit, Placement, Progress, Timestamp};

/// A job that runs, or that nothing but placement keeps from running.
#[derive(Clone, Debug, PartialEq)]
pub struct JobView {
    pub id: JobId,
    pub spec: Arc<JobSpec>,
    pub submitted: Timestamp,
    /// When the current attempt was placed, if the job is running.
    pub started: Option<Timestamp>,
    pub progress: Progress,
    pub placed: Vec<Placement>,
    pub vacant: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Job(JobView),
    JobGone(JobId),
    /// A machine that can be reached.
    Machine(MachineView),
    MachineGone(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Start(JobId, Vec<Placement>),
    Preempt(JobId),
    Explain(JobId, String),
    WakeAt(Timestamp),
}

/// Why the host would not act on a policy's decision.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PlacementError {
    #[error("it tried to start job {0}, which is not waiting")]
    NotWaiting(JobId),
    #[error("it tried to preempt job {0}, which is not running")]
    NotRunning(JobId),
    #[error("it tried to start slots {given:?} of job {job}, whose vacant slots are {vacant:?}")]
    WrongSlots { job: JobId, given: Vec<u32>, vacant: Vec<u32> },
    #[error("it tried to put job {job} on {machine}, which {problem}")]
    DoesNotFit { job: JobId, machine: String, problem: Misfit },
}
