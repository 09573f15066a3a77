//! Defines the requests that start, inspect and signal a member's processes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    RawPath,
    checkpoint::SnapshotPlan,
    command::{BaseEnvironment, Command, Task},
};

/// The file in a process's folder to which the process may append metrics.
pub const METRICS_FILE: &str = "exchange/throughput";
/// The file in a process's folder to which the process appends its messages for the host.
pub const MESSAGES_FILE: &str = "exchange/messages";

/// The files in a member's folder that record how it was stopped.
pub mod marker {
    /// Nothing more may start.
    pub const STOPPED: &str = "stopped";
    /// A stop signal was sent while no process had failed.
    pub const INTERRUPTED: &str = "interrupted";
    /// Some process was killed, so what it was writing cannot be trusted.
    pub const KILLED: &str = "killed";
    /// This lists the exit codes of programs whose wrapping shells died of the stop signal.
    pub const CODES: &str = "codes";
    /// The member has reached its time limit.
    pub const TIMED_OUT: &str = "timed-out";
    /// The host is copying the checkpoint, and will send the stop signal itself.
    pub const STOP_ANNOUNCED: &str = "stop-announced";
    /// The folder has results that the host lacks, so only its user may remove it.
    pub const KEEP: &str = "keep";
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub folder: RawPath,
    /// The number that all the member's descendants carry.
    pub mark: u64,
}

/// Starts a process under a supervisor, unless one has ever been started in its folder.
#[derive(Clone, Serialize, Deserialize)]
pub struct Spawn {
    pub member: Member,
    pub folder: RawPath,
    pub base: BaseEnvironment,
    pub program: Program,
    /// These values are masked before the logs are written.
    pub secrets: Vec<String>,
    pub time_limit: Option<TimeLimit>,
    pub snapshots: Option<SnapshotPlan>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Program {
    Command(Command),
    Task(Task),
    CheckPeers(PeerCheck),
}

/// A check that the machines of a gang can reach each other. Each prints `INDEX why` for each peer
/// that did not answer with the token in time.
#[derive(Clone, Serialize, Deserialize)]
pub struct PeerCheck {
    pub peers: Vec<(String, u16)>,
    pub own_index: usize,
    pub token: String,
    pub timeout: Duration,
}

/// Has the machine stop a member by itself, whether or not the host is there.
#[derive(Clone, Serialize, Deserialize)]
pub struct TimeLimit {
    /// The limit, from the process's start and on the machine's monotonic clock.
    pub after: Duration,
    /// How long a host that has announced the stop may take to send the signal.
    pub host_timeout: Duration,
    /// The checkpoint to take a snapshot of before the signal, if no host announces the stop.
    pub snapshot: Option<SnapshotPlan>,
    pub stop: Stop,
}

/// A process, as its folder describes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProcessStatus {
    /// The mark of the member that claimed the process, or `None` if it was never started.
    pub mark: Option<u64>,
    /// Whether the logs may still grow.
    pub alive: bool,
    pub code: Option<i32>,
    /// The machine's uptime when the process ended.
    pub ended: Option<Duration>,
    pub has_timed_out: bool,
    /// Whether the process failed just after the kernel had killed something for lack of memory.
    pub follows_memory_kill: bool,
    /// Whether part of the logs could not be written.
    pub has_gap: bool,
    /// These are the sizes of the process's files.
    pub stdout: u64,
    pub stderr: u64,
    pub messages: u64,
    pub metrics_file: u64,
}

impl ProcessStatus {
    pub fn has_ended(&self) -> bool {
        self.code.is_some() || !self.alive
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Statuses {
    pub statuses: Vec<ProcessStatus>,
    pub uptime: Duration,
}

/// Reads the statuses of the processes with these folders. Their watches are updated first.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReadStatuses(pub Vec<RawPath>);

/// Updates all watches. Its reply shows that the agent and its disk still respond.
#[derive(Clone, Serialize, Deserialize)]
pub struct RefreshWatches;

#[derive(Clone, Serialize, Deserialize)]
pub struct HasDescendants(pub Member);

/// A POSIX signal. It is sent by name, since the numbers differ between systems.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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

/// A launcher's commands for processes that work elsewhere, as in a container.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Hooks {
    pub base: BaseEnvironment,
    /// Each of these, with a signal's name appended, signals the process with that index.
    pub signal: Vec<(usize, Command)>,
    pub clean_up: Vec<Command>,
}

/// Passes on a signal that is not meant to end the member.
#[derive(Clone, Serialize, Deserialize)]
pub struct Notify {
    pub member: Member,
    pub signal: Signal,
    pub hooks: Hooks,
}

/// Signals a member's programs, ends all its descendants, and runs its clean-up commands. Nothing
/// can be started in the member afterwards.
#[derive(Clone, Serialize, Deserialize)]
pub struct Stop {
    pub member: Member,
    pub process_count: usize,
    pub signal: Signal,
    /// Whatever still runs after this long is killed.
    pub grace: Duration,
    pub hooks: Hooks,
}
