//! Times jobs that do nothing on two slots, and compares the rate with HyperQueue's.

use std::{path::Path, time::Duration};

use anyhow::Result;
use schedhost_test_support::sshd::Sshd;

use super::{
    harness::{self, Harness},
    project::{Project, machine, sweep},
    row::{Figure, Row, Target},
};
use crate::tools;

const SLOTS: usize = 2;

#[derive(clap::Parser)]
pub struct Options {
    #[arg(long, default_value_t = 3000)]
    jobs: usize,
    #[arg(long, default_value_t = 3)]
    runs: usize,
}

pub fn run(harness: &mut Harness, &Options { jobs, runs }: &Options) -> Result<()> {
    let binary = harness.binary()?;
    let server = Sshd::start();
    let python = tools::venv("hyperqueue", &["hyperqueue==0.27.0"])?.join("bin/python");
    let mut hyperqueue = harness::offline(python);
    hyperqueue.arg(tools::root().join("tests/bench/hyperqueue_tasks.py"));
    hyperqueue.args([jobs, SLOTS].map(|number| number.to_string()));

    // This first run compiles the plugins, so that the measured runs do not.
    time(&binary, None, 1)?;
    let times = harness::medians(
        runs,
        [
            &mut || harness::json(&mut hyperqueue).map(Duration::from_secs_f64),
            &mut || time(&binary, None, jobs),
            &mut || time(&binary, Some(&server), jobs),
        ],
    )?;
    let [peer, here, remote] =
        times.map(|time| Figure::Of(jobs as f64 / time.as_secs_f64(), "jobs/s"));
    for (place, ours, share) in [("on this machine", here, 2.0), ("over SSH", remote, 1.0)] {
        let work = format!("{jobs} no-op jobs {place}");
        harness.record(Row::new(work, ours, ("HyperQueue", peer), Target::AtLeast(share)));
    }
    Ok(())
}

fn time(binary: &Path, server: Option<&Sshd>, jobs: usize) -> Result<Duration> {
    Project::new(binary, &(machine("lab", server, SLOTS) + &sweep(&["true"], jobs)))?.run_all(jobs)
}
