//! The long runs of the fault campaign, whose short ones are ordinary tests.

mod plants;

use anyhow::Result;
use clap::Subcommand;

use crate::tools;

const SIMULATION: &str = "test --locked -p schedhost-core --test core";
const HISTORIES: [&str; 2] = ["no_history_breaks_an_invariant", "--nocapture"];

#[derive(Subcommand)]
pub enum Faults {
    /// Simulate the core, the store and the provisioner, in a release build
    Simulate {
        /// How many seeds
        #[arg(long, default_value_t = 100_000)]
        seeds: u64,
        /// The first of them
        #[arg(long, default_value_t = 0)]
        first: u64,
        /// Print the history of this seed alone
        #[arg(long, conflicts_with_all = ["seeds", "first"])]
        seed: Option<u64>,
    },
    /// Plant bugs in a copy of the sources, and see that each breaks its own invariant
    Plant,
}

pub fn run(faults: Faults) -> Result<()> {
    match faults {
        Faults::Simulate { seeds, first, seed } => {
            let range = || format!("{first}..{}", first.saturating_add(seeds));
            let mut test = tools::cargo(&format!("{SIMULATION} --profile release --"));
            let seeds = seed.map_or_else(range, |seed| seed.to_string());
            tools::run(test.args(HISTORIES).env("SCHEDHOST_TEST_SEEDS", seeds))
        }
        Faults::Plant => plants::try_each(),
    }
}
