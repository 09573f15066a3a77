//! The conformance suite: rules that any sound plugin of a kind keeps, and cases that try them.
//!
//! [`policies`] go through seeded scenarios on the real scheduler, [`launchers`] through made-up
//! allocations, and [`clouds`] through the lives of two machines, at a provider or on a recording.

pub mod clouds;
pub mod launchers;
pub mod policies;
mod report;
mod shipped;
mod shrink;

pub use report::{Failure, Finding, Report, Rule, Verdict};
use schedhost_sandbox::Plugin;
use serde_json::{Map, Value};
pub use shipped::Shipped;

/// A plugin, and what it is tried with.
#[derive(Clone)]
pub struct Subject {
    pub plugin: Plugin,
    pub settings: Map<String, Value>,
    /// Every job's `params`.
    pub params: Map<String, Value>,
    /// What every job's command begins with.
    pub command: Vec<String>,
    pub seed: u64,
    /// How many cases are drawn from the seed, beside the fixed ones.
    pub cases: usize,
}

/// A rule for every kind.
const ANSWERS: Rule =
    Rule::new("answers", "It answers every call without crashing, within the sandbox's limits.");
