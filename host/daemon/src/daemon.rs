//! The process that holds a state folder's lock. It runs the engine and serves the API on a Unix
//! socket until it shuts down.

use std::{fs, os::unix::fs::PermissionsExt, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use schedhost_api::SessionCredentials;
use schedhost_runtime::{DaemonMode, RunningEngine, StateFolder};
use tokio::{
    net::UnixListener,
    sync::watch,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    Address, connections::Connections, records::Records, routes, scheduler::RunningScheduler,
};

/// How long a daemon with no work waits for the command that started it to connect.
const FIRST_CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long clients may delay a daemon's shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
/// How often a daemon checks that its state folder is still there.
const FOLDER_CHECK_PERIOD: Duration = Duration::from_millis(250);

pub enum ShutdownOutcome {
    /// No job is left, or a user stopped the daemon, or another daemon took over.
    Done,
    /// Jobs are left, and no other daemon has been asked to manage them.
    Unfinished(SessionCredentials),
}

pub struct Daemon {
    shutdown: CancellationToken,
    task: JoinHandle<Result<ShutdownOutcome>>,
}

impl Daemon {
    /// Starts a daemon, and returns once its socket accepts connections. Returns `None` if another
    /// process holds the state folder's lock.
    pub async fn try_start(
        Address(state): &Address,
        mode: DaemonMode,
        credentials: &SessionCredentials,
    ) -> Result<Option<Self>> {
        let Some(lock) = state.try_lock()? else { return Ok(None) };
        let mut engine =
            RunningEngine::start(state.clone(), lock, mode, credentials.clone()).await?;
        let listener = match listen(state) {
            Ok(listener) => listener,
            Err(error) => {
                engine.stop().await.ok();
                engine.close().await;
                return Err(error);
            }
        };
        let shutdown = CancellationToken::new();
        let task = tokio::spawn(run(engine, listener, mode, shutdown.clone()));
        Ok(Some(Self { shutdown, task }))
    }

    /// Asks the daemon to shut down. Jobs keep running.
    pub fn request_shutdown(&self) {
        self.shutdown.cancel();
    }

    /// Waits until the daemon has shut down and released the lock. This must not be called again
    /// after it has returned.
    pub async fn shutdown_outcome(&mut self) -> Result<ShutdownOutcome> {
        (&mut self.task).await?
    }
}

/// Returns whether a daemon exited, or failed to start, only because the disk is full.
pub fn is_disk_full(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(schedhost_store::Error::Full(_)))
}

fn listen(state: &StateFolder) -> Result<UnixListener> {
    let listener = state.with_socket(|path| {
        fs::remove_file(path).ok();
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        Ok(listener)
    });
    listener.with_context(|| format!("cannot make a socket in {}", state.path().display()))
}

async fn run(
    mut engine: RunningEngine,
    listener: UnixListener,
    mode: DaemonMode,
    shutdown: CancellationToken,
) -> Result<ShutdownOutcome> {
    let handle = engine.handle();
    let state = engine.state().clone();
    let records = Records::of_scheduler(state.clone(), engine.store());
    let scheduler =
        Arc::new(RunningScheduler::new(handle.clone(), records, mode, shutdown.clone()));
    let connections = Connections::new(routes::with_scheduler(&scheduler));
    tokio::select! {
        () = shutdown.cancelled() => {}
        () = handle.exited() => {}
        () = until_removed(&state) => {}
        () = until_idle(handle.busy(), connections.count()), if mode == DaemonMode::Background => {}
        () = connections.accept(&listener) => {}
    }

    drop(listener);
    // Once the folder is gone, whatever is at its path belongs to another scheduler.
    if !state.is_gone() {
        state.with_socket(|path| fs::remove_file(path)).ok();
    }
    let credentials = engine.stop().await;
    connections.close(SHUTDOWN_GRACE).await;
    scheduler.records.close();
    engine.close().await;

    let credentials = credentials?;
    let has_unfinished_work = *handle.busy().borrow();
    Ok(if has_unfinished_work && !scheduler.was_stopped_by_client() {
        ShutdownOutcome::Unfinished(credentials)
    } else {
        ShutdownOutcome::Done
    })
}

async fn until_removed(state: &StateFolder) {
    while !state.is_gone() {
        sleep(FOLDER_CHECK_PERIOD).await;
    }
}

/// Waits until the scheduler has no work and no client.
async fn until_idle(mut is_busy: watch::Receiver<bool>, mut clients: watch::Receiver<usize>) {
    timeout(FIRST_CLIENT_TIMEOUT, clients.changed()).await.ok();
    while *is_busy.borrow_and_update() || *clients.borrow_and_update() > 0 {
        tokio::select! {
            Ok(()) = is_busy.changed() => {}
            _ = clients.changed() => {}
        }
    }
}
