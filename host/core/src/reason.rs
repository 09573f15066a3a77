//! The reasons why a job, an attempt or a member ends. `Display` gives the sentence that users read.

use std::time::Duration;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Exit, JobId, dollars, format_duration, text::in_parentheses};

/// In these variants `member`, `process` and `worker` are names such as `ps 0 on lab1`, and `title`
/// is a name such as `slurm job 42`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// A reason that a user, a plugin or the runtime gave, or that release 0.1.0 stored.
    #[error("{0}")]
    Text(String),

    #[error("job {job}, which it comes after, failed")]
    DependencyFailed { job: JobId },
    #[error("job {job}, which it comes after, was cancelled")]
    DependencyCancelled { job: JobId },
    #[error("the job needs {needs}, which the reachable machines cannot provide; {fleet}")]
    NoReachableMachine { needs: String, fleet: String },
    #[error(
        "the job needs {needs}, which the machines cannot provide: {fleet}; ask for less, add a \
         machine to schedhost.toml, or try it with --mock"
    )]
    NoSuitableMachine { needs: String, fleet: String },
    #[error("not started within its max_wait of {} (it {why})", format_duration(*.limit))]
    WaitLimit { limit: Duration, why: String },

    #[error("timed out: it ran for its max_run of {}", format_duration(*.limit))]
    RunLimit { limit: Duration },
    #[error("it was preempted")]
    Preempted,
    #[error("{process} {exit}")]
    ProcessExited { process: String, exit: Exit },
    #[error("on {machine}, {problem}")]
    CouldNotStart { machine: String, problem: String },
    #[error("GPU {index} of {machine} was taken by {owner}")]
    GpuTaken { machine: String, index: u32, owner: String },
    #[error("the job before it on {machine} is taking longer than expected")]
    NoRoom { machine: String },
    #[error("{member} is unreachable")]
    MemberUnreachable { member: String },
    #[error("{member} was lost after being unreachable for {}: {why}", format_duration(*.after))]
    MemberLost { member: String, after: Duration, why: String },
    #[error("its outputs were not downloaded: {cause}")]
    OutputsUnreachable { cause: Box<Reason> },

    #[error("{machine} {why}")]
    RentalEnded { machine: String, why: String },
    #[error("{machine} was restarted")]
    RentalRestarted { machine: String },
    #[error("it was cancelled, and {cause}")]
    CancelledAndLost { cause: Box<Reason> },
    #[error("too many machines failed in a row; {last}")]
    TooManyFailedStarts { last: Box<Reason> },
    #[error("it lost {count} machines without saving a checkpoint or a round; the last, {last}")]
    TooManyLosses { count: u32, last: Box<Reason> },
    /// Each of the job's clouds is listed, with the reason why renting on it has stopped.
    #[error("{}", describe_halts(.clouds))]
    RentingHalted { clouds: Vec<(String, String)> },
    #[error("the budget cannot pay for another machine; raise `total` in [budget]")]
    BudgetExhausted,
    #[error("needs {need}, and the budget has {} left; raise `total`", dollars(*.left))]
    SetupOverBudget { need: String, left: f64 },

    #[error("the initial weights of {worker} are unusable: {why}")]
    UnusableInitialWeights { worker: String, why: String },
    #[error(
        "the frozen tensor {tensor} of worker {slot} is not the one that the job started with; \
         build frozen weights the same way every time, or set save_frozen = true"
    )]
    FrozenTensorDiffers { tensor: String, slot: u32 },
    #[error("round {round} has no usable result: {}", describe_results(.left_out))]
    NoUsableResult { round: u32, left_out: Vec<(String, String)> },
    #[error("round {round} could not be stored: {why}")]
    RoundNotStored { round: u32, why: String },
    #[error(
        "its workers left the loop over rounds() before they had trained, so there is no model"
    )]
    LeftBeforeTraining,
    #[error(
        "its program ended without finishing a round; a job with `rounds` must loop over \
         schedhost.rounds(model)"
    )]
    NoRoundFinished,
    #[error("no worker was left after round {round}; resume the job")]
    NoWorkerLeft { round: u32 },
    /// This is the only reason that comes with a success.
    #[error("its workers stopped early, and the model is that of round {round} of {rounds}")]
    StoppedEarly { round: u32, rounds: u32 },

    #[error("{scheduler} did not accept the job: {why}")]
    ExternalRefused { scheduler: String, why: String },
    #[error("{title} was preempted")]
    ExternalPreempted { title: String },
    #[error("{title} was cancelled outside schedhost")]
    ExternalCancelled { title: String },
    #[error(
        "outcome unknown: {scheduler} has no record of the job{}; if it must run again, \
         `schedhost resume {job}` does that",
        in_parentheses(.detail)
    )]
    ExternalAbsent { scheduler: String, detail: String, job: JobId },
    /// `rank` is that of the process that failed first, if it is known.
    #[error("{title} failed{}{}", in_parentheses(.detail), describe_exit(*.rank, .exit))]
    ExternalFailed { title: String, detail: String, rank: Option<u32>, exit: Exit },
}

fn describe_halts(clouds: &[(String, String)]) -> String {
    clouds.iter().map(|(cloud, why)| format!("renting on {cloud} has stopped: {why}")).join("; ")
}

fn describe_results(left_out: &[(String, String)]) -> String {
    left_out.iter().map(|(worker, why)| format!("{worker}: {why}")).join("; ")
}

fn describe_exit(rank: Option<u32>, exit: &Exit) -> String {
    match (rank, exit.code, &exit.error_line) {
        (Some(rank), ..) => format!(": rank {rank} {exit}"),
        (None, Some(_), _) => format!(": it {exit}"),
        (None, None, Some(line)) => format!(": {line}"),
        (None, None, None) => String::new(),
    }
}
