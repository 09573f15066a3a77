//! Runs a command to its end, and collects its output.

use std::{
    fs::File,
    io::Read,
    os::{fd::OwnedFd, unix::process::CommandExt},
    process::{Child, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, Signal, kill_process_group},
};
use schedhost_protocol::{
    Failure,
    command::{Command, Output, Run},
};

use crate::{
    environment::{
        base::Environment,
        invocation::{Invocation, NotStarted, exit_code},
        job,
    },
    failure::Result,
};

const MAX_STDERR_BYTES: usize = 16 << 10;
const MAX_CAPTURED_BYTES: usize = 1 << 20;
const KILLED_CODE: i32 = 137;
/// A daemon that the command has started may keep its pipes open, so the exit is checked this often.
const EXIT_CHECK_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

pub fn run(Run { base, command, timeout, max_output_bytes }: Run) -> Result<Output> {
    Ok(collect(&job::resolve(&command, Environment::load(&base)), timeout, max_output_bytes))
}

/// Returns the stdout of a command that must succeed.
pub fn capture(environment: &Environment, argv: &[&str], timeout: Duration) -> Result<String> {
    let invocation = job::resolve(&Command::new(argv.iter().copied()), environment.clone());
    let output = collect(&invocation, timeout, MAX_CAPTURED_BYTES);
    require_success(&output)?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn require_success(output: &Output) -> Result {
    match String::from_utf8_lossy(&output.stderr).trim() {
        _ if output.code == 0 => Ok(()),
        "" => Err(Failure::new(format!("a command ended with status {}", output.code))),
        message => Err(Failure::new(message)),
    }
}

pub fn collect(invocation: &Invocation, timeout: Duration, max_stdout_bytes: usize) -> Output {
    let started = invocation.spawn(|command| {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        Ok(())
    });
    let mut child = match started {
        Ok(child) => child,
        Err(NotStarted { code, message }) => {
            return Output { code, stderr: message.into(), ..Output::default() };
        }
    };
    let pipes = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
    let mut pipes = pipes.map(|pipe| pipe.map(File::from));
    let mut texts = [Vec::new(), Vec::new()];
    let began = Instant::now();
    let code = loop {
        // The exit is checked first, so that a quiet pipe then means that everything has been read.
        let status = child.try_wait().ok().flatten();
        let has_read = read_available(&mut pipes, &mut texts, status.is_none());
        if texts[0].len() >= max_stdout_bytes {
            texts[0].truncate(max_stdout_bytes);
            pipes[0] = None;
        }
        texts[1].drain(..texts[1].len().saturating_sub(MAX_STDERR_BYTES));
        let is_overdue = began.elapsed() > timeout;
        match status {
            Some(status) if !has_read || is_overdue => break Some(exit_code(status)),
            None if is_overdue => break None,
            _ => {}
        }
    };
    if code.is_none() {
        kill(child);
    }
    let [stdout, stderr] = texts;
    Output { code: code.unwrap_or(KILLED_CODE), has_timed_out: code.is_none(), stdout, stderr }
}

/// Reads from each pipe that has something, and closes those that have ended.
fn read_available(pipes: &mut [Option<File>; 2], texts: &mut [Vec<u8>; 2], waits: bool) -> bool {
    let mut sources: Vec<_> =
        pipes.iter().flatten().map(|it| PollFd::new(it, PollFlags::IN)).collect();
    let timeout = match sources.len() {
        _ if !waits => Timespec::default(),
        0 => Timespec { tv_sec: 0, tv_nsec: 1_000_000 },
        _ => EXIT_CHECK_INTERVAL,
    };
    let was_interrupted = poll(&mut sources, Some(&timeout)).is_err();
    let ready: Vec<_> = sources.iter().map(|source| !source.revents().is_empty()).collect();
    let open = pipes.iter_mut().zip(texts).filter(|(pipe, _)| pipe.is_some());
    for ((pipe, text), _) in open.zip(&ready).filter(|(_, is_ready)| **is_ready) {
        let mut buffer = [0; 16 << 10];
        match pipe.as_mut().map(|pipe| pipe.read(&mut buffer)) {
            Some(Ok(count @ 1..)) => text.extend_from_slice(&buffer[..count]),
            _ => *pipe = None,
        }
    }
    was_interrupted || ready.contains(&true)
}

/// Kills a command without waiting for it, since one that hangs in a driver may never end.
fn kill(mut child: Child) {
    kill_process_group(Pid::from_child(&child), Signal::KILL).ok();
    thread::spawn(move || child.wait());
}
