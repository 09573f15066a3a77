//! Follows a child process: copies its logs, and collects its exit code and its orphans.

use std::{
    io::{self, Read, Write},
    os::unix::{net::UnixStream, process::ExitStatusExt},
    path::Path,
    process::{Command, ExitStatus},
    sync::Arc,
    time::Instant,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    process::{WaitOptions, wait},
};
use schedhost_protocol::Mask;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

use super::log::Log;
use crate::{
    environment::invocation::{Invocation, NotStarted, exit_code},
    failure::{Context, Result},
};

/// A socket that becomes readable when a child has ended.
pub struct ChildSignals(UnixStream);

impl ChildSignals {
    /// Also makes this process survive the signals that are meant for jobs. They are caught and not
    /// ignored, so a child starts with the default for each.
    pub fn catch() -> Result<Self> {
        let catch = || -> io::Result<Self> {
            for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2] {
                signal_hook::flag::register(signal, Arc::default())?;
            }
            let (reader, writer) = UnixStream::pair()?;
            reader.set_nonblocking(true)?;
            signal_hook::low_level::pipe::register(SIGCHLD, writer)?;
            Ok(Self(reader))
        };
        catch().cannot("handle", "signals")
    }
}

pub struct Running<'a> {
    signals: &'a ChildSignals,
    pid: Option<i32>,
    code: Option<i32>,
    has_children: bool,
    logs: [Log; 2],
    buffer: Vec<u8>,
}

impl<'a> Running<'a> {
    /// Starts a process whose logs go to `folder`. If the program cannot be run, the process counts
    /// as having said so and ended.
    pub fn start(
        invocation: &Invocation,
        folder: &Path,
        mask: Mask,
        signals: &'a ChildSignals,
        configure: impl Fn(&mut Command),
    ) -> Result<Self> {
        let open_log = |name| {
            let (reader, writer) = io::pipe()?;
            io::Result::Ok((Log::new(reader, folder.join(name), mask.clone())?, writer))
        };
        let (stdout_log, stdout) = open_log("stdout").cannot("create", "a pipe")?;
        let (stderr_log, mut stderr) = open_log("stderr").cannot("create", "a pipe")?;
        let started = invocation.spawn(|command| {
            configure(command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?));
            Ok(())
        });
        let (pid, code) = match started {
            Ok(child) => (Some(child.id() as i32), None),
            Err(NotStarted { code, message }) => {
                // The message must fit in the pipe, which nobody reads yet.
                stderr.write_all(&message.as_bytes()[..message.len().min(4096)]).ok();
                (None, Some(code))
            }
        };
        let logs = [stdout_log, stderr_log];
        Ok(Self { signals, pid, code, has_children: pid.is_some(), logs, buffer: Vec::new() })
    }

    pub fn pid(&self) -> Option<i32> {
        self.pid
    }

    pub fn code(&self) -> Option<i32> {
        self.code
    }

    pub fn has_open_logs(&self) -> bool {
        self.logs.iter().any(|log| log.pipe.is_some())
    }

    pub fn has_children(&self) -> bool {
        self.has_children
    }

    /// Waits until something happens or the deadline has come. Returns whether a log has grown.
    pub fn advance(&mut self, deadline: Option<Instant>) -> bool {
        let mut sources = vec![PollFd::new(&self.signals.0, PollFlags::IN)];
        let pipes = self.logs.iter().filter_map(|log| log.pipe.as_ref());
        sources.extend(pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)));
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // An interrupted wait only means that everything is checked once more.
        let was_interrupted = poll(&mut sources, timeout.as_ref()).is_err();
        if was_interrupted || !sources[0].revents().is_empty() {
            _ = (&self.signals.0).read(&mut [0; 64]);
            self.reap();
        }
        // The logs come second, so that they have all that an ended process wrote.
        let [stdout, stderr] = &mut self.logs;
        stdout.copy(&mut self.buffer) | stderr.copy(&mut self.buffer)
    }

    fn reap(&mut self) {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if Some(pid.as_raw_pid()) == self.pid => {
                    self.code.get_or_insert(exit_code(ExitStatus::from_raw(status.as_raw())));
                }
                Ok(Some(_)) | Err(Errno::INTR) => {}
                Ok(None) => return,
                Err(_) => return self.has_children = false,
            }
        }
    }
}
