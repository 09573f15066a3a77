//! Runs programs, and finds processes through `/proc`.

use std::{fs, process::Command};

use rustix::process::Pid;

/// Runs a program and returns its trimmed output.
///
/// # Panics
/// Panics if the program fails.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().expect("the program starts");
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?} failed:\n{stdout}{stderr}");
    stdout.trim().to_owned()
}

pub fn all() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").expect("/proc is mounted").flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

/// Returns the name and parent of a process, or `None` if the process has ended.
pub fn status(pid: Pid) -> Option<(String, Pid)> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let mut fields = rest.split(' ');
    fields.next().filter(|&state| state != "Z")?;
    Some((name.to_owned(), Pid::from_raw(fields.next()?.parse().ok()?)?))
}

/// Returns whether a process was started with this `NAME=VALUE` in its environment.
pub fn has_variable(pid: Pid, variable: &str) -> bool {
    let environment = fs::read(format!("/proc/{}/environ", pid.as_raw_nonzero()));
    environment
        .is_ok_and(|all| all.split(|&byte| byte == 0).any(|entry| entry == variable.as_bytes()))
}
