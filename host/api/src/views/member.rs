//! The view of a member, which fills one slot of a job on one machine.

use schedhost_core::{Exit, Stage, Usage};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberView {
    /// The number of the member's attempt, counted from 1.
    pub attempt: usize,
    pub slot: u32,
    /// The slot's name, such as `ps 0`.
    pub name: String,
    pub role: Option<String>,
    /// The slot's position among its role's slots.
    pub index_in_role: Option<u32>,
    pub machine: String,
    pub devices: Vec<u32>,
    /// Where the member's copy of the project is now, on its machine. It is `None` during set-up.
    pub folder: Option<String>,
    pub stage: Stage,
    /// Whether the member has offered to take part in rounds.
    pub joined: bool,
    /// Whether the member was given up while its machine was unreachable.
    pub lost: bool,
    pub processes: Vec<ProcessView>,
    /// The latest sample, while the member runs and its machine is connected.
    pub usage: Option<Usage>,
    pub mean_usage: Option<Usage>,
    pub peak_usage: Option<Usage>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessView {
    pub rank: u32,
    pub argv: Vec<String>,
    pub exit: Option<Exit>,
}
