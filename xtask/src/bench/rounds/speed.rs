//! Times rounds with no training, and compares them with Flower and with bare `ssh` channels.

use std::{path::Path, time::Duration};

use anyhow::{Result, ensure};
use schedhost_test_support::sshd::Sshd;
use serde::Deserialize;

use super::{
    channels::{self, Channel},
    sgd_job::{Location, SgdJob, servers},
};
use crate::{
    bench::{
        harness::{self, Harness},
        row::{Figure, Row, Target},
    },
    tools,
};

const FLOWER: &str = "../shared/tools/flower_baseline.py";
/// A figure is the median of all rounds but the first.
const ROUNDS: usize = 8;
const SMALL_ROUNDS: usize = 100;

#[derive(clap::Parser)]
pub struct Options {
    #[arg(long, value_delimiter = ',', default_value = "4,8")]
    workers: Vec<usize>,
}

pub fn large(harness: &mut Harness, Options { workers }: &Options) -> Result<()> {
    let binary = harness.binary()?;
    for &workers in workers {
        let work = |place| format!("A round of {workers} x 100 MB, {place}");
        let flower = ("Flower", Figure::Time(flower(workers, 100, ROUNDS)?));
        let local = Figure::Time(ours(&binary, &vec![Location::Local; workers], 100, ROUNDS)?);
        harness.record(Row::new(work("on this machine"), local, flower, Target::TimesLess(3.0)));

        let servers = servers(workers);
        let bare = ("ssh channels", Figure::Time(bare(&servers, 100)?));
        let locations = Vec::from_iter(servers.iter().map(Location::at));
        let remote = Figure::Time(ours(&binary, &locations, 100, ROUNDS)?);
        harness.record(Row::new(work("over SSH"), remote, bare, Target::AtMost(1.5)));
        harness.record(Row::new(work("over SSH"), remote, flower, Target::TimesLess(1.0)));
    }
    Ok(())
}

pub fn small(harness: &mut Harness) -> Result<()> {
    let binary = harness.binary()?;
    let servers = servers(4);
    let locations = Vec::from_iter(servers.iter().map(Location::at));
    let [ours, flower] = harness::medians(
        3,
        [&mut || ours(&binary, &locations, 1, SMALL_ROUNDS), &mut || flower(4, 1, SMALL_ROUNDS)],
    )?;
    let work = "A round of 4 x 1 MB, over SSH";
    let flower = ("Flower", Figure::Time(flower));
    harness.record(Row::new(work, Figure::Time(ours), flower, Target::TimesLess(3.0)));
    Ok(())
}

fn ours(binary: &Path, locations: &[Location], megabytes: u64, rounds: usize) -> Result<Duration> {
    let metrics = SgdJob::with_idle_workers(binary, locations, megabytes, 0.0)?
        .run(&format!("--rounds {rounds}"))?;
    Ok(Duration::from_secs_f64(metrics.get("round_seconds")?))
}

fn bare(servers: &[Sshd], megabytes: u64) -> Result<Duration> {
    let open = servers.iter().map(|server| Channel::open(server, megabytes * 1_000_000));
    let mut open = open.collect::<Result<Vec<_>>>()?;
    channels::round(&mut open)?;
    harness::median(ROUNDS - 1, || channels::round(&mut open))
}

fn flower(workers: usize, megabytes: u64, rounds: usize) -> Result<Duration> {
    #[derive(Deserialize)]
    struct Report {
        round_s_median: f64,
    }
    let script = tools::root().join(FLOWER);
    ensure!(script.is_file(), "Flower is measured by {FLOWER}, which is missing");
    let python = tools::venv("flower", &["flwr==1.42.0", "numpy"])?.join("bin/python");
    // The script turns off Flower's usage reports and its check for updates.
    let mut flower = harness::offline(python);
    flower.arg(script).arg(format!("--clients={workers}")).arg(format!("--mb={megabytes}"));
    // Huge pages roughly halve Flower's time.
    flower.arg(format!("--rounds={rounds}")).env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
    Ok(Duration::from_secs_f64(harness::json::<Report>(&mut flower)?.round_s_median))
}
