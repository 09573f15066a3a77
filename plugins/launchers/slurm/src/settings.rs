//! The launcher's settings and their defaults.

use std::num::NonZeroU16;

use schedhost_sdk::delegation::Span;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Slurm {
    pub partition: Option<String>,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub constraint: Option<String>,
    /// The time limit in sbatch's notation. The default is the job's `max_run`.
    pub time: Option<String>,
    /// How many copies of the command srun starts on each node.
    pub tasks_per_node: Option<NonZeroU16>,
    /// Further options for sbatch.
    pub args: Vec<String>,
    /// Further options for srun.
    pub srun_args: Vec<String>,
    /// The longest pause between two runs of squeue.
    pub poll: Span,
}

impl Default for Slurm {
    fn default() -> Self {
        Self {
            partition: None,
            account: None,
            qos: None,
            constraint: None,
            time: None,
            tasks_per_node: None,
            args: Vec::new(),
            srun_args: Vec::new(),
            poll: Span(30_000),
        }
    }
}
