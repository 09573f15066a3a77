//! Timings of a release build.

mod simulate;

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result};

use crate::{test, tools};

#[derive(clap::Subcommand)]
pub enum Bench {
    /// Time each placement policy on a trace, and on ten times its jobs at the same load
    Simulate(simulate::Options),
    /// Measure how much of their time unequal workers train, with and without `round_time`
    Stragglers(Binary),
    /// Compare accuracy on Fashion-MNIST with and without workers being killed
    Revocations(Binary),
}

#[derive(clap::Args)]
pub struct Binary {
    /// Use this schedhost instead of making a release build
    #[arg(long)]
    binary: Option<PathBuf>,
}

pub fn run(bench: &Bench) -> Result<()> {
    match bench {
        Bench::Simulate(options) => simulate::run(options),
        Bench::Stragglers(binary) => local_sgd("stragglers", binary),
        Bench::Revocations(binary) => local_sgd("revocations", binary),
    }
}

fn local_sgd(name: &str, Binary { binary }: &Binary) -> Result<()> {
    let binary = binary.clone().map_or_else(release_binary, Ok)?.canonicalize()?;
    let python = test::torch(true)?.context("PyTorch is missing")?.join("bin/python");
    let script = tools::root().join("tests/bench/local_sgd.py");
    tools::run(Command::new(python).arg(script).arg(name).arg(binary))
}

fn release_binary() -> Result<PathBuf> {
    tools::run(&mut tools::cargo("build --release"))?;
    Ok(tools::target_folder()?.join("release/schedhost"))
}
