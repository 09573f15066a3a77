//! A command's connection to a scheduler, which lasts while daemons come and go.

use std::{pin::pin, time::Duration};

use anyhow::Result;
use schedhost_api::{
    Client, ClientError, Configuration, Request, Selection, SessionCredentials, Submitter, Updates,
    requests::{AddCredentials, Configure, Detail, Watch},
    views::JobView,
};
use schedhost_core::JobId;
use schedhost_daemon::{Address, Daemon, ShutdownOutcome, is_disk_full};
use schedhost_runtime::current_environment;
use schedhost_ssh::Question;
use tokio::time::{sleep, timeout};

use crate::{
    attachment::{Attachment, DaemonLocation, attach},
    output::terminal::warn,
};

/// The process that made the last daemon stop gets this much of a head start on taking the lock.
const REATTACH_DELAY: Duration = Duration::from_millis(100);
const FREE_SPACE_POLL: Duration = Duration::from_secs(1);

pub struct Session {
    pub address: Address,
    location: DaemonLocation,
    /// The connection to the daemon. One to this process's own daemon is made when it is needed.
    client: Option<Client>,
    own_daemon: Option<Daemon>,
    /// The credentials that are sent to each daemon that this session connects to.
    credentials: SessionCredentials,
}

impl Session {
    pub async fn open(
        address: &Address,
        location: DaemonLocation,
        mut credentials: SessionCredentials,
    ) -> Result<Self> {
        credentials.environments.push(current_environment().into());
        let address = address.clone();
        let mut session = Self { address, location, client: None, own_daemon: None, credentials };
        session.attach().await?;
        Ok(session)
    }

    async fn attach(&mut self) -> Result<()> {
        self.client = None;
        match attach(&self.address, self.location, &self.credentials).await? {
            Attachment::Other(client) => self.client = Some(client),
            Attachment::Own(daemon) => self.own_daemon = Some(daemon),
        }
        Ok(())
    }

    /// Attaches to the next daemon, after the connection to the last one was lost.
    pub async fn reattach(&mut self) -> Result<()> {
        self.stop_own_daemon().await?;
        sleep(REATTACH_DELAY).await;
        self.attach().await
    }

    /// Sends a request to the daemon, and repeats it to the next daemon if the connection closes.
    pub async fn call<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        self.with_client(async |client| client.call(request).await).await
    }

    async fn with_client<T>(
        &mut self,
        work: impl AsyncFn(&mut Client) -> Result<T, ClientError>,
    ) -> Result<T> {
        loop {
            let attempt = async {
                let client = match self.client.take() {
                    Some(client) => client,
                    None => self.address.connect().await?,
                };
                work(self.client.insert(client)).await
            };
            match attempt.await {
                Err(ClientError::Closed) => self.reattach().await?,
                outcome => return Ok(outcome?),
            }
        }
    }

    /// Starts an event stream, on a connection of its own.
    pub async fn watch(&mut self, request: &Watch) -> Result<Updates> {
        let address = self.address.clone();
        self.with_client(async |_| address.connect().await?.watch(request).await).await
    }

    pub async fn configure(&mut self, configuration: &Configuration) -> Result<()> {
        for warning in self.call(&Configure(configuration.clone())).await? {
            warn(warning);
        }
        Ok(())
    }

    /// Returns these jobs, oldest first. `ids` must not be empty.
    pub async fn jobs(&mut self, ids: impl IntoIterator<Item = JobId>) -> Result<Vec<JobView>> {
        let selection = Selection::of(ids);
        let list = async |client: &mut Client| client.all_jobs(&selection, Detail::Summary).await;
        Ok(self.with_client(list).await?.jobs)
    }

    /// Adds this terminal's environment to the session credentials, and returns them. A scheduler
    /// uses the environment for those of `jobs` that have none.
    pub fn offer_environment(&mut self, jobs: Vec<JobId>) -> SessionCredentials {
        let environment = current_environment().into();
        self.credentials.submitters.push(Submitter { jobs, environment });
        self.credentials.clone()
    }

    /// Gives the daemon the user's answer to a login question, or has it try the login again.
    pub async fn answer(&mut self, question: Question, answer: Option<String>) -> Result<()> {
        if let Some(answer) = answer {
            self.credentials.answers.insert(question, answer);
        }
        self.call(&AddCredentials(self.credentials.clone())).await
    }

    /// Waits until this process's own daemon stops, by itself or when `stop_requested` completes.
    /// A daemon that a full disk has halted is restarted when there is free space.
    pub async fn serve(mut self, stop_requested: impl Future<Output = ()>) -> Result<()> {
        self.client = None;
        let mut stop_requested = pin!(stop_requested);
        while let Some(mut daemon) = self.own_daemon.take() {
            let mut outcome = tokio::select! {
                outcome = daemon.shutdown_outcome() => outcome.map(drop),
                () = &mut stop_requested => {
                    daemon.request_shutdown();
                    return daemon.shutdown_outcome().await.map(drop);
                }
            };
            if let Err(error) = &outcome
                && is_disk_full(error)
            {
                warn(error);
            }
            while outcome.as_ref().is_err_and(is_disk_full) {
                if timeout(FREE_SPACE_POLL, &mut stop_requested).await.is_ok() {
                    return Ok(());
                }
                outcome = self.attach().await;
            }
            outcome?;
        }
        Ok(())
    }

    /// Runs `work`, then closes the session even if the work failed, so that jobs are not left
    /// without a scheduler.
    pub async fn close_after<T>(
        mut self,
        work: impl AsyncFnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let outcome = work(&mut self).await;
        self.close().await.and(outcome)
    }

    pub async fn close(mut self) -> Result<()> {
        self.hand_over().await
    }

    /// Stops this process's own daemon, if it has one. A background daemon takes over any jobs that
    /// are left.
    pub async fn hand_over(&mut self) -> Result<()> {
        if let Some(ShutdownOutcome::Unfinished(credentials)) = self.stop_own_daemon().await? {
            attach(&self.address, DaemonLocation::Spawned, &credentials).await?;
        }
        Ok(())
    }

    async fn stop_own_daemon(&mut self) -> Result<Option<ShutdownOutcome>> {
        let Some(mut daemon) = self.own_daemon.take() else { return Ok(None) };
        daemon.request_shutdown();
        daemon.shutdown_outcome().await.map(Some)
    }
}
