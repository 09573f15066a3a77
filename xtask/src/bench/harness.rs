//! What the benchmarks share: release builds, a peer's confinement, timing and the table.

use std::{
    ffi::OsStr,
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use comfy_table::{Table, presets};
use serde::de::DeserializeOwned;

use super::row::Row;
use crate::tools;

pub struct Harness {
    binary: Option<PathBuf>,
    rows: Vec<Row>,
}

impl Harness {
    pub fn new(binary: Option<PathBuf>) -> Self {
        Self { binary, rows: Vec::new() }
    }

    /// The schedhost to measure, which is built if none was given.
    pub fn binary(&mut self) -> Result<PathBuf> {
        let binary = match self.binary.take() {
            Some(binary) => binary.canonicalize().with_context(|| format!("no {binary:?}"))?,
            None => release_build("schedhost")?,
        };
        Ok(self.binary.insert(binary).clone())
    }

    /// A program of `tests/bench/src/bin`, for what is measured inside one process. One that lies
    /// beside a given binary is used as it is.
    pub fn in_process(&self, name: &str) -> Result<Command> {
        let beside = self.binary.as_ref().map(|binary| binary.with_file_name(name));
        let releases = tools::target_folder()?.join("release");
        let given = beside.filter(|path| path.is_file() && !path.starts_with(releases));
        given.map_or_else(|| release_build(name), Ok).map(Command::new)
    }

    pub fn record(&mut self, row: Row) {
        eprintln!("{}", row.cells().join("  "));
        self.rows.push(row);
    }

    pub fn print_table(&self) {
        if !self.rows.is_empty() {
            let mut table = Table::new();
            table.load_preset(presets::ASCII_MARKDOWN).set_header(Row::HEADER);
            println!("{}", table.add_rows(self.rows.iter().map(Row::cells)));
        }
    }
}

fn release_build(program: &str) -> Result<PathBuf> {
    // Both packages each time, so that their dependencies have one set of features.
    let build = "build --release --package schedhost --package schedhost-bench --bin";
    tools::run(tools::cargo(build).arg(program))?;
    Ok(tools::target_folder()?.join("release").join(program))
}

/// `program` in a network of its own that has only loopback, so that a peer cannot call home.
pub fn offline(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command.args(["--net", "sh", "-c", r#"PATH=$PATH:/usr/sbin ip link set lo up && exec "$@""#]);
    command.arg("offline").arg(program);
    command
}

/// What `command` prints, if it succeeds.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed ({}):\n{complaint}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// The JSON that `command` prints.
pub fn json<T: DeserializeOwned>(command: &mut Command) -> Result<T> {
    let text = output(command)?;
    serde_json::from_str(&text).with_context(|| format!("{command:?} printed {text:?}"))
}

/// How long `command` takes, from start to exit.
pub fn time(command: &mut Command) -> Result<Duration> {
    let start = Instant::now();
    output(command).map(|_| start.elapsed())
}

/// The median of `runs` measurements.
pub fn median(runs: usize, mut measure: impl FnMut() -> Result<Duration>) -> Result<Duration> {
    let [median] = medians(runs, [&mut measure])?;
    Ok(median)
}

/// The median of each contender. They take turns, so that a busy spell falls on all of them.
pub fn medians<const N: usize>(
    runs: usize,
    mut contenders: [&mut dyn FnMut() -> Result<Duration>; N],
) -> Result<[Duration; N]> {
    ensure!(runs > 0, "it takes at least one run");
    let mut times = [const { Vec::new() }; N];
    for _ in 0..runs {
        for (measure, times) in contenders.iter_mut().zip(&mut times) {
            times.push(measure()?);
        }
    }
    Ok(times.map(|mut times| *times.select_nth_unstable(runs / 2).1))
}
