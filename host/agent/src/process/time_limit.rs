//! Stops a member that has reached its time limit, whether or not the host is there.

use std::{
    io::Write,
    path::Path,
    process::{Child, Stdio},
    thread,
    time::{Duration, Instant},
};

use schedhost_protocol::{
    RawPath, encode,
    process::{TimeLimit, marker},
};
use serde::{Deserialize, Serialize};

use super::{
    descendants::TIME_LIMIT_NAME,
    record, stop,
    table::{self, Process},
};
use crate::{
    failure::{Context, Result},
    files::basic,
    mode::Mode,
    offline_snapshot::schedule,
};

/// How long a connected host gets to announce that it will stop the member itself.
const ANNOUNCEMENT_TIMEOUT: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// The work of the process that enforces one time limit.
#[derive(Serialize, Deserialize)]
pub struct Enforcement {
    limit: TimeLimit,
    remaining: Duration,
    folder: RawPath,
    wake_fifo: RawPath,
}

impl Enforcement {
    pub fn now(limit: &TimeLimit, folder: &Path, wake_fifo: &Path) -> Self {
        let limit = limit.clone();
        Self {
            limit,
            remaining: Duration::ZERO,
            folder: folder.into(),
            wake_fifo: wake_fifo.into(),
        }
    }

    pub fn since_start_of(
        process: &Process,
        limit: &TimeLimit,
        folder: &Path,
        wake_fifo: &Path,
    ) -> Self {
        let started = process.start as f64 / rustix::param::clock_ticks_per_second() as f64;
        let age = table::uptime().saturating_sub(Duration::from_secs_f64(started));
        Self { remaining: limit.after.saturating_sub(age), ..Self::now(limit, folder, wake_fifo) }
    }

    /// Starts the process. A thread would not do, since a supervisor collects all of its children,
    /// and so would take the exit codes of the launcher's commands.
    pub fn start(&self) -> Result<Child> {
        let mut command = Mode::TimeLimit.command();
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut process = command.spawn().cannot("start", "the agent")?;
        if let Some(mut stdin) = process.stdin.take() {
            stdin.write_all(&encode(self)).cannot("write to", "the agent")?;
        }
        Ok(process)
    }
}

pub fn enforce(Enforcement { limit, remaining, folder, wake_fifo }: Enforcement) -> Result {
    table::set_own_name(TIME_LIMIT_NAME);
    rustix::process::setsid().ok();
    let member = &limit.stop.member;
    let has = |name| member.folder.join(name).exists();
    let is_running = || {
        let status = record::read_status(&folder);
        status.mark == Some(member.mark) && !status.has_ended()
    };
    wait_while(remaining, is_running);
    if !is_running() {
        return stop_leftovers(&limit, &folder);
    }
    basic::touch(&member.folder.join(marker::TIMED_OUT)).ok();
    basic::wake(&wake_fifo, b"");

    // The host copies the checkpoint before the signal, in case the program spoils it as it ends.
    let awaits_signal = || !has(marker::STOPPED) && is_running();
    wait_while(ANNOUNCEMENT_TIMEOUT.min(limit.host_timeout), || {
        awaits_signal() && !has(marker::STOP_ANNOUNCED)
    });
    if let Some(plan) = limit.snapshot.as_ref().filter(|_| !has(marker::STOP_ANNOUNCED))
        && let Ok(snapshot) = schedule::start_before_stop(member, plan)
    {
        wait_while(limit.host_timeout, || awaits_signal() && !snapshot.is_finished());
    }
    if has(marker::STOP_ANNOUNCED) {
        wait_while(limit.host_timeout, awaits_signal);
    }
    // The host may have finished with the member, and given its folder to the next attempt.
    if record::read_status(&folder).mark != Some(member.mark) {
        return Ok(());
    }
    stop::stop(&limit.stop, || true)
}

/// Stops what an ended process has left running. The member itself has not timed out.
fn stop_leftovers(limit: &TimeLimit, folder: &Path) -> Result {
    let has_leftovers = || {
        let claim = record::Claim::read(folder).filter(|it| it.mark == limit.stop.member.mark);
        claim.is_some_and(|claim| !claim.is_empty && claim.supervisor().is_some())
    };
    // A process that still runs has its own limit, which also marks the member as timed out.
    let has_running_process = || {
        let folders = stop::process_folders(&limit.stop);
        folders.iter().map(|it| record::read_status(it)).any(|it| it.alive && !it.has_ended())
    };
    wait_while(Duration::MAX, || has_leftovers() && has_running_process());
    if has_leftovers() { stop::stop(&limit.stop, || true) } else { Ok(()) }
}

fn wait_while(timeout: Duration, condition: impl Fn() -> bool) {
    let began = Instant::now();
    while let Some(left) = timeout.checked_sub(began.elapsed())
        && condition()
    {
        thread::sleep(left.min(CHECK_INTERVAL));
    }
}
