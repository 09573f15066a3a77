//! What goes into the scheduler, and what comes out.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{
    Allocation, Capacity, CloudReply, CloudRequest, Contact, Event, Exit, Fault, Frozen, Hardware,
    Job, JobId, MemberId, Metrics, Plan, Rental, Round, Subject, Timestamp, Work, WorkspaceInfo,
};

/// A save that the job goes on without if attempts fail on it.
#[derive(Clone, Debug, PartialEq)]
pub struct Trial {
    pub save: String,
    /// Whether it is tried once more after an attempt has failed on it at once.
    pub has_second_chance: bool,
}

/// Something that happened in the world. A late or repeated input is ignored.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    MachineUp(String, Capacity),
    /// Takes the place of `MachineUp` for a rental that has never been ready.
    MachineInspected(String, Hardware),
    MachineDown(String, String),
    /// A machine that was down is being tried again, for the sake of a new job.
    MachineRetried(String),
    /// A machine's description changed, so what it has is unknown until it answers again.
    MachineChanged(String),
    /// The devices on which processes run, and whose they are.
    DevicesInUse(String, BTreeMap<u32, String>),
    /// The host has renewed a rented machine's lease.
    Contact(String, Contact),
    CloudAnswered {
        cloud: String,
        subject: Subject,
        answer: Result<CloudReply, Fault>,
    },
    /// The secrets of a job that the host has no value for.
    SecretsMissing(JobId, Vec<String>),
    Prepared(MemberId, WorkspaceInfo),
    /// A member could not be prepared or started, for a reason other than the connection.
    Faulted {
        member: MemberId,
        reason: String,
        exit_code: Option<i32>,
    },
    Planned(Vec<MemberId>, Result<Plan, String>),
    External(MemberId, crate::ExternalJobEvent),
    Exited {
        member: MemberId,
        process: usize,
        exit: Exit,
    },
    Reported {
        member: MemberId,
        rank: u32,
        metrics: Metrics,
    },
    /// A member is gone, with an error if its logs or outputs could not be brought home.
    Released(MemberId, Result<(), String>),
    /// A member's checkpoint, as it was at that time, is safely home.
    Checkpointed(MemberId, Timestamp),
    /// A member that is being prepared was given this save, which may be incomplete.
    RestoredOnTrial(MemberId, Trial),
    Gathered(JobId, Result<(), String>),
    WorkerReady(MemberId, Frozen),
    /// The initial weights are home and sound, or are not.
    Shared(MemberId, Result<(), String>),
    /// A worker's weights are home and have the right shape, or do not.
    Trained {
        member: MemberId,
        round: u32,
        result: Result<Work, String>,
    },
    /// A worker has stopped training, and waits for the job's final model. It gives no result
    /// after that of `last_round`, which may still be on its way.
    WorkerLeft {
        member: MemberId,
        last_round: u32,
        /// Whether it left before it could say how many samples that result holds.
        lacks_samples: bool,
    },
    /// A round's model is stored, without the results listed; or it could not be stored.
    Averaged {
        job: JobId,
        round: u32,
        left_out: Result<Vec<(MemberId, String)>, String>,
    },
}

/// Something to do, once the records that came with it are durable. After a restart the scheduler
/// asks again for all that it has had no answer to, so each action must be safe to repeat.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Prepare(MemberId),
    Plan(Allocation),
    /// Start whichever of its processes have never been started, and watch them all.
    Start(MemberId),
    Signal(MemberId, Signal),
    /// End all that it started, then bring its logs and outputs home.
    Stop(MemberId, Signal),
    /// Its release is on record, so its folder may be cleaned up.
    Discard(MemberId),
    /// Put the attempt's outputs, and the model, where the user will look for them.
    Gather(JobId),
    WorkerCommand(MemberId, WorkerCommand),
    /// Average these results, each with its number of samples.
    Average {
        job: JobId,
        round: u32,
        results: Vec<(MemberId, u64)>,
        steps: BTreeMap<MemberId, u64>,
    },
    /// A round is on record, so the model before it is needed no longer.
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
            | Self::WorkerCommand(member, _) => member.job,
            Self::Plan(Allocation { job, .. })
            | Self::Gather(job)
            | Self::Average { job, .. }
            | Self::DropModel { job, .. } => *job,
        }
    }
}

/// What a worker is told to do next. `patch` names the frozen tensors that it must be sent first.
#[derive(Clone, Debug, PartialEq)]
pub enum WorkerCommand {
    Share {
        frozen: Vec<String>,
    },
    Train {
        round: u32,
        seed: u32,
        patch: Vec<String>,
        /// The next round's seed, if the worker is to begin that round without its order.
        seed_ahead: Option<u32>,
        /// Whether it takes half a round, to draw level with workers that have begun already.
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
    pub rentals: Vec<Rental>,
    pub actions: Vec<Action>,
    pub requests: Vec<CloudRequest>,
}

/// A POSIX signal. It travels by name, since numbers differ between systems.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Signal {
    Hup,
    Int,
    Quit,
    Kill,
    Usr1,
    Usr2,
    Term,
    Cont,
    Stop,
}

impl Signal {
    /// With the numbers that they have on Linux.
    const ALL: [(Self, &str); 9] = [
        (Self::Hup, "1"),
        (Self::Int, "2"),
        (Self::Quit, "3"),
        (Self::Kill, "9"),
        (Self::Usr1, "10"),
        (Self::Usr2, "12"),
        (Self::Term, "15"),
        (Self::Cont, "18"),
        (Self::Stop, "19"),
    ];

    /// Whether sending it means that the job is to end.
    pub fn cancels(self) -> bool {
        matches!(self, Self::Int | Self::Quit | Self::Kill | Self::Term)
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

impl FromStr for Signal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.to_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let found = Self::ALL.iter().find(|(s, number)| s.to_string() == name || *number == name);
        found.map(|&(signal, _)| signal).ok_or_else(|| {
            format!("use one of {}", Self::ALL.map(|(signal, _)| signal.to_string()).join(", "))
        })
    }
}
