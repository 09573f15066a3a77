//! The signals that end a command.

use std::process::ExitCode;

use anyhow::Result;
use schedhost_core::Signal;
use tokio::signal::unix::{self, SignalKind};

/// From its creation on, none of them kills the process.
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

/// As a shell reports the signal that cut a command short; success without one.
pub fn exit_status(signal: Option<Signal>) -> ExitCode {
    ExitCode::from(match signal {
        None => 0,
        Some(Signal::Int) => 130,
        Some(_) => 143,
    })
}
