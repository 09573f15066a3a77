//! Reads and writes the files that describe a process in its folder.
//!
//! `pid` is the claim. Its first line is `PID START BOOT MARK` of the supervisor, `over` follows
//! once the logs are complete, and `empty` once no descendant is left. `status` is `CODE UPTIME PID`
//! of the process, with a dash for what is not known yet. A rental's watchdog reads both files, and release 0.1.0
//! wrote them too, so they may only grow.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process,
    sync::LazyLock,
    time::Duration,
};

use schedhost_protocol::process::{MESSAGES_FILE, METRICS_FILE, ProcessStatus, marker};

use super::table::{self, Process, UNKNOWN};
use crate::{
    failure::{Context, Result},
    files::basic::{children, read_text},
};

/// The exit code of a process that was not started because its member had been stopped.
pub const STOPPED_CODE: i32 = 143;
/// This file exists if part of the logs could not be written.
pub const GAP: &str = "gap";
/// This file exists if the process failed just after the kernel had killed something for memory.
pub const MEMORY_KILL: &str = "memory-kill";

/// A supervisor's hold on a process's folder.
pub struct Recorder {
    claim: File,
    status: Option<File>,
    pid: i32,
    has_failed: bool,
}

impl Recorder {
    /// Claims the folder. Of all who try, one succeeds, and the others get `None`.
    pub fn claim(folder: &Path, mark: u64) -> Result<Option<Self>> {
        static IDENTITY: LazyLock<String> = LazyLock::new(|| {
            let start = table::own_start().map(|start| start.to_string());
            format!(
                "{} {} {}",
                process::id(),
                start.as_deref().unwrap_or(UNKNOWN),
                table::boot_id()
            )
        });
        let line = format!("{} {mark}\n", *IDENTITY);
        let path = folder.join("pid");
        let mut claim = match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
            claim => claim.cannot("write", &path)?,
        };
        // On a full disk the claim is given up again.
        claim
            .write_all(line.as_bytes())
            .cannot("write", &path)
            .inspect_err(|_| _ = fs::remove_file(&path))?;
        let status = File::create_new(folder.join("status")).ok();
        let recorder = Self { claim, status, pid: 0, has_failed: false };
        // This takes the file's disk block, so that a job which fills the disk still gets its code.
        recorder.write_status("- -");
        Ok(Some(recorder))
    }

    pub fn record_start(&mut self, pid: i32) {
        self.pid = pid;
        self.write_status("- -");
    }

    pub fn record_exit(&self, code: i32) {
        self.write_status(&format!("{code} {:.3}", table::uptime().as_secs_f64() + 0.001));
    }

    pub fn record_end_of_logs(&mut self) {
        self.has_failed |= self.claim.write_all(b"over\n").is_err();
    }

    pub fn record_end_of_descendants(&mut self) {
        self.has_failed |= self.claim.write_all(b"empty\n").is_err();
    }

    /// Returns whether an end could not be recorded, as on a full disk that copies on write.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    fn write_status(&self, code_and_time: &str) {
        let text = format!("{code_and_time} {}", self.pid);
        if let Some(status) = &self.status {
            status.write_all_at(format!("{text:<40}\n").as_bytes(), 0).ok();
        }
    }
}

/// What the file `pid` says.
pub struct Claim {
    pub supervisor_pid: i32,
    start: String,
    pub is_of_this_boot: bool,
    pub mark: u64,
    pub are_logs_complete: bool,
    pub is_empty: bool,
}

impl Claim {
    pub fn read(folder: &Path) -> Option<Self> {
        let text = read_text(&folder.join("pid"));
        let mut words = text.split_ascii_whitespace();
        Some(Self {
            supervisor_pid: words.next()?.parse().ok()?,
            start: words.next()?.to_owned(),
            is_of_this_boot: words.next()? == table::boot_id(),
            mark: words.next()?.parse().ok()?,
            are_logs_complete: words.next().is_some(),
            is_empty: words.next().is_some(),
        })
    }

    /// Returns the supervisor if that very process runs, and not another with its number.
    pub fn supervisor(&self) -> Option<Process> {
        let pid = self.supervisor_pid;
        if self.start == UNKNOWN {
            return table::exists(pid).then(|| Process { pid, ..Process::default() });
        }
        let is_same = |found: &Process| found.start.to_string() == self.start && !found.has_exited;
        table::inspect(pid).filter(|found| self.is_of_this_boot && is_same(found))
    }
}

/// Returns the pid of a process that was started, which is also the id of its process group.
pub fn started_pid(folder: &Path) -> Option<i32> {
    let status = read_text(&folder.join("status"));
    status.split_ascii_whitespace().nth(2)?.parse().ok().filter(|&pid| pid > 0)
}

pub fn read_status(folder: &Path) -> ProcessStatus {
    let exists = |path: PathBuf| fs::symlink_metadata(path).is_ok();
    let mut status = ProcessStatus::default();
    // The order matters: a process that is seen dead has written all that it ever will.
    if let Some(claim) = Claim::read(folder) {
        status.mark = Some(claim.mark);
        status.alive = !claim.are_logs_complete && claim.supervisor().is_some();
        let text = read_text(&folder.join("status"));
        let mut words = text.split_ascii_whitespace();
        status.code = words.next().and_then(|code| code.parse().ok());
        let ended = words.next().and_then(|seconds| seconds.parse().ok());
        let ended = ended.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        status.ended = ended.filter(|_| status.code.is_some() && claim.is_of_this_boot);
        status.has_timed_out = exists(folder.with_file_name(marker::TIMED_OUT));
        let has_failed = status.code.is_some_and(|code| code != 0);
        status.follows_memory_kill = has_failed && exists(folder.join(MEMORY_KILL));
    } else if exists(folder.join("outside")) {
        // The process is on a node of an external scheduler.
        status.alive = true;
    }
    let size = |name| {
        fs::metadata(folder.join(name)).ok().filter(|it| it.is_file()).map_or(0, |it| it.len())
    };
    ProcessStatus {
        has_gap: exists(folder.join(GAP)),
        stdout: size("stdout"),
        stderr: size("stderr"),
        messages: size(MESSAGES_FILE),
        metrics_file: size(METRICS_FILE),
        ..status
    }
}

/// Returns the folders of a member's planned processes, which are named by their indexes.
pub fn process_folders(member_folder: &Path) -> Vec<PathBuf> {
    let mut folders = children(member_folder);
    folders.retain(|folder| is_numbered(folder));
    folders
}

pub fn is_numbered(folder: &Path) -> bool {
    folder.file_name().is_some_and(|name| name.as_encoded_bytes().iter().all(u8::is_ascii_digit))
}
