//! The process that holds a state folder's lock. It runs the engine and the control socket until it
//! shuts down.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    net::UnixListener,
    task::{JoinHandle, spawn_blocking},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{Lock, StateFolder, engine::Engine, protocol::SessionCredentials, server::Server};

/// How long a daemon with no work waits for the command that started it to connect.
const FIRST_CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long clients, and clean-up on machines, may delay a daemon's shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
/// How often an idle scheduler checks that its state folder is still there.
const FOLDER_CHECK_PERIOD: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DaemonMode {
    /// The daemon runs for as long as one command needs it.
    Command,
    /// The daemon runs until no job and no client is left.
    Background,
    /// The daemon runs until it is stopped.
    Serving,
}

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
    /// Starts the daemon, and returns once its socket accepts connections.
    pub async fn start(
        state: StateFolder,
        lock: Lock,
        daemon_mode: DaemonMode,
        credentials: SessionCredentials,
    ) -> Result<Self> {
        let state = state.held_with(&lock);
        let folder = state.clone();
        let recover = move || {
            let store = folder.open_store(&lock)?;
            let engine = Engine::recover(folder.clone(), store, daemon_mode, credentials)?;
            Ok((engine, lock))
        };
        let (engine, lock) = spawn_blocking::<_, Result<_>>(recover).await??;
        let listener = state.with_socket(|path| {
            fs::remove_file(path).ok();
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
            Ok(listener)
        });
        let listener = listener
            .with_context(|| format!("cannot make a socket in {}", state.path().display()))?;
        let shutdown = CancellationToken::new();
        let task = tokio::spawn(run_daemon(engine, listener, lock, daemon_mode, shutdown.clone()));
        Ok(Self { shutdown, task })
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

async fn run_daemon(
    engine: Engine,
    listener: UnixListener,
    lock: Lock,
    daemon_mode: DaemonMode,
    shutdown: CancellationToken,
) -> Result<ShutdownOutcome> {
    let services = engine.services();
    let backup_lock = services.state.lock_backup();
    let server = Server::new(services.clone(), daemon_mode, shutdown.clone());
    let mut running = spawn_blocking(|| engine.run());
    let idle = async {
        let mut busy = services.busy.subscribe();
        let mut clients = server.clients.subscribe();
        timeout(FIRST_CLIENT_TIMEOUT, clients.changed()).await.ok();
        while *busy.borrow_and_update() || *clients.borrow_and_update() > 0 {
            tokio::select! {
                _ = busy.changed() => {}
                _ = clients.changed() => {}
            }
        }
    };
    let removed = async {
        while !services.state.is_gone() {
            sleep(FOLDER_CHECK_PERIOD).await;
        }
    };
    let failed = tokio::select! {
        () = removed => None,
        () = server.clone().accept(&listener) => None,
        () = shutdown.cancelled() => None,
        () = idle, if daemon_mode == DaemonMode::Background => None,
        outcome = &mut running => Some(outcome),
    };

    shutdown.cancel();
    drop(listener);
    // Once the folder is gone, whatever is at its path belongs to another scheduler.
    let state = services.state.clone();
    if !state.is_gone() {
        state.with_socket(|path| fs::remove_file(path)).ok();
        timeout(SHUTDOWN_GRACE, services.background_tasks.wait()).await.ok();
    }
    services.quit();
    let outcome = match failed {
        Some(outcome) => outcome,
        None => running.await,
    };
    server.close(SHUTDOWN_GRACE).await;

    services.file_work.wait().await;

    let unfinished = *services.busy.borrow();
    let stopped_by_client = server.was_stopped_by_client();
    // The database closes after the last of the tasks, which have all been aborted by now.
    let remaining = std::sync::Arc::downgrade(&services);
    let store = services.store.clone();
    drop(services);
    drop(server);
    let closed = async {
        while remaining.strong_count() > 0 {
            sleep(Duration::from_millis(1)).await;
        }
    };
    timeout(SHUTDOWN_GRACE, closed).await.ok();
    if !state.is_gone() {
        store.close();
        state.tidy_backup();
    }
    drop(backup_lock);
    drop(lock);
    let credentials = outcome??;
    Ok(if unfinished && !stopped_by_client {
        ShutdownOutcome::Unfinished(credentials)
    } else {
        ShutdownOutcome::Done
    })
}
