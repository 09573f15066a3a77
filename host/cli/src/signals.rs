//! The signals that end a command.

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
