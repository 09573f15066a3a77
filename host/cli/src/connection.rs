//! Reaches a state folder's API without starting a scheduler. Requests go to the daemon if one is
//! running, and otherwise to an [`OfflineServer`] in this process.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use schedhost_api::{Client, ClientError, Request};
use schedhost_daemon::{Address, OfflineServer};
use tokio::time::sleep;

const LONG_ATTEMPT: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_millis(20);
/// How long another process may hold the state folder's lock without answering.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Connection {
    address: Address,
    /// The connection to the daemon that answered last time.
    daemon: Option<Client>,
}

impl Connection {
    pub fn new(address: &Address) -> Self {
        Self { address: address.clone(), daemon: None }
    }

    pub async fn call<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        self.with_client(async |client| Ok(client.call(request).await?)).await
    }

    /// Runs `work`, and runs it again if its server goes away. Without a daemon, reading the jobs'
    /// records locks the state folder until `work` ends, so such work must not wait for the user.
    pub async fn with_client<T>(
        &mut self,
        mut work: impl AsyncFnMut(&mut Client) -> Result<T>,
    ) -> Result<T> {
        let mut waiting_since = Instant::now();
        loop {
            let attempt_began = Instant::now();
            if self.daemon.is_none() {
                self.daemon = self.address.connect().await.ok();
            }
            let outcome = match &mut self.daemon {
                Some(client) => work(client).await,
                None => {
                    let (server, mut client) = OfflineServer::start(&self.address).await?;
                    let outcome = work(&mut client).await;
                    server.close().await;
                    outcome
                }
            };
            let Err(error) = &outcome else { return outcome };
            // Work that failed may have left a response half read.
            self.daemon = None;
            if !is_closed(error) {
                return outcome;
            }
            // A long attempt had a server, so it is no sign that the state folder is stuck.
            if attempt_began.elapsed() > LONG_ATTEMPT {
                waiting_since = Instant::now();
            }
            wait_before_retry(&self.address, waiting_since).await?;
        }
    }
}

/// Returns whether a request failed only because its daemon has gone, so that it can be repeated.
pub fn is_closed(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(ClientError::Closed))
}

/// Sleeps before another attempt to reach the daemon. Fails once the lock timeout has passed.
pub async fn wait_before_retry(address: &Address, began: Instant) -> Result<()> {
    ensure!(
        began.elapsed() < LOCK_TIMEOUT,
        "another process holds {} and does not answer; \
         if the folder is shared, it may be on another machine",
        address.path().display()
    );
    sleep(RETRY_DELAY).await;
    Ok(())
}
