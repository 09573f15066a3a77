//! Times rounds with no training, and compares them with gloo, Flower and bare `ssh` channels.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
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
    test, tools,
};

const GLOO: &str = "../shared/tools/gloo_baseline.py";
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
        let here = vec![Location::Local; workers];
        let [local, gloo] = harness::medians(
            3,
            [&mut || ours(&binary, &here, 100, ROUNDS, "none"), &mut || gloo(workers)],
        )?;
        let gloo = ("gloo", Figure::Time(gloo));
        harness.record(Row::new(
            work("on this machine"),
            Figure::Time(local),
            gloo,
            Target::TimesLess(1.0),
        ));

        let servers = servers(workers);
        let bare = ("ssh channels", Figure::Time(bare(&servers, 100)?));
        let locations = Vec::from_iter(servers.iter().map(Location::at));
        let over_ssh = |compress| ours(&binary, &locations, 100, ROUNDS, compress);
        let [remote, int8] =
            harness::medians(3, [&mut || over_ssh("none"), &mut || over_ssh("int8")])?
                .map(Figure::Time);
        let whole = ("whole weights", remote);
        harness.record(Row::new(work("over SSH, int8"), int8, whole, Target::TimesLess(2.0)));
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
        [&mut || ours(&binary, &locations, 1, SMALL_ROUNDS, "none"), &mut || {
            flower(4, 1, SMALL_ROUNDS)
        }],
    )?;
    let work = "A round of 4 x 1 MB, over SSH";
    let flower = ("Flower", Figure::Time(flower));
    harness.record(Row::new(work, Figure::Time(ours), flower, Target::TimesLess(5.0)));
    Ok(())
}

fn ours(
    binary: &Path,
    locations: &[Location],
    megabytes: u64,
    rounds: usize,
    compress: &str,
) -> Result<Duration> {
    let metrics = SgdJob::with_idle_workers(binary, locations, megabytes, 0.0)?
        .run(&format!("--rounds {rounds} --compress {compress}"))?;
    Ok(Duration::from_secs_f64(metrics.get("round_seconds")?))
}

fn bare(servers: &[Sshd], megabytes: u64) -> Result<Duration> {
    let open = servers.iter().map(|server| Channel::open(server, megabytes * 1_000_000));
    let mut open = open.collect::<Result<Vec<_>>>()?;
    channels::round(&mut open)?;
    harness::median(ROUNDS - 1, || channels::round(&mut open))
}

/// What the script of a peer prints.
#[derive(Deserialize)]
struct Report {
    round_s_median: f64,
}

fn gloo(workers: usize) -> Result<Duration> {
    let script = tools::root().join(GLOO);
    ensure!(script.is_file(), "gloo is measured by {GLOO}, which is missing");
    let python = test::torch(true)?.context("PyTorch is missing")?.join("bin/python");
    let mut gloo = harness::offline(python);
    gloo.arg(script).arg(format!("--workers={workers}")).arg(format!("--rounds={ROUNDS}"));
    Ok(Duration::from_secs_f64(harness::json::<Report>(&mut gloo)?.round_s_median))
}

fn flower(workers: usize, megabytes: u64, rounds: usize) -> Result<Duration> {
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
