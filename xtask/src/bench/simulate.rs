//! Times the whole `simulate` command, from start to exit, with its plugin already compiled.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::Result;
use schedhost_compat::trace::{self, Entry};

use super::harness::{self, Harness};
use crate::tools;

const POLICIES: [&str; 5] = ["fifo", "priority", "backfill", "srtf", "las"];
const COPIES: u32 = 10;
const RUNS: usize = 3;

#[derive(clap::Args)]
pub struct Options {
    /// From the repository's root
    #[arg(default_value = "../shared/data/traces/philly_6c71a0.csv")]
    trace: PathBuf,
    #[arg(long, default_value_t = 64)]
    gpus: u32,
}

pub fn run(harness: &mut Harness, Options { trace, gpus }: &Options) -> Result<()> {
    let trace = tools::root().join(trace);
    let longer = tools::target_folder()?.join("longer.csv");
    let jobs = trace::read(&trace, &[])?;
    fs::write(&longer, repeated(&jobs))?;
    let binary = harness.binary()?;

    println!("{} jobs on {gpus} GPUs; the median of {RUNS} runs", jobs.len());
    println!("{:10}{:>10}{:>14}{:>8}", "POLICY", "TRACE", format!("{COPIES} x TRACE"), "RATIO");
    for policy in POLICIES {
        let time = |trace| median_time(&binary, trace, *gpus, policy);
        let once = time(&trace)?.as_secs_f64();
        let many = time(&longer)?.as_secs_f64();
        println!("{policy:10}{once:>8.2} s{many:>12.2} s{:>8.1}", many / once);
    }
    Ok(())
}

/// Returns a CSV trace of `COPIES` copies of `jobs`. Each copy's first job arrives with the last
/// job of the copy before, so the load stays the same.
fn repeated(jobs: &[Entry]) -> String {
    let times = || jobs.iter().map(|job| job.submitted);
    let period = times().max().unwrap_or_default() - times().min().unwrap_or_default();
    let rows = (0..COPIES).flat_map(|copy| {
        jobs.iter().map(move |Entry { submitted, duration, gpus, .. }| {
            let submitted = *submitted + period * copy;
            format!("{},{},{gpus}\n", submitted.as_secs_f64(), duration.as_secs_f64())
        })
    });
    ["submit,duration,gpus\n".to_owned()].into_iter().chain(rows).collect()
}

fn median_time(binary: &Path, trace: &Path, gpus: u32, policy: &str) -> Result<Duration> {
    let mut command = Command::new(binary);
    command.arg("simulate").arg(trace).args(["--gpus", &gpus.to_string(), "--plugin", policy]);
    harness::median(RUNS, || harness::time(&mut command))
}
