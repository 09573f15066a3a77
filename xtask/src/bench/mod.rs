//! Timings of a release build, beside its peers.

// Until every row has its benchmark.
#[allow(dead_code)]
mod harness;
#[allow(dead_code)]
mod row;
mod simulate;

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result};

use self::harness::Harness;
use crate::{test, tools};

#[derive(clap::Args)]
pub struct Options {
    /// With none, every benchmark that has a target is run
    #[command(subcommand)]
    bench: Option<Bench>,
    /// Use this schedhost instead of making a release build
    #[arg(long, global = true)]
    binary: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Bench {
    /// Time each placement policy on a trace, and on ten times its jobs at the same load
    Simulate(simulate::Options),
    /// Measure how much of their time unequal workers train, with and without `round_time`
    Stragglers,
    /// Compare accuracy on Fashion-MNIST with and without workers being killed
    Revocations,
}

impl Bench {
    /// Those that have a target, at the sizes for which it is set.
    fn with_targets() -> Vec<Self> {
        vec![]
    }

    fn run(&self, harness: &mut Harness) -> Result<()> {
        match self {
            Self::Simulate(options) => simulate::run(harness, options),
            Self::Stragglers => local_sgd(harness, "stragglers"),
            Self::Revocations => local_sgd(harness, "revocations"),
        }
    }
}

pub fn run(Options { bench, binary }: Options) -> Result<()> {
    let mut harness = Harness::new(binary);
    let benches = bench.map_or_else(Bench::with_targets, |bench| vec![bench]);
    // One that cannot run here must not cost the others their figures.
    let outcomes: Vec<_> = benches.iter().map(|bench| bench.run(&mut harness)).collect();
    harness.print_table();
    outcomes.into_iter().collect()
}

fn local_sgd(harness: &mut Harness, name: &str) -> Result<()> {
    let binary = harness.binary()?;
    let python = test::torch(true)?.context("PyTorch is missing")?.join("bin/python");
    let script = tools::root().join("tests/bench/local_sgd.py");
    tools::run(Command::new(python).arg(script).arg(name).arg(binary))
}
