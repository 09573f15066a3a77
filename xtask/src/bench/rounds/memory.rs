//! Measures the scheduler's peak resident memory over a whole job.

use std::fs::{self, File};

use anyhow::{Context, Result};
use schedhost_test_support::wait;

use super::sgd_job::{Location, SgdJob, servers};
use crate::bench::{
    harness::Harness,
    row::{Figure, Row},
};

pub fn many_workers(harness: &mut Harness) -> Result<()> {
    for workers in [2, 16] {
        let servers = servers(workers);
        let locations = Vec::from_iter(servers.iter().map(Location::at));
        measure(harness, &locations, 100, "--rounds 2")?;
    }
    Ok(())
}

/// Measures peak memory with a model over 4 GiB. This benchmark needs 26 GB of disk.
pub fn large_model(harness: &mut Harness) -> Result<()> {
    measure(harness, &[Location::at(&servers(1)[0])], 4320, "--rounds 1")
}

fn measure(
    harness: &mut Harness,
    locations: &[Location],
    megabytes: u64,
    flags: &str,
) -> Result<()> {
    let sgd_job = SgdJob::with_idle_workers(&harness.binary()?, locations, megabytes, 0.0)?;
    let log = sgd_job.project.home().join("serve.log");
    let mut scheduler = sgd_job.project.command("serve")?.stderr(File::create(&log)?).spawn()?;
    let has_begun = || fs::read_to_string(&log).is_ok_and(|text| text.contains("Serving"));
    wait::until("the scheduler serves", has_begun);
    let peak = sgd_job.run(flags).and_then(|_| peak_bytes(scheduler.id()));
    scheduler.kill()?;
    scheduler.wait()?;

    let work = format!("Peak host memory, {} x {megabytes} MB", locations.len());
    let limit = Figure::Bytes((3 * megabytes + 200) * 1_000_000);
    harness.record(Row::within(work, Figure::Bytes(peak?), limit));
    Ok(())
}

fn peak_bytes(pid: u32) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    Ok(line.context("no VmHWM")?.trim_end_matches("kB").trim().parse::<u64>()? * 1024)
}
