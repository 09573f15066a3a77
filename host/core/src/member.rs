//! A member's stored record. A member fills one slot of a job on one machine, and has processes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{MemberId, Placement, PlannedProcess, Timestamp, UsageSummary, WorkspaceInfo};

const KILLED_CODE: i32 = 137;
const MEMORY_REMEDY: &str =
    "use less memory, or set `memory` so that the job is placed where there is enough";

/// A member's stages, in the only order in which it passes through them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The member's files, environment and data are being put in place.
    Preparing,
    /// The member waits for the rest of its gang, or for room on its machine.
    Prepared,
    /// The launchers are being asked for the member's processes.
    Planning,
    Running,
    Stopping,
    /// The member's processes are gone, its logs and outputs are downloaded, and its claim is free.
    Released,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub id: MemberId,
    /// The number of the member's attempt, counted from 1.
    pub attempt: usize,
    pub placement: Placement,
    pub stage: Stage,
    pub workspace_info: Option<WorkspaceInfo>,
    pub processes: Vec<Process>,
    /// When the member's processes were recorded, just before they started.
    pub launched: Option<Timestamp>,
    /// Whether the member has offered to take part in rounds.
    pub joined: bool,
    /// Whether the member was given up while its machine was unreachable. It is killed when the
    /// machine is reached again.
    pub lost: bool,
    /// What the member has used. It is `None` if the member was never sampled.
    pub usage: Option<UsageSummary>,
}

impl Member {
    /// Creates a member that has just been placed.
    pub fn new(id: MemberId, attempt: usize, placement: Placement) -> Self {
        Self {
            id,
            attempt,
            placement,
            stage: Stage::Preparing,
            workspace_info: None,
            processes: Vec::new(),
            launched: None,
            joined: false,
            lost: false,
            usage: None,
        }
    }

    pub fn slot(&self) -> u32 {
        self.placement.slot
    }

    /// Returns whether the job still waits for this member.
    pub(crate) fn is_present(&self) -> bool {
        self.stage != Stage::Released && !self.lost
    }

    pub(crate) fn exited_cleanly(&self) -> bool {
        self.processes.iter().all(|process| process.exit.as_ref().is_some_and(Exit::is_success))
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "worker {} on {}", self.slot(), self.placement.machine)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub plan: PlannedProcess,
    pub exit: Option<Exit>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    /// The exit code as a shell reports it, which is 128 + N after signal N. It is `None` if the
    /// process left no status.
    pub code: Option<i32>,
    /// When the process exited, by the host's clock. It is never earlier than the real time.
    pub at: Timestamp,
    /// The last line of the process's error output, if it failed.
    pub error_line: Option<String>,
    /// Whether the process failed just after the kernel had killed something for lack of memory.
    #[serde(default)]
    pub follows_memory_kill: bool,
}

impl Exit {
    pub fn is_success(&self) -> bool {
        self.code == Some(0)
    }

    /// Returns whether the process was killed from outside. A crash raises a signal too, but is the
    /// program's own fault.
    pub(crate) fn is_kill(&self) -> bool {
        /// These are the signals ILL, TRAP, ABRT, BUS, FPE, SEGV and PIPE.
        const CRASHES: [i32; 7] = [4, 5, 6, 7, 8, 11, 13];
        self.code.is_none_or(|code| (129..=192).contains(&code) && !CRASHES.contains(&(code - 128)))
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code {
            None => f.write_str("vanished without an exit status (did the machine restart?)")?,
            Some(KILLED_CODE) if self.follows_memory_kill => {
                // The last line of a process that was killed says nothing about the cause.
                return write!(
                    f,
                    "was killed for lack of memory (code {KILLED_CODE}); {MEMORY_REMEDY}"
                );
            }
            Some(code @ 129..=192) => {
                write!(f, "was ended by signal {} (code {code})", code - 128)?
            }
            Some(code) => write!(f, "exited with code {code}")?,
        }
        if let Some(line) = &self.error_line {
            write!(f, ": {line}")?;
        }
        if self.follows_memory_kill {
            f.write_str("; just before, the machine killed a process for lack of memory")?;
            write!(f, "; if that was this job's, {MEMORY_REMEDY}")?;
        }
        Ok(())
    }
}
