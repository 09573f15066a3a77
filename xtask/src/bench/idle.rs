//! Measures the host's CPU and memory use while each of many SSH machines runs a silent job.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use schedhost_test_support::{sshd::Sshd, wait};

use super::{
    harness::{self, Harness},
    project::{Background, Project, machine, sweep},
    row::{Figure, Row},
};

const WARM_UP: Duration = Duration::from_secs(5);
/// Linux's `USER_HZ`.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(clap::Parser)]
pub struct Options {
    #[arg(long, default_value_t = 200)]
    machines: usize,
    /// How long to measure for
    #[arg(long, default_value_t = 30)]
    seconds: u64,
}

/// A running host. Its jobs end when the SSH server is dropped.
struct Host(Background);

pub fn run(harness: &mut Harness, &Options { machines: count, seconds }: &Options) -> Result<()> {
    let server = Sshd::with_config(&[&format!("MaxStartups {count}")]);
    let begun = server.home().join("begun");
    fs::create_dir(&begun)?;
    let job = ["sh", "-c", r#"touch "$0/{n}"; exec sleep 3600"#, &begun.to_string_lossy()];
    let machines = (0..count).map(|number| machine(&format!("m{number}"), Some(&server), 1));
    let project =
        Project::new(&harness.binary()?, &(machines.collect::<String>() + &sweep(&job, count)))?;

    let host = Host(project.serve()?);
    harness::output(&mut project.command("run --detach")?)?;
    wait::until("every job runs", || fs::read_dir(&begun).is_ok_and(|all| all.count() == count));
    thread::sleep(WARM_UP);

    let began = Instant::now();
    let before = host.cpu_seconds()?;
    thread::sleep(Duration::from_secs(seconds));
    let share = (host.cpu_seconds()? - before) / began.elapsed().as_secs_f64();
    let memory = Figure::Bytes(host.peak_bytes()?);
    let listed = harness::output(&mut project.command("ps")?)?;
    ensure!(listed.matches(" running ").count() == count, "not every job runs:\n{listed}");

    let work = |what| format!("Idle with {count} SSH machines: {what}");
    let percent = |amount| Figure::Of(amount, "% of a core");
    harness.record(Row::within(work("CPU"), percent(share * 100.0), percent(0.5)));
    harness.record(Row::within(work("peak memory"), memory, Figure::Bytes(300_000_000)));
    Ok(())
}

impl Host {
    fn cpu_seconds(&self) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0.id()))?;
        let fields = stat.rsplit_once(") ").context("its stat has no name")?.1.split(' ');
        // These two fields are utime and stime.
        let ticks = fields.skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()?;
        Ok(ticks / TICKS_PER_SECOND)
    }

    fn peak_bytes(&self) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let kib = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1);
        Ok(kib.context("the host has ended")?.parse::<u64>()? << 10)
    }
}
