//! A command's end of the control socket.

use std::{os::unix::net, path::PathBuf, time::Duration};

use anyhow::{Result, anyhow, bail};
use schedhost_core::{Accounts, JobId, JobSpec, PluginRef, Signal, Submission};
use serde::de::DeserializeOwned;
use tokio::{net::UnixStream, time::timeout};

use crate::{
    StateFolder, current_environment,
    protocol::{
        Configuration, Hello, History, JobStatus, MachineStatus, Quote, Reply, Request, Selection,
        SessionCredentials, Teardown, Update, VERSION,
    },
    wire::Wire,
};

const HELLO_TIMEOUT: Duration = Duration::from_secs(15);

/// The error for a daemon that has exited. The request can safely be sent to the next daemon.
#[derive(Debug, thiserror::Error)]
#[error("the connection to the scheduler was lost")]
pub struct Closed;

pub struct Client {
    state: StateFolder,
    /// The daemon's process id.
    pub pid: u32,
    _keep_alive: Wire,
}

pub struct Updates(Wire);

impl Updates {
    /// Waits for the next update, and fails with [`Closed`] when the daemon exits. Cancelling the
    /// wait loses no update.
    pub async fn next(&mut self) -> Result<Update> {
        self.0.receive().await.ok().flatten().ok_or_else(|| Closed.into())
    }
}

impl Client {
    /// Connects to the daemon. Fails with [`Closed`] if no daemon is listening.
    pub async fn connect(state: &StateFolder) -> Result<Self> {
        let (mut wire, hello) = handshake(state).await?;
        wire.send(&Request::Attend).await.map_err(|_| Closed)?;
        Ok(Self { state: state.clone(), pid: hello.pid, _keep_alive: wire })
    }

    /// Applies a project's configuration. Returns a warning for each of the project's policies that
    /// was not adopted.
    pub async fn configure(&self, configuration: Configuration) -> Result<Vec<String>> {
        self.ask(Request::Configure(Box::new(configuration))).await
    }

    pub async fn add_credentials(&self, credentials: SessionCredentials) -> Result<()> {
        self.ask(Request::Remember(credentials)).await
    }

    /// Queues jobs. Once this returns, the jobs are on disk.
    pub async fn submit(&self, submissions: Vec<Submission>) -> Result<Vec<JobId>> {
        self.ask(Request::Submit(submissions, current_environment().into())).await
    }

    pub async fn resume(&self, ids: Vec<JobId>, credentials: SessionCredentials) -> Result<()> {
        self.ask(Request::Resume(ids, credentials)).await
    }

    pub async fn signal(&self, ids: Vec<JobId>, signal: Signal, reason: &str) -> Result<()> {
        self.ask(Request::Signal(ids, signal, reason.to_owned())).await
    }

    pub async fn jobs(&self, selection: Selection) -> Result<Vec<JobStatus>> {
        self.ask(Request::Jobs(selection)).await
    }

    pub async fn history(&self, id: JobId) -> Result<History> {
        self.ask(Request::History(id)).await
    }

    /// Lists the machines. With `wake`, the daemon also tries those that are not connected.
    pub async fn machines(&self, wake: bool) -> Result<Vec<MachineStatus>> {
        self.ask(Request::Machines(wake)).await
    }

    pub async fn watch(&self, ids: Vec<JobId>) -> Result<Updates> {
        let (wire, ()) = self.exchange(Request::Watch(ids)).await?;
        Ok(Updates(wire))
    }

    /// Estimates what these jobs would rent, without queueing them.
    pub async fn quote(&self, specs: Vec<JobSpec>) -> Result<Quote> {
        self.ask(Request::Quote(specs)).await
    }

    pub async fn accounts(&self) -> Result<Accounts> {
        self.ask(Request::Accounts).await
    }

    /// Begins to release the rentals of one project, or of all projects.
    pub async fn down(&self, project: Option<PathBuf>) -> Result<Teardown> {
        self.ask(Request::Down(project)).await
    }

    /// Replaces the policy of this plugin's kind, and returns the name of the previous one.
    pub async fn swap(&self, policy: PluginRef) -> Result<String> {
        self.ask(Request::Swap(policy)).await
    }

    pub async fn stop(&self) -> Result<()> {
        self.ask(Request::Stop).await
    }

    /// Makes the daemon shut down, and returns its session credentials.
    pub async fn take_over(&self) -> Result<SessionCredentials> {
        self.ask(Request::Yield).await
    }

    async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        Ok(self.exchange(request).await?.1)
    }

    async fn exchange<T: DeserializeOwned>(&self, request: Request) -> Result<(Wire, T)> {
        let (mut wire, _) = handshake(&self.state).await?;
        let line = serde_json::to_string(&request)?;
        wire.send_line(line).await.map_err(|_| Closed)?;
        match wire.receive().await? {
            Some(Reply::Done(value)) => Ok((wire, value)),
            Some(Reply::Refused(why)) => Err(anyhow!(why)),
            None if matches!(request, Request::Submit(..)) => {
                bail!(
                    "the scheduler died during the submission; \
                     `schedhost ps` shows whether it was queued"
                )
            }
            Some(Reply::Leaving) | None => Err(Closed.into()),
        }
    }
}

async fn handshake(state: &StateFolder) -> Result<(Wire, Hello)> {
    let stream = state.with_socket(|path| net::UnixStream::connect(path)).map_err(|_| Closed)?;
    stream.set_nonblocking(true)?;
    let mut wire = Wire::new(UnixStream::from_std(stream)?);
    let hello = timeout(HELLO_TIMEOUT, wire.receive::<Hello>()).await.map_err(|_| {
        anyhow!(
            "the scheduler of {} does not answer; if it is suspended, `fg` resumes it",
            state.path().display()
        )
    })?;
    let hello = hello?.ok_or(Closed)?;
    if hello.version != VERSION {
        bail!(
            "the running scheduler is version {}, and this is {VERSION}; \
             end it with `kill {}`, which leaves its jobs running",
            hello.version,
            hello.pid
        );
    }
    Ok((wire, hello))
}
