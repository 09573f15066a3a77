//! Signals and stops a member.

use std::{
    os::unix::fs::FileExt,
    thread,
    time::{Duration, Instant},
};

use schedhost_protocol::{
    Failure, RawPath,
    process::{Notify, Signal, Stop, marker},
};

use super::{
    descendants::{self, Descendants},
    hooks, record,
    signalling::{self, Progress, Signaller},
};
use crate::{
    failure::Result,
    files::{basic, lock::Lock},
};

/// The pause between searches for a stopping member's descendants doubles within these bounds.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// How long a supervisor may take to start its process, or to notice that all have ended.
const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a stop that nobody waits for goes on killing.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// This file holds a stop's [`Progress`], so that a repeated stop signals no process twice.
const PROGRESS_FILE: &str = "stopping";

/// Signals those that handle the signal, which spares a wrapping shell and helpers that would die of
/// it. If none does, it signals all. A repeated stop signal spares the same processes as the first.
pub fn notify(Notify { member, signal, hooks }: Notify) -> Result {
    let signalled_groups = hooks::signal(&member, &hooks, signal);
    let found = descendants::find(&member).without_groups(&signalled_groups);
    if matches!(signal, Signal::Term | Signal::Int | Signal::Quit) {
        let handlers = signalling::topmost_handlers(&found, signal);
        if !handlers.is_empty() {
            handlers.iter().for_each(|handler| handler.signal(signal));
            return Ok(());
        }
    }
    let is_handled = signal != Signal::Cont && found.iter().any(|process| process.catches(signal));
    found.iter().filter(|it| !is_handled || it.catches(signal)).for_each(|it| it.signal(signal));
    Ok(())
}

/// Returns once the member's processes are gone, or once they have been killed and nobody waits.
pub fn stop(request: &Stop, is_abandoned: impl Fn() -> bool) -> Result {
    let Stop { member, process_count, hooks, .. } = request;
    // The disk may be full, and the member must be stopped all the same.
    basic::touch(&member.folder.join(marker::STOPPED)).ok();
    if !descendants::are_known_to_be_gone(member, *process_count) {
        end_descendants(request, is_abandoned)?;
    }
    hooks::clean_up(hooks)
}

pub fn process_folders(Stop { member, process_count, .. }: &Stop) -> Vec<RawPath> {
    (0..*process_count).map(|index| member.folder.join(index.to_string()).into()).collect()
}

fn end_descendants(request: &Stop, is_abandoned: impl Fn() -> bool) -> Result {
    let Stop { member, signal, grace, hooks, .. } = request;
    let mut signaller = Signaller::new(*signal);
    let mut signalled_at = None;
    let mut killed_at = None;
    let mut last_found = Instant::now();
    let mut pause = FIRST_PAUSE;
    loop {
        let found = descendants::find(member);
        let is_overdue = signalled_at.is_some_and(|at: Instant| at.elapsed() >= *grace);
        if found.is_empty() {
            if !found.is_starting || last_found.elapsed() > SUPERVISOR_TIMEOUT {
                return Ok(());
            }
        } else if killed_at.is_some_and(|at: Instant| at.elapsed() > KILL_TIMEOUT) && is_abandoned()
        {
            // A process can be stuck in a driver for ever, and the next agent takes over the wait.
            return Err(Failure::new("its processes have been killed, but have not ended"));
        } else if *signal == Signal::Kill || is_overdue {
            basic::touch(&member.folder.join(marker::KILLED)).ok();
            if killed_at.is_none() {
                hooks::signal(member, hooks, Signal::Kill);
                killed_at = Some(Instant::now());
                pause = FIRST_PAUSE;
            }
            descendants::find(member).iter().for_each(|process| process.signal(Signal::Kill));
        } else {
            signal_gently(request, &mut signaller, &found);
            signalled_at.get_or_insert_with(Instant::now);
        }
        if !found.is_empty() {
            last_found = Instant::now();
        }
        thread::sleep(pause);
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// Takes one step of the stop. The host and a time limit may both be at it, and take turns.
fn signal_gently(request: &Stop, signaller: &mut Signaller, found: &Descendants) {
    let Stop { member, signal, hooks, .. } = request;
    let path = member.folder.join(PROGRESS_FILE);
    let lock = member.folder.is_dir().then(|| Lock::wait(&path).ok()).flatten();
    let stored = basic::read_text(&path);
    if let Ok(progress) = serde_json::from_str::<Progress>(&stored) {
        signaller.continue_from(progress);
    }
    if !signaller.has_begun() {
        note_interruption(request);
        // A program that the user has paused needs its helpers in order to save.
        found.iter().for_each(|process| process.signal(Signal::Cont));
        signaller.begin(hooks::signal(member, hooks, *signal));
    }
    signaller.advance(found, |codes| {
        let codes: String = codes.iter().map(|code| format!("{code}\n")).collect();
        basic::replace(&member.folder.join(marker::CODES), codes).ok();
    });
    let json = serde_json::to_string(signaller.progress()).unwrap_or_default();
    if let Some(Lock(file)) = lock.as_ref().filter(|_| json != stored) {
        file.write_all_at(json.as_bytes(), 0).and_then(|()| file.set_len(json.len() as u64)).ok();
    }
}

/// Records that the signal is what ends the member, unless it has ended or failed already.
fn note_interruption(request: &Stop) {
    let statuses: Vec<_> =
        process_folders(request).iter().map(|it| record::read_status(it)).collect();
    let has_failed = statuses.iter().any(|status| status.code.is_some_and(|code| code != 0));
    if !has_failed && statuses.iter().any(|status| !status.has_ended()) {
        basic::touch(&request.member.folder.join(marker::INTERRUPTED)).ok();
    }
}
