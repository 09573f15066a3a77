//! Code that the benchmarks share: release builds, network isolation, timing and the result table.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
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

    /// Returns the schedhost binary to measure, and builds one if none was given.
    pub fn binary(&mut self) -> Result<PathBuf> {
        let binary = match self.binary.take() {
            Some(binary) => binary.canonicalize().with_context(|| format!("no {binary:?}"))?,
            None => release_build("schedhost")?,
        };
        Ok(self.binary.insert(binary).clone())
    }

    /// Returns a command for a program of `tests/bench/src/bin`, which measures inside one process.
    /// If the program exists next to a binary that the user gave, it is used without a build.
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
    // Both packages are always selected, so that their dependencies have one set of features.
    let build = "build --release --package schedhost --package schedhost-bench --bin";
    tools::run(tools::cargo(build).arg(program))?;
    Ok(tools::target_folder()?.join("release").join(program))
}

/// Returns a command that runs `program` in a network namespace with only loopback, so that a
/// program that we compare with cannot contact its vendor.
pub fn offline(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command.args(["--net", "sh", "-c", r#"PATH=$PATH:/usr/sbin ip link set lo up && exec "$@""#]);
    command.arg("offline").arg(program);
    command
}

/// Writes a file of random bytes, which no compression can shrink.
pub fn write_random_file(path: &Path, bytes: u64) -> Result<()> {
    io::copy(&mut File::open("/dev/urandom")?.take(bytes), &mut File::create(path)?)?;
    Ok(())
}

/// Runs `command` and returns its standard output, or an error if the command fails.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed ({}):\n{stderr}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// Runs `command` and parses the JSON that it prints.
pub fn json<T: DeserializeOwned>(command: &mut Command) -> Result<T> {
    let text = output(command)?;
    serde_json::from_str(&text).with_context(|| format!("{command:?} printed {text:?}"))
}

/// Runs `command` and returns the time from its start to its exit.
pub fn time(command: &mut Command) -> Result<Duration> {
    let start = Instant::now();
    output(command).map(|_| start.elapsed())
}

/// Returns the median of `runs` measurements.
pub fn median(runs: usize, mut measure: impl FnMut() -> Result<Duration>) -> Result<Duration> {
    let [median] = medians(runs, [&mut measure])?;
    Ok(median)
}

/// Returns the median time of each contender. The contenders take turns, so that a period of high
/// load affects all of them.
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
