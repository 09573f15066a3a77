//! The scheduler's inputs, and the records and actions that it produces.

mod external;

use std::collections::BTreeMap;

pub use external::{ExitMarkers, ExternalCommand, ExternalJobEvent, Observation};

use crate::{
    Allocation, Capacity, CloudReply, CloudRequest, Contact, Event, Exit, Fault, Frozen, Hardware,
    Job, JobId, MemberId, MetricPoint, Metrics, Plan, Rental, Round, Signal, Subject, Timestamp,
    UsageSummary, Work, WorkspaceInfo,
};

/// A save that may be incomplete. The job goes on without it if attempts fail on it.
#[derive(Clone, Debug, PartialEq)]
pub struct Trial {
    pub save: String,
    /// Whether the save is tried once more after an attempt has failed on it right at the start.
    pub has_second_chance: bool,
}

/// Something that happened in the world. A late or repeated input is ignored.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    MachineUp(String, Capacity),
    /// This is sent in place of `MachineUp` for a rental that has never been ready.
    MachineInspected(String, Hardware),
    MachineDown(String, String),
    /// A machine that was down is being tried again, because a new job could use it.
    MachineRetried(String),
    /// A machine's description changed, so its capacity is unknown until it answers again.
    MachineChanged(String),
    /// A machine reported the devices on which processes run, and who owns those processes.
    DevicesInUse(String, BTreeMap<u32, String>),
    /// The host has renewed a rented machine's lease.
    Contact(String, Contact),
    CloudAnswered {
        cloud: String,
        subject: Subject,
        answer: Result<CloudReply, Fault>,
    },
    /// The host has no value for these secrets of a job.
    SecretsMissing(JobId, Vec<String>),
    Prepared(MemberId, WorkspaceInfo),
    /// A member could not be prepared or started, for a reason other than the connection.
    Faulted {
        member: MemberId,
        reason: String,
        exit_code: Option<i32>,
    },
    /// A member was not started, because another scheduler has claimed one of its GPUs. A later
    /// `DevicesInUse` says when that GPU is free.
    GpuTaken {
        member: MemberId,
        index: u32,
        owner: String,
    },
    Planned(Vec<MemberId>, Result<Plan, String>),
    External(MemberId, ExternalJobEvent),
    Exited {
        member: MemberId,
        process: usize,
        exit: Exit,
    },
    /// A member has reached the job's `max_run` by its machine's clock, no later than this time.
    TimedOut(MemberId, Timestamp),
    Reported {
        member: MemberId,
        rank: u32,
        metrics: Metrics,
    },
    /// The user has been warned that a member's log is ambiguous about the metric with this name.
    MetricAmbiguous(MemberId, String),
    /// This sums up what a member has used so far.
    UsageMeasured(MemberId, UsageSummary),
    /// A member is gone, with an error if its logs or outputs could not be downloaded.
    Released(MemberId, Result<(), String>),
    /// A member's checkpoint, as it was at the given time, is safely stored on the host.
    Checkpointed(MemberId, Timestamp),
    /// A member that is being prepared was given this save, which may be incomplete.
    RestoredOnTrial(MemberId, Trial),
    Gathered(JobId, Result<(), String>),
    WorkerReady(MemberId, Frozen),
    /// The initial weights have been downloaded and validated, or that failed.
    Shared(MemberId, Result<(), String>),
    /// A worker's weights have been downloaded and have the right shape, or that failed.
    Trained {
        member: MemberId,
        round: u32,
        result: Result<Work, String>,
    },
    /// A worker has stopped training, and waits for the job's final model. Its last result is that
    /// of `last_round`, which may still be on its way.
    WorkerLeft {
        member: MemberId,
        last_round: u32,
        /// Whether the worker left before it could say how many samples that result holds.
        lacks_samples: bool,
    },
    /// A round's model is stored, without the results listed; or it could not be stored.
    Averaged {
        job: JobId,
        round: u32,
        left_out: Result<Vec<(MemberId, String)>, String>,
    },
}

/// Work for the runtime to do, once the records that came with it are durable. After a restart the
/// scheduler repeats every action that has had no answer, so each action must be safe to repeat.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Prepare(MemberId),
    Plan(Allocation),
    /// Start those of the member's processes that have never been started, and watch them all.
    Start(MemberId),
    Signal(MemberId, Signal),
    /// End everything that the member started, then download its logs and outputs.
    Stop(MemberId, Signal),
    /// Clean up the member's folder, now that its release is recorded.
    Discard(MemberId),
    /// Put the attempt's outputs, and the model, where the user will look for them.
    Gather(JobId),
    WorkerCommand(MemberId, WorkerCommand),
    /// Answer the latest [`ExternalJobEvent`] of the task that starts or stops this member.
    External(MemberId, ExternalCommand),
    /// Average these results, each with its number of samples.
    Average {
        job: JobId,
        round: u32,
        results: Vec<(MemberId, u64)>,
        steps: BTreeMap<MemberId, u64>,
    },
    /// Delete this round's model, which is no longer needed now that the next round is recorded.
    DropModel {
        job: JobId,
        round: u32,
    },
}

impl Action {
    pub fn job(&self) -> JobId {
        match self {
            Self::Prepare(member)
            | Self::Start(member)
            | Self::Signal(member, _)
            | Self::Stop(member, _)
            | Self::Discard(member)
            | Self::WorkerCommand(member, _)
            | Self::External(member, _) => member.job,
            Self::Plan(Allocation { job, .. })
            | Self::Gather(job)
            | Self::Average { job, .. }
            | Self::DropModel { job, .. } => *job,
        }
    }
}

/// What a worker is told to do next. `patch` names the frozen tensors to send to the worker first.
#[derive(Clone, Debug, PartialEq)]
pub enum WorkerCommand {
    Share {
        frozen: Vec<String>,
    },
    Train {
        round: u32,
        seed: u32,
        patch: Vec<String>,
        /// The next round's seed, if the worker is to begin that round without waiting for a
        /// command.
        seed_ahead: Option<u32>,
        /// Whether the worker trains for half a round, to catch up with those that have begun.
        catches_up: bool,
    },
    Finish {
        leader: bool,
        patch: Vec<String>,
    },
}

/// Records to store in one atomic, durable step, and then actions.
#[derive(Debug, Default)]
pub struct Effects {
    pub jobs: Vec<Job>,
    pub events: Vec<(JobId, Event)>,
    pub rounds: Vec<(JobId, Round)>,
    /// The metric values that were accepted, oldest first, each with its job and its metric's name.
    pub metric_points: Vec<(JobId, String, MetricPoint)>,
    pub rentals: Vec<Rental>,
    pub actions: Vec<Action>,
    pub requests: Vec<CloudRequest>,
}
