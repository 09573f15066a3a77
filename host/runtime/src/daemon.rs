//! The process that has the state folder: it runs the engine and the socket until it has to go.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    net::UnixListener,
    task::{JoinHandle, spawn_blocking},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{Lock, StateFolder, engine::Engine, protocol::SessionCredentials, server::Server};

/// How long a holder with nothing to do waits for the command that started it.
const FIRST_CLIENT: Duration = Duration::from_secs(5);
/// How long clients, and clean-up on machines, may keep a holder that is leaving.
const FAREWELL: Duration = Duration::from_secs(2);
/// How often an idle scheduler checks that its state folder is still there.
const FOLDER_CHECK: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DaemonMode {
    /// For as long as one command needs it.
    Command,
    /// Until no job and no client is left.
    Background,
    /// Until it is stopped.
    Serving,
}

pub enum ShutdownOutcome {
    /// No job is left, or a user stopped it, or another holder took over.
    Done,
    /// Jobs are left, and nobody has been asked to look after them.
    Unfinished(SessionCredentials),
}

pub struct Daemon {
    leave: CancellationToken,
    task: JoinHandle<Result<ShutdownOutcome>>,
}

impl Daemon {
    /// Returns once the socket accepts connections.
    pub async fn start(
        state: StateFolder,
        lock: Lock,
        daemon_mode: DaemonMode,
        memory: SessionCredentials,
    ) -> Result<Self> {
        let state = state.held_with(&lock);
        let folder = state.clone();
        let recover = move || {
            Ok((
                Engine::recover(folder.clone(), folder.open_store(&lock)?, daemon_mode, memory)?,
                lock,
            ))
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
        let leave = CancellationToken::new();
        let task = tokio::spawn(hold(engine, listener, lock, daemon_mode, leave.clone()));
        Ok(Self { leave, task })
    }

    /// Asks it to leave. Jobs go on running.
    pub fn dismiss(&self) {
        self.leave.cancel();
    }

    /// Waits until it has left and let go of the lock. It must not be called again after that.
    pub async fn shutdown_outcome(&mut self) -> Result<ShutdownOutcome> {
        (&mut self.task).await?
    }
}

/// Whether a holder left, or did not start, only for lack of room.
pub fn is_disk_full(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(schedhost_store::Error::Full(_)))
}

async fn hold(
    engine: Engine,
    listener: UnixListener,
    lock: Lock,
    daemon_mode: DaemonMode,
    leave: CancellationToken,
) -> Result<ShutdownOutcome> {
    let services = engine.services();
    let backup_lock = services.state.lock_backup();
    let server = Server::new(services.clone(), daemon_mode, leave.clone());
    let mut running = spawn_blocking(|| engine.run());
    let idle = async {
        let (mut busy, mut clients) = (services.busy.subscribe(), server.clients.subscribe());
        timeout(FIRST_CLIENT, clients.changed()).await.ok();
        while *busy.borrow_and_update() || *clients.borrow_and_update() > 0 {
            tokio::select! {
                _ = busy.changed() => {}
                _ = clients.changed() => {}
            }
        }
    };
    let removed = async {
        while !services.state.is_gone() {
            sleep(FOLDER_CHECK).await;
        }
    };
    let failed = tokio::select! {
        () = removed => None,
        () = server.clone().accept(&listener) => None,
        () = leave.cancelled() => None,
        () = idle, if daemon_mode == DaemonMode::Background => None,
        outcome = &mut running => Some(outcome),
    };

    leave.cancel();
    drop(listener);
    // Once the folder is gone, whatever is at its path belongs to another scheduler.
    let state = services.state.clone();
    if !state.is_gone() {
        state.with_socket(|path| fs::remove_file(path)).ok();
        timeout(FAREWELL, services.chores.wait()).await.ok();
    }
    services.quit();
    let outcome = match failed {
        Some(outcome) => outcome,
        None => running.await,
    };
    server.close(FAREWELL).await;

    services.file_work.wait().await;

    let (unfinished, relieved) = (*services.busy.borrow(), server.was_relieved());
    // The database closes after the last of the tasks, which have all been aborted by now.
    let (remaining, store) = (std::sync::Arc::downgrade(&services), services.store.clone());
    drop((services, server));
    let closed = async {
        while remaining.strong_count() > 0 {
            sleep(Duration::from_millis(1)).await;
        }
    };
    timeout(FAREWELL, closed).await.ok();
    if !state.is_gone() {
        store.close();
        state.tidy_backup();
    }
    drop(backup_lock);
    drop(lock);
    let memory = outcome??;
    Ok(if unfinished && !relieved {
        ShutdownOutcome::Unfinished(memory)
    } else {
        ShutdownOutcome::Done
    })
}
