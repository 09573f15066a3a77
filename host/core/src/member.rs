//! A member's record: one slot's stay on one machine, and its processes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{MemberId, Placement, PlannedProcess, Timestamp, WorkspaceInfo};

/// A member's stages, in the only order in which it passes through them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Its files, environment and data are being put in place.
    Preparing,
    /// It waits for the rest of its gang.
    Prepared,
    /// The launchers are being asked for its processes.
    Planning,
    Running,
    Stopping,
    /// Nothing of it runs, its logs and outputs are home, and its claim is free.
    Released,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub id: MemberId,
    /// Counted from 1.
    pub attempt: usize,
    pub placement: Placement,
    pub stage: Stage,
    pub workspace_info: Option<WorkspaceInfo>,
    pub processes: Vec<Process>,
    /// When its processes were recorded, just before they started.
    pub launched: Option<Timestamp>,
    /// Whether it has offered to take part in rounds.
    pub joined: bool,
    /// Whether it was given up while its machine was silent. It is killed on contact.
    pub lost: bool,
}

impl Member {
    pub fn slot(&self) -> u32 {
        self.placement.slot
    }

    /// Whether its job still waits for it.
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
    /// As a shell gives it: 128 + N after signal N. None if the process left no status.
    pub code: Option<i32>,
    /// On the host's clock, and never earlier than the truth.
    pub at: Timestamp,
    /// After a failure, the last line of its error output.
    pub error_line: Option<String>,
}

impl Exit {
    pub fn is_success(&self) -> bool {
        self.code == Some(0)
    }

    /// Whether it was ended from outside. A crash raises a signal too, but is the program's own.
    pub(crate) fn is_kill(&self) -> bool {
        /// ILL, TRAP, ABRT, BUS, FPE, SEGV and PIPE.
        const CRASHES: [i32; 7] = [4, 5, 6, 7, 8, 11, 13];
        self.code.is_none_or(|code| (129..=192).contains(&code) && !CRASHES.contains(&(code - 128)))
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code {
            None => f.write_str("vanished without an exit status (did the machine restart?)")?,
            Some(code @ 129..=192) => {
                write!(f, "was ended by signal {} (code {code})", code - 128)?
            }
            Some(code) => write!(f, "exited with code {code}")?,
        }
        self.error_line.iter().try_for_each(|words| write!(f, ": {words}"))
    }
}
