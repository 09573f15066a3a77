//! Reads the operating system's table of processes.

use std::{fs, path::PathBuf, sync::LazyLock, time::Duration};

use rustix::{
    process::{Pid, kill_process, test_kill_process},
    time::{ClockId, clock_gettime},
};
use schedhost_protocol::process::Signal;
use serde::{Deserialize, Serialize};

use crate::files::basic::{children, read_text};

/// What a claim has in place of a start time or a boot id, where the system has no `/proc`.
pub const UNKNOWN: &str = "-";
pub const HAS_PROC: bool = cfg!(target_os = "linux");

/// Tells a process from a later one with the same pid.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    pub start: u64,
}

#[derive(Clone, Default)]
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub group: i32,
    pub name: String,
    /// When the process started, in clock ticks since the boot.
    pub start: u64,
    /// Whether only the exit status is left. A zombie counts as running while any thread does.
    pub has_exited: bool,
    /// The status as `wait` would give it.
    pub exit_status: i32,
    /// This has a bit for each signal that the process handles.
    pub caught_signals: u64,
    /// The soft limit on the resident set, in bytes.
    pub resident_limit: u64,
    pub resident_pages: u64,
    /// The CPU time of the process itself, in clock ticks.
    pub cpu_ticks: u64,
    /// The CPU time of the children that it has waited for, and of theirs.
    pub reaped_cpu_ticks: u64,
}

impl Process {
    pub fn id(&self) -> ProcessId {
        ProcessId { pid: self.pid, start: self.start }
    }

    pub fn catches(&self, signal: Signal) -> bool {
        self.caught_signals >> (system_signal(signal).as_raw() - 1) & 1 == 1
    }

    /// Returns the path of one of the process's files in `/proc`.
    pub fn file(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    pub fn may_be_signalled(&self) -> bool {
        exists(self.pid)
    }

    /// Sends a signal. The process may have ended since the table was read.
    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = Pid::from_raw(self.pid) {
            kill_process(pid, system_signal(signal)).ok();
        }
    }
}

pub fn all() -> Vec<Process> {
    if !HAS_PROC {
        return list_with_ps();
    }
    let pids = children("/proc".as_ref()).into_iter();
    pids.filter_map(|path| inspect(path.file_name()?.to_str()?.parse().ok()?)).collect()
}

/// Reads one process from `/proc`.
pub fn inspect(pid: i32) -> Option<Process> {
    parse_stat(pid, &read_text(format!("/proc/{pid}/stat").as_ref()))
}

/// Returns this process's start time as others see it. It is read from the main thread's file,
/// because qemu makes up the process's own file, with a later time.
pub fn own_start() -> Option<u64> {
    let pid = std::process::id() as i32;
    let stat = read_text(format!("/proc/{pid}/task/{pid}/stat").as_ref());
    parse_stat(pid, &stat).or_else(|| inspect(pid)).map(|own| own.start)
}

/// The numbers of the fields are those in proc_pid_stat(5).
fn parse_stat(pid: i32, stat: &str) -> Option<Process> {
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<_> = rest.split_ascii_whitespace().collect();
    let number = |field: usize| fields.get(field - 3).and_then(|text| text.parse::<u64>().ok());
    Some(Process {
        pid,
        parent: number(4)? as i32,
        group: number(5).unwrap_or(0) as i32,
        name: name.to_owned(),
        start: number(22)?,
        has_exited: matches!(fields[0], "Z" | "X") && number(20)? <= 1,
        exit_status: number(52).unwrap_or(0) as i32,
        caught_signals: number(34)?,
        resident_limit: number(25)?,
        resident_pages: number(24).unwrap_or(0),
        cpu_ticks: number(14).unwrap_or(0) + number(15).unwrap_or(0),
        reaped_cpu_ticks: number(16).unwrap_or(0) + number(17).unwrap_or(0),
    })
}

pub fn exists(pid: i32) -> bool {
    pid > 0 && Pid::from_raw(pid).is_some_and(|pid| test_kill_process(pid).is_ok())
}

pub fn boot_id() -> &'static str {
    static BOOT_ID: LazyLock<String> = LazyLock::new(|| {
        let id = fs::read_to_string("/proc/sys/kernel/random/boot_id");
        id.map_or_else(|_| UNKNOWN.to_owned(), |id| id.trim().to_owned())
    });
    &BOOT_ID
}

/// Returns the time since the boot, on the clock of a process's start.
pub fn uptime() -> Duration {
    #[cfg(target_os = "linux")]
    let clock = ClockId::Boottime;
    #[cfg(not(target_os = "linux"))]
    let clock = ClockId::Monotonic;
    clock_gettime(clock).try_into().unwrap_or_default()
}

/// Gives this process the name that [`Process::name`] shows.
pub fn set_own_name(name: &std::ffi::CStr) {
    #[cfg(target_os = "linux")]
    rustix::thread::set_name(name).ok();
    #[cfg(not(target_os = "linux"))]
    let _ = name;
}

fn system_signal(signal: Signal) -> rustix::process::Signal {
    use rustix::process::Signal as System;
    match signal {
        Signal::Hup => System::HUP,
        Signal::Int => System::INT,
        Signal::Quit => System::QUIT,
        Signal::Kill => System::KILL,
        Signal::Usr1 => System::USR1,
        Signal::Usr2 => System::USR2,
        Signal::Term => System::TERM,
        Signal::Cont => System::CONT,
        Signal::Stop => System::STOP,
    }
}

/// Lists the processes of a system without `/proc`, which tells only how they are related.
fn list_with_ps() -> Vec<Process> {
    let columns = ["-A", "-o", "pid=", "-o", "ppid=", "-o", "pgid=", "-o", "state="];
    let output = std::process::Command::new("/bin/ps").args(columns).output();
    let table =
        String::from_utf8_lossy(&output.map(|it| it.stdout).unwrap_or_default()).into_owned();
    let parse = |line: &str| {
        let mut fields = line.split_whitespace();
        let mut number = || fields.next()?.parse().ok();
        Some(Process {
            pid: number()?,
            parent: number()?,
            group: number()?,
            has_exited: fields.next()?.starts_with('Z'),
            ..Process::default()
        })
    };
    table.lines().filter_map(parse).collect()
}
