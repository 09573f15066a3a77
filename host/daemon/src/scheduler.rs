//! What the handlers of a running daemon share.

use std::sync::atomic::{AtomicBool, Ordering};

use schedhost_runtime::{DaemonMode, EngineHandle};
use tokio_util::sync::CancellationToken;

use crate::records::Records;

pub(crate) struct RunningScheduler {
    pub engine: EngineHandle,
    pub records: Records,
    pub mode: DaemonMode,
    shutdown: CancellationToken,
    was_stopped_by_client: AtomicBool,
}

impl RunningScheduler {
    pub fn new(
        engine: EngineHandle,
        records: Records,
        mode: DaemonMode,
        shutdown: CancellationToken,
    ) -> Self {
        Self { engine, records, mode, shutdown, was_stopped_by_client: AtomicBool::new(false) }
    }

    /// Shuts the daemon down for a client that stops it or takes over from it.
    pub fn stop_for_client(&self) {
        self.was_stopped_by_client.store(true, Ordering::SeqCst);
        self.shutdown.cancel();
    }

    /// Returns whether a client ended the daemon, in which case unfinished jobs need no new one.
    pub fn was_stopped_by_client(&self) -> bool {
        self.was_stopped_by_client.load(Ordering::SeqCst)
    }
}
