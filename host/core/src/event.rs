//! The events in a job's history. They are kept only for users, and no decision depends on them.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    ForeignDevice, JobId, LinkAdvice, MemberId, Reason, Timestamp, dollars, format_duration,
    text::in_parentheses,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub at: Timestamp,
    pub what: EventKind,
}

/// What happened. `Display` gives the sentence that users read. In these variants `slot` is a name
/// such as `ps 0`, and `title` is a name such as `slurm job 42`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    /// Text from a plugin, the runtime or the provisioner, or a note that release 0.1.0 stored.
    Note(Level, String),
    Span(Span),

    Resumed,
    /// The fleet has too few GPUs, so the job's workers share them.
    SharesGpus,
    /// The fleet has no suitable GPU, and the job can do without.
    RunsOnCpus,
    Placed {
        attempt: usize,
        machines: Vec<String>,
    },
    SlotsAdded {
        slots: Vec<String>,
        machines: Vec<String>,
    },
    SlotsReplaced {
        slots: Vec<String>,
        machines: Vec<String>,
    },
    /// The job was placed beside GPUs, but asked for none.
    SeesNoGpu,
    DeviceSkipped {
        device: ForeignDevice,
    },

    /// An attempt failed, and the job has used up one of its retries.
    Retried {
        retry: u32,
        retries: u32,
        reason: Reason,
    },
    /// An attempt ended through no fault of the job.
    Requeued {
        reason: Reason,
    },
    RequeuedWithSameSave {
        reason: Reason,
    },
    RequeuedWithoutSave {
        reason: Reason,
    },
    MetricsMissing {
        names: Vec<String>,
    },
    OutputsMissing {
        reason: Reason,
    },

    MachineDown {
        machine: String,
        why: String,
    },
    MachineBack {
        machine: String,
    },
    RentalGone {
        machine: String,
        cost: f64,
    },
    MemberGivenUp {
        reason: Reason,
    },
    MemberReplaced {
        slot: String,
        reason: Reason,
    },
    MemberDropped {
        slot: String,
        reason: Reason,
    },

    WorkerFailed {
        reason: Reason,
        is_replaced: bool,
    },
    WorkerEvicted {
        index: u32,
    },
    FrozenTensorsNotSaved {
        count: usize,
    },
    SlowLink(LinkAdvice),
    ResultLeftOut {
        round: u32,
        worker: String,
        why: String,
    },

    ExternalSubmitted {
        title: String,
    },
    ExternalWaiting {
        title: String,
        detail: String,
    },
    ExternalStarted {
        title: String,
    },
    ExternalRequeued {
        title: String,
        detail: String,
    },
    ExternalStatusUnavailable {
        scheduler: String,
        why: String,
    },
    ExternalCancelFailed {
        title: String,
        why: String,
        retry_period: Duration,
        job: JobId,
    },
    ExternalCancelGivenUp {
        title: String,
        why: String,
    },
}

impl EventKind {
    /// Returns the level and the sentence to show in a job's log of events. A span has none.
    pub fn note(&self) -> Option<(Level, String)> {
        let level = match self {
            Self::Span(_) => return None,
            Self::Note(level, _) => *level,
            Self::Resumed
            | Self::SharesGpus
            | Self::RunsOnCpus
            | Self::Placed { .. }
            | Self::SlotsAdded { .. }
            | Self::SlotsReplaced { .. }
            | Self::SeesNoGpu
            | Self::DeviceSkipped { .. }
            | Self::MachineBack { .. }
            | Self::RentalGone { .. }
            | Self::WorkerEvicted { .. }
            | Self::FrozenTensorsNotSaved { .. }
            | Self::ExternalSubmitted { .. }
            | Self::ExternalWaiting { .. }
            | Self::ExternalStarted { .. } => Level::Info,
            Self::Retried { .. }
            | Self::Requeued { .. }
            | Self::RequeuedWithSameSave { .. }
            | Self::RequeuedWithoutSave { .. }
            | Self::MetricsMissing { .. }
            | Self::OutputsMissing { .. }
            | Self::MachineDown { .. }
            | Self::MemberGivenUp { .. }
            | Self::MemberReplaced { .. }
            | Self::MemberDropped { .. }
            | Self::WorkerFailed { .. }
            | Self::SlowLink(_)
            | Self::ResultLeftOut { .. }
            | Self::ExternalRequeued { .. }
            | Self::ExternalCancelFailed { .. }
            | Self::ExternalCancelGivenUp { .. }
            | Self::ExternalStatusUnavailable { .. } => Level::Warning,
        };
        Some((level, self.to_string()))
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Note(_, text) => f.write_str(text),
            Self::Span(span) => write!(f, "member {} ended its {} phase", span.member, span.phase),
            Self::Resumed => f.write_str("resumed, with its files as they were submitted"),
            Self::SharesGpus => f.write_str("too few GPUs for one each, so its workers share"),
            Self::RunsOnCpus => f.write_str("no suitable GPU, so it runs on CPUs"),
            Self::Placed { attempt: 1, machines } => write!(f, "placed on {}", machines.join(", ")),
            Self::Placed { attempt, machines } => {
                write!(f, "attempt {attempt} placed on {}", machines.join(", "))
            }
            Self::SlotsAdded { slots, machines } => {
                write!(f, "adding {} on {}", slots.join(", "), machines.join(", "))
            }
            Self::SlotsReplaced { slots, machines } => {
                write!(f, "replacing {} on {}", slots.join(", "), machines.join(", "))
            }
            Self::SeesNoGpu => f.write_str("it asked for no GPU, so it sees none"),
            Self::DeviceSkipped { device } => write!(f, "{device}, so it was skipped"),
            Self::Retried { retry, retries, reason } => {
                write!(f, "retry {retry} of {retries}, since {reason}")
            }
            Self::Requeued { reason } => write!(f, "queued again, since {reason}"),
            Self::RequeuedWithSameSave { reason } => write!(
                f,
                "queued again to try the same checkpoint once more, with no retry used, since \
                 {reason}"
            ),
            Self::RequeuedWithoutSave { reason } => write!(
                f,
                "queued again without the checkpoint that is in doubt, with no retry used, since \
                 {reason}"
            ),
            Self::MetricsMissing { names } => write!(
                f,
                "the log gave no value for {}: check that the job prints that exact name, in the \
                 same case, and that its last value is not NaN or infinite",
                names.join(", ")
            ),
            Self::OutputsMissing { reason } => write!(f, "{reason}"),
            Self::MachineDown { machine, why } => {
                write!(f, "{machine} is unreachable, and its processes are left running: {why}")
            }
            Self::MachineBack { machine } => write!(f, "{machine} is reachable again"),
            Self::RentalGone { machine, cost } => {
                write!(f, "{machine} is gone, and cost {}", dollars(*cost))
            }
            Self::MemberGivenUp { reason } => {
                write!(f, "{reason}; it will be killed when its machine is reachable again")
            }
            Self::MemberReplaced { slot, reason } => write!(f, "{reason}; {slot} will be replaced"),
            Self::MemberDropped { slot, reason } => {
                write!(f, "{reason}; the job goes on without {slot}")
            }
            Self::WorkerFailed { reason, is_replaced: true } => {
                write!(f, "{reason}; it will be replaced")
            }
            Self::WorkerFailed { reason, is_replaced: false } => {
                write!(f, "{reason}; it will not be replaced")
            }
            Self::WorkerEvicted { index } => write!(f, "the job goes on without worker {index}"),
            Self::FrozenTensorsNotSaved { count } => write!(
                f,
                "{count} frozen tensors stay on the workers, so the saved model will lack them; \
                 save_frozen = true downloads them"
            ),
            Self::SlowLink(advice) => advice.fmt(f),
            Self::ResultLeftOut { round, worker, why } => {
                write!(f, "round {round} left out {worker}: {why}")
            }
            Self::ExternalSubmitted { title } => write!(f, "submitted as {title}"),
            Self::ExternalWaiting { title, detail } => {
                write!(f, "{title} waits{}", in_parentheses(detail))
            }
            Self::ExternalStarted { title } => write!(f, "{title} has started"),
            Self::ExternalRequeued { title, detail } => {
                write!(f, "{title} is back in the queue{}", in_parentheses(detail))
            }
            Self::ExternalStatusUnavailable { scheduler, why } => write!(
                f,
                "{scheduler} does not report the job's status, so the job is left as it is: {why}"
            ),
            Self::ExternalCancelFailed { title, why, retry_period, job } => write!(
                f,
                "cancelling {title} failed: {why}; it is tried again every {}, until \
                 `schedhost kill --signal KILL {job}` gives up",
                format_duration(*retry_period)
            ),
            Self::ExternalCancelGivenUp { title, why } => {
                write!(f, "{title} may still run, so cancel it by hand: {why}")
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Info,
    Warning,
}

/// A period that one member spent in one phase. The time between a member's spans is waiting.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub member: MemberId,
    pub phase: Phase,
    pub round: Option<u32>,
    pub start: Timestamp,
    pub end: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Files, packages and data are put in place. In local SGD this includes the program's start,
    /// up to its first message.
    Setup,
    /// Weights are sent to the worker.
    Send,
    /// The worker takes its local steps. For a job without rounds this is the whole run.
    Train,
    /// Weights or outputs are downloaded to the host.
    Receive,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Setup => "set-up",
            Self::Send => "send",
            Self::Train => "train",
            Self::Receive => "receive",
        })
    }
}
