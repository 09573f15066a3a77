//! Runs the core's fault simulation.

use anyhow::Result;

use crate::tools;

pub const SIMULATION: &str = "test --locked -p schedhost-core --test core";
pub const SIMULATION_TEST_ARGS: [&str; 2] = ["no_history_breaks_an_invariant", "--nocapture"];

/// Simulates `seeds`, which is one seed or a range such as `0..100`, in a release build.
pub fn run(seeds: &str) -> Result<()> {
    let mut test = tools::cargo(&format!("{SIMULATION} --profile release --"));
    tools::run(test.args(SIMULATION_TEST_ARGS).env("SCHEDHOST_TEST_SEEDS", seeds))
}
