//! The project's development tasks: see `cargo xtask --help`.

mod agent;
mod bench;
mod docs;
mod faults;
mod installation;
mod lint;
mod plugins;
mod sources;
mod structure;
mod test;
mod tools;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Rebuild the built-in plugins, setting up a wasm toolchain if there is none
    Plugins {
        /// Only these, by their folders' names
        names: Vec<String>,
    },
    /// Rebuild the embedded agents, setting up their toolchain if there is none
    Agent(agent::Options),
    /// Regenerate the references of the commands and the config, and the JSON Schema
    Docs,
    /// Set up what the tests need, run them, and name the suites that were skipped
    Test {
        /// Run only the Rust tests whose names contain this
        filter: Option<String>,
    },
    /// Run the long fault campaigns
    #[command(subcommand)]
    Faults(faults::Faults),
    /// Fuzz our parsers from a new seed
    Fuzz {
        /// How long each target runs
        seconds: u64,
        /// Run only the targets whose names begin with `fuzz_` and this
        #[arg(default_value = "", hide_default_value = true)]
        filter: String,
    },
    /// Install from a git URL and from a wheel, and train the example with each
    Installation,
    /// Run rustfmt, clippy, ruff, mypy and the check of structure
    Lint,
    /// Check that no files of a crate import each other in a circle, or share a type's methods
    Structure,
    /// Time a release build beside its peers
    Bench(bench::Options),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Plugins { names } => plugins::rebuild(&names),
        Task::Agent(options) => agent::rebuild(&options),
        Task::Docs => docs::regenerate(),
        Task::Test { filter } => test::run(filter.as_deref()),
        Task::Faults(faults) => faults::run(faults),
        Task::Fuzz { seconds, filter } => faults::fuzz(seconds, &filter),
        Task::Installation => installation::check(),
        Task::Lint => lint::run(),
        Task::Structure => structure::check(),
        Task::Bench(options) => bench::run(options),
    }
}
