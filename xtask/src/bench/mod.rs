//! Timings of a release build.

mod simulate;

use std::path::PathBuf;

use anyhow::Result;

use crate::tools;

#[derive(clap::Subcommand)]
pub enum Bench {
    /// Time each placement policy on a trace, and on ten times its jobs at the same load
    Simulate(simulate::Options),
}

pub fn run(bench: &Bench) -> Result<()> {
    match bench {
        Bench::Simulate(options) => simulate::run(options),
    }
}

fn release_binary() -> Result<PathBuf> {
    tools::run(&mut tools::cargo("build --release"))?;
    Ok(tools::target_folder()?.join("release/schedhost"))
}
