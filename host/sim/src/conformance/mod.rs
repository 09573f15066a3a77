//! The conformance suite: the rules that every plugin of a kind must follow, and their test cases.
//!
//! [`policies`] are tested in seeded scenarios on the real scheduler, [`launchers`] on synthetic
//! allocations, and [`clouds`] on the lifecycle of two machines, at a provider or on a recording.

pub mod clouds;
pub mod launchers;
pub mod policies;
mod report;
mod shipped;
mod shrink;

use report::ANSWERS;
pub use report::{Failure, Finding, Report, Rule, RuleOutcome};
use schedhost_sandbox::Plugin;
use serde_json::{Map, Value};
pub use shipped::BuiltinTestInputs;

/// The plugin under test, and the inputs that it is tested with.
#[derive(Clone)]
pub struct Subject {
    pub plugin: Plugin,
    pub settings: Map<String, Value>,
    /// Every job's `params`.
    pub params: Map<String, Value>,
    /// The first words of every job's command.
    pub command: Vec<String>,
    pub seed: u64,
    /// How many random cases are generated from the seed, in addition to the fixed ones.
    pub cases: usize,
}
