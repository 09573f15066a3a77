//! Benchmarks of a release build, compared with other programs (its peers) or with fixed limits.

mod commands;
mod events;
mod harness;
mod history;
mod idle;
mod jobs;
mod logs;
mod project;
mod rerun;
mod rounds;
mod row;
mod simulate;
mod sync;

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
    /// Rounds of 100 MB with no training, against gloo, Flower and bare ssh channels
    Rounds(rounds::speed::Options),
    /// Rounds of 1 MB over SSH, against Flower
    SmallRounds,
    /// The host's peak memory with 2 workers and with 16
    Memory(rounds::memory::Options),
    /// The same with models of a billion parameters, which take 50 GB of disk
    LargeModel,
    /// Averaging with burn, against a plain loop
    Average,
    /// The bytes of a round, with and without `compress`
    Compression,
    /// A round on a slow link, against the least that it would take without streaming
    Streaming,
    /// How much of their time workers train through a home link, with `sparse` and `overlap`
    Overlap,
    /// What `bf16`, `int8` and `overlap` do to accuracy on Fashion-MNIST
    Accuracy,
    /// The bytes and the held-out loss of `int2` and `sparse`, against the plain mean
    Codecs,
    /// The held-out loss with the outer step, and with the plain mean
    Outer(rounds::quality::OuterOptions),
    /// The steps that four workers need to reach a loss, against one worker
    Scaling,
    /// No-op jobs on this machine and over SSH, against HyperQueue
    Jobs(jobs::Options),
    /// The start of an unchanged project over SSH, against rsync and ssh
    Rerun,
    /// The first sync of 50,000 small files, and of one 1 GB file, over SSH, against rsync
    Sync(sync::Options),
    /// The time from a job's write to `logs -f`, on this machine, over SSH and during an upload
    Logs(logs::Options),
    /// One event with 100,000 jobs queued and 1,000 machines
    Events,
    /// `ps` with 10,000 finished jobs, and `--help`, against SkyPilot
    Commands,
    /// `ps`, `show`, `logs` and `run` with 1,000,000 finished jobs, against 1,000
    History(history::Options),
    /// The host's CPU and memory with 200 SSH machines that each run a job
    Idle(idle::Options),
    /// Time each placement policy on a trace, and on ten times its jobs at the same load
    Simulate(simulate::Options),
    /// Measure how much of their time unequal workers train, with and without `round_time`
    Stragglers,
    /// Compare accuracy on Fashion-MNIST with and without workers being killed
    Revocations,
}

impl Bench {
    /// Returns the benchmarks that have a target, at the sizes for which the target is set.
    fn with_targets() -> Vec<Self> {
        vec![
            Self::Rounds(defaults()),
            Self::SmallRounds,
            Self::Memory(defaults()),
            Self::LargeModel,
            Self::Average,
            Self::Compression,
            Self::Streaming,
            Self::Overlap,
            Self::Accuracy,
            Self::Codecs,
            Self::Scaling,
            Self::Jobs(defaults()),
            Self::Rerun,
            Self::Sync(defaults()),
            Self::Logs(defaults()),
            Self::Events,
            Self::Commands,
            Self::History(defaults()),
            Self::Idle(defaults()),
        ]
    }

    fn run(&self, harness: &mut Harness) -> Result<()> {
        match self {
            Self::Rounds(options) => rounds::speed::large(harness, options),
            Self::SmallRounds => rounds::speed::small(harness),
            Self::Memory(options) => rounds::memory::many_workers(harness, options),
            Self::LargeModel => rounds::memory::large_model(harness),
            Self::Average => rounds::average(harness),
            Self::Compression => rounds::link::bytes(harness),
            Self::Streaming => rounds::link::streaming(harness),
            Self::Codecs => rounds::quality::codecs(harness),
            Self::Outer(options) => rounds::quality::outer_step(harness, options),
            Self::Scaling => rounds::quality::scaling(harness),
            Self::Overlap => rounds::link::training_share(harness),
            Self::Accuracy => rounds::link::accuracy(harness),
            Self::Jobs(options) => jobs::run(harness, options),
            Self::Rerun => rerun::run(harness),
            Self::Sync(options) => sync::run(harness, options),
            Self::Logs(options) => logs::run(harness, options),
            Self::Events => events::run(harness),
            Self::Commands => commands::run(harness),
            Self::History(options) => history::run(harness, options),
            Self::Idle(options) => idle::run(harness, options),
            Self::Simulate(options) => simulate::run(harness, options),
            Self::Stragglers => local_sgd(harness, "stragglers"),
            Self::Revocations => local_sgd(harness, "revocations"),
        }
    }
}

pub fn run(Options { bench, binary }: Options) -> Result<()> {
    let mut harness = Harness::new(binary);
    let benches = bench.map_or_else(Bench::with_targets, |bench| vec![bench]);
    // A benchmark that cannot run here must not stop the others from reporting their figures.
    let outcomes: Vec<_> = benches.iter().map(|bench| bench.run(&mut harness)).collect();
    harness.print_table();
    outcomes.into_iter().collect()
}

/// Returns a benchmark's options for when no flag is given.
fn defaults<T: clap::Parser>() -> T {
    T::parse_from(["bench"])
}

fn local_sgd(harness: &mut Harness, name: &str) -> Result<()> {
    let binary = harness.binary()?;
    let python = test::torch(true)?.context("PyTorch is missing")?.join("bin/python");
    let script = tools::root().join("tests/bench/local_sgd.py");
    tools::run(Command::new(python).arg(script).arg(name).arg(binary))
}
