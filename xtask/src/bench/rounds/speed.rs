//! Rounds with no training, against Flower and against bare `ssh` channels.

use std::{path::Path, time::Duration};

use anyhow::{Result, ensure};
use schedhost_test_support::sshd::Sshd;
use serde::Deserialize;

use super::{
    channels::{self, Channel},
    crew::{Crew, Seat, servers},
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
        let here = Figure::Time(ours(&binary, &vec![Seat::Here; workers], 100, ROUNDS)?);
        harness.record(Row::new(work("on this machine"), here, flower, Target::TimesLess(3.0)));

        let servers = servers(workers);
        let bare = ("ssh channels", Figure::Time(bare(&servers, 100)?));
        let seats = Vec::from_iter(servers.iter().map(Seat::at));
        let far = Figure::Time(ours(&binary, &seats, 100, ROUNDS)?);
        harness.record(Row::new(work("over SSH"), far, bare, Target::AtMost(1.5)));
        harness.record(Row::new(work("over SSH"), far, flower, Target::TimesLess(1.0)));
    }
    Ok(())
}

pub fn small(harness: &mut Harness) -> Result<()> {
    let (binary, servers) = (harness.binary()?, servers(4));
    let seats = Vec::from_iter(servers.iter().map(Seat::at));
    let [ours, flower] = harness::medians(
        3,
        [&mut || ours(&binary, &seats, 1, SMALL_ROUNDS), &mut || flower(4, 1, SMALL_ROUNDS)],
    )?;
    let (work, flower) = ("A round of 4 x 1 MB, over SSH", ("Flower", Figure::Time(flower)));
    harness.record(Row::new(work, Figure::Time(ours), flower, Target::TimesLess(3.0)));
    Ok(())
}

fn ours(binary: &Path, seats: &[Seat], megabytes: u64, rounds: usize) -> Result<Duration> {
    let metrics =
        Crew::idlers(binary, seats, megabytes, 0.0)?.run(&format!("--rounds {rounds}"))?;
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
    // Huge pages about halve its time.
    flower.arg(format!("--rounds={rounds}")).env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
    Ok(Duration::from_secs_f64(harness::json::<Report>(&mut flower)?.round_s_median))
}
