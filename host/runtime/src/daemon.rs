//! The process that holds a state folder's lock. It runs the engine and the control socket until it
//! shuts down.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    net::UnixListener,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    DaemonMode, Lock, StateFolder, engine::RunningEngine, protocol::SessionCredentials,
    server::Server,
};

/// How long a daemon with no work waits for the command that started it to connect.
const FIRST_CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long clients may delay a daemon's shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
/// How often an idle scheduler checks that its state folder is still there.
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
    /// Starts the daemon, and returns once its socket accepts connections.
    pub async fn start(
        state: StateFolder,
        lock: Lock,
        daemon_mode: DaemonMode,
        credentials: SessionCredentials,
    ) -> Result<Self> {
        let mut engine = RunningEngine::start(state, lock, daemon_mode, credentials).await?;
        let state = engine.state().clone();
        let listener = state.with_socket(|path| {
            fs::remove_file(path).ok();
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
            Ok(listener)
        });
        let listener = match listener {
            Ok(listener) => listener,
            Err(error) => {
                engine.stop().await.ok();
                engine.close().await;
                let path = state.path().display();
                return Err(error).with_context(|| format!("cannot make a socket in {path}"));
            }
        };
        let shutdown = CancellationToken::new();
        let task = tokio::spawn(run_daemon(engine, listener, daemon_mode, shutdown.clone()));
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
    mut engine: RunningEngine,
    listener: UnixListener,
    daemon_mode: DaemonMode,
    shutdown: CancellationToken,
) -> Result<ShutdownOutcome> {
    let handle = engine.handle();
    let state = engine.state().clone();
    let server = Server::new(handle.clone(), engine.store(), daemon_mode, shutdown.clone());
    let idle = async {
        let mut busy = handle.busy();
        let mut clients = server.clients.subscribe();
        timeout(FIRST_CLIENT_TIMEOUT, clients.changed()).await.ok();
        while *busy.borrow_and_update() || *clients.borrow_and_update() > 0 {
            tokio::select! {
                Ok(()) = busy.changed() => {}
                _ = clients.changed() => {}
            }
        }
    };
    let removed = async {
        while !state.is_gone() {
            sleep(FOLDER_CHECK_PERIOD).await;
        }
    };
    tokio::select! {
        () = removed => {}
        () = server.clone().accept(&listener) => {}
        () = shutdown.cancelled() => {}
        () = idle, if daemon_mode == DaemonMode::Background => {}
        () = handle.exited() => {}
    }

    shutdown.cancel();
    drop(listener);
    // Once the folder is gone, whatever is at its path belongs to another scheduler.
    if !state.is_gone() {
        state.with_socket(|path| fs::remove_file(path)).ok();
    }
    let outcome = engine.stop().await;
    server.close(SHUTDOWN_GRACE).await;
    let unfinished = *handle.busy().borrow();
    let stopped_by_client = server.was_stopped_by_client();
    drop(server);
    engine.close().await;
    let credentials = outcome?;
    Ok(if unfinished && !stopped_by_client {
        ShutdownOutcome::Unfinished(credentials)
    } else {
        ShutdownOutcome::Done
    })
}
