//! Catches the signals that end a command.

use std::{
    process::ExitCode,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::Result;
use schedhost_core::Signal;
use tokio::signal::unix::{self, SignalKind};

use crate::output::terminal::say;

/// Handlers for INT, TERM and HUP. Once they are created, none of those signals kills the process.
pub struct Signals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
    _hang_up: unix::Signal,
}

impl Signals {
    pub fn catch() -> Result<Self> {
        Ok(Self {
            interrupt: unix::signal(SignalKind::interrupt())?,
            terminate: unix::signal(SignalKind::terminate())?,
            _hang_up: unix::signal(SignalKind::hangup())?,
        })
    }

    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.interrupt.recv() => Signal::Int,
            _ = self.terminate.recv() => Signal::Term,
        }
    }
}

/// Lets a command that has made machines destroy them before a signal ends it.
#[derive(Default)]
pub struct Interruption {
    flag: Arc<AtomicBool>,
    signal: Arc<OnceLock<Signal>>,
}

impl Interruption {
    /// Installs handlers, after which a signal only sets the flag and prints `message`.
    pub fn watch(&self, message: &'static str) -> Result<()> {
        let kinds = [
            (SignalKind::interrupt(), Signal::Int),
            (SignalKind::terminate(), Signal::Term),
            (SignalKind::hangup(), Signal::Term),
        ];
        for (kind, signal) in kinds {
            let mut arrivals = unix::signal(kind)?;
            let flag = self.flag();
            let first = self.signal.clone();
            tokio::spawn(async move {
                while arrivals.recv().await.is_some() {
                    first.get_or_init(|| signal);
                    flag.store(true, Ordering::Relaxed);
                    say(message);
                }
            });
        }
        Ok(())
    }

    pub fn flag(&self) -> Arc<AtomicBool> {
        self.flag.clone()
    }

    pub fn is_set(&self) -> bool {
        self.flag.load(Ordering::Relaxed)
    }

    /// Returns the first signal that arrived.
    pub fn signal(&self) -> Option<Signal> {
        self.signal.get().copied()
    }
}

/// Returns the status that a shell reports for a command ended by `signal`, or success for `None`.
pub fn exit_status(signal: Option<Signal>) -> ExitCode {
    ExitCode::from(match signal {
        None => 0,
        Some(Signal::Int) => 130,
        Some(_) => 143,
    })
}
