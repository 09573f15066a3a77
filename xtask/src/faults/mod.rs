//! Starts the long fault campaigns and fuzzing runs. Their short versions are ordinary tests.

mod mutants;
mod simulation;

use std::iter;

use anyhow::Result;
use clap::Subcommand;
use simulation::{SIMULATION, SIMULATION_TEST_ARGS};

use crate::{plugins, tools};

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
    /// Kill and cut off the real binary, its machines and its jobs
    Real {
        /// How many times
        #[arg(long, default_value_t = 200)]
        faults: u64,
        /// Chooses the faults and their order
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
}

pub fn run(faults: Faults) -> Result<()> {
    match faults {
        Faults::Simulate { seed: Some(seed), .. } => simulation::run(&seed.to_string()),
        Faults::Simulate { seeds, first, seed: None } => {
            simulation::run(&format!("{first}..{}", first.saturating_add(seeds)))
        }
        Faults::Plant => mutants::try_each(),
        Faults::Real { faults, seed } => tools::run(
            tools::cargo("test --locked --workspace --test end-to-end -- faults:: --nocapture")
                .env("SCHEDHOST_TEST_PYTHON", tools::venv("numpy", &["numpy"])?)
                .env("SCHEDHOST_TEST_ALL", "1")
                .env("SCHEDHOST_TEST_FAULTS", faults.to_string())
                .env("SCHEDHOST_TEST_SEED", seed.to_string()),
        ),
    }
}

pub fn fuzz(seconds: u64, filter: &str) -> Result<()> {
    let tests = "test --workspace --locked --no-fail-fast --tests --quiet";
    let mut suites = iter::once(tools::cargo(tests)).chain(plugins::in_each_workspace(tests)?);
    suites.try_for_each(|mut suite| {
        suite.args([&format!("fuzz_{filter}"), "--", "--nocapture"]);
        tools::run(suite.env("SCHEDHOST_FUZZ_SECONDS", seconds.to_string()))
    })
}
