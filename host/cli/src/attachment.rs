//! Finds a state folder's daemon, or starts one when there is none.

use std::{
    env,
    process::{Child, Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, bail};
use schedhost_api::{
    Client, ClientError, SessionCredentials,
    requests::{AddCredentials, TakeOver},
};
use schedhost_daemon::{Address, Daemon, DaemonMode};

use crate::connection::wait_before_retry;

/// Where to start a daemon if none is running.
#[derive(Clone, Copy, PartialEq)]
pub enum DaemonLocation {
    Here(DaemonMode),
    /// The daemon runs in a new background process.
    Spawned,
}

/// A daemon that has been given a command's credentials.
pub enum Attachment {
    /// The daemon runs in another process, and this client is connected to it.
    Other(Client),
    /// The daemon runs in this process.
    Own(Daemon),
}

/// Attaches to the running daemon, or else starts one at `location`. A daemon that is to serve
/// takes over from the running one.
pub async fn attach(
    address: &Address,
    location: DaemonLocation,
    credentials: &SessionCredentials,
) -> Result<Attachment> {
    let began = Instant::now();
    let mut credentials = credentials.clone();
    let mut spawned: Option<Child> = None;
    loop {
        match join(address, location, &mut credentials).await {
            Ok(client) => return Ok(Attachment::Other(client)),
            Err(ClientError::Closed) => {}
            Err(error) => return Err(error.into()),
        }
        match (location, &mut spawned) {
            (DaemonLocation::Here(mode), _) => {
                if let Some(daemon) = Daemon::try_start(address, mode, &credentials).await? {
                    return Ok(Attachment::Own(daemon));
                }
            }
            (DaemonLocation::Spawned, None) => spawned = Some(spawn_daemon(address, &credentials)?),
            (DaemonLocation::Spawned, Some(child)) => match child.try_wait()? {
                Some(status) if status.success() => spawned = None,
                Some(_) => {
                    let line = address.last_log_line();
                    let why = line.trim_start_matches("error: ");
                    bail!("the background scheduler did not start: {why}");
                }
                None => {}
            },
        }
        wait_before_retry(address, began).await?;
    }
}

/// Connects to the running daemon and gives it the credentials. After a take-over that daemon is
/// gone, and `credentials` holds all that it had.
async fn join(
    address: &Address,
    location: DaemonLocation,
    credentials: &mut SessionCredentials,
) -> Result<Client, ClientError> {
    let mut client = address.connect().await?;
    client.call(&AddCredentials(credentials.clone())).await?;
    if location == DaemonLocation::Here(DaemonMode::Serving) {
        *credentials = client.call(&TakeOver {}).await?;
        return Err(ClientError::Closed);
    }
    Ok(client)
}

fn spawn_daemon(address: &Address, credentials: &SessionCredentials) -> Result<Child> {
    let spawn = || {
        let mut daemon = Command::new(env::current_exe()?);
        daemon.args(["serve", "--background"]).arg(address.path()).current_dir("/");
        let log = address.open_log()?;
        let mut child = daemon.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(log).spawn()?;
        serde_json::to_writer(child.stdin.take().context("it has no stdin")?, credentials)?;
        anyhow::Ok(child)
    };
    spawn().context("cannot start a background scheduler")
}
