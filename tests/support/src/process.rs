//! Running programs, and finding processes through `/proc`.

use std::{fs, process::Command};

use rustix::process::Pid;

/// What a program prints, trimmed.
///
/// # Panics
/// If it fails.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().expect("the program starts");
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    assert!(output.status.success(), "{command:?} failed:\n{stdout}{stderr}");
    stdout.trim().to_owned()
}

pub fn all() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").expect("/proc is mounted").flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

/// The name and parent of a process, unless it has ended.
pub fn status(pid: Pid) -> Option<(String, Pid)> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let mut fields = rest.split(' ');
    fields.next().filter(|&state| state != "Z")?;
    Some((name.to_owned(), Pid::from_raw(fields.next()?.parse().ok()?)?))
}

/// Whether a process was started with this `NAME=VALUE`.
pub fn has_variable(pid: Pid, variable: &str) -> bool {
    let environment = fs::read(format!("/proc/{}/environ", pid.as_raw_nonzero()));
    environment.is_ok_and(|all| all.split(|&byte| byte == 0).any(|v| v == variable.as_bytes()))
}
