//! Measures the scheduler's peak resident memory over a whole job.

use std::fs;

use anyhow::{Context, Result};

use super::sgd_job::{Location, SgdJob, servers};
use crate::bench::{
    harness::Harness,
    row::{Figure, Row},
};

/// The limit is the same for any number of workers, because memory must not grow with it.
const LIMIT_MEGABYTES: u64 = 150;
const LARGE_MODEL_LIMIT_MEGABYTES: u64 = 500;
const LARGE_MODEL_MEGABYTES: u64 = 4320;

#[derive(clap::Parser)]
pub struct Options {
    #[arg(long, value_delimiter = ',', default_value = "2,16")]
    workers: Vec<usize>,
    /// The size of the model
    #[arg(long, default_value_t = 100)]
    megabytes: u64,
}

pub fn many_workers(harness: &mut Harness, options: &Options) -> Result<()> {
    for &workers in &options.workers {
        let servers = servers(workers);
        let locations = Vec::from_iter(servers.iter().map(Location::at));
        measure(harness, &locations, options.megabytes, "--rounds 2", LIMIT_MEGABYTES)?;
    }
    Ok(())
}

/// Measures peak memory with a tensor over 4 GiB, and with two workers of a billion parameters.
/// This benchmark needs 50 GB of disk and 20 GB of memory.
pub fn large_model(harness: &mut Harness) -> Result<()> {
    let limit = LARGE_MODEL_LIMIT_MEGABYTES;
    measure(harness, &[Location::at(&servers(1)[0])], LARGE_MODEL_MEGABYTES, "--rounds 1", limit)?;
    let sparse = "--rounds 2 --compress sparse --env DTYPE=float16 --env LOSSY=1";
    for (megabytes, flags) in [(4000, "--rounds 2"), (2000, sparse)] {
        let servers = servers(2);
        measure(
            harness,
            &Vec::from_iter(servers.iter().map(Location::at)),
            megabytes,
            flags,
            limit,
        )?;
    }
    Ok(())
}

fn measure(
    harness: &mut Harness,
    locations: &[Location],
    megabytes: u64,
    flags: &str,
    limit_megabytes: u64,
) -> Result<()> {
    let sgd_job = SgdJob::with_idle_workers(&harness.binary()?, locations, megabytes, 0.0)?;
    let scheduler = sgd_job.project.serve()?;
    let seconds = sgd_job.run(flags)?.get("round_seconds")?;
    eprintln!("A round of {} x {megabytes} MB with {flags}: {seconds:.1} s", locations.len());
    let peak = peak_bytes(scheduler.id())?;

    let work = format!("Peak host memory, {} x {megabytes} MB over SSH", locations.len());
    let limit = Figure::Bytes(limit_megabytes * 1_000_000);
    harness.record(Row::within(work, Figure::Bytes(peak), limit));
    Ok(())
}

fn peak_bytes(pid: u32) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    Ok(line.context("no VmHWM")?.trim_end_matches("kB").trim().parse::<u64>()? * 1024)
}
