//! The daemon's end of the control socket.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Result, anyhow};
use schedhost_store::Store;
use serde::Serialize;
use tokio::{
    net::UnixListener,
    sync::watch,
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    DaemonMode, JobWatcher, Records,
    engine::{EngineError, EngineHandle, QuoteInputs},
    price_quote::Quoter,
    protocol::{Hello, JobStatus, Reply, Request, Selection, VERSION},
    wire::Wire,
};

pub(crate) struct Server {
    engine: EngineHandle,
    store: Store,
    daemon_mode: DaemonMode,
    pub clients: watch::Sender<usize>,
    connections: TaskTracker,
    shutdown: CancellationToken,
    disconnect: CancellationToken,
    /// Whether a client has stopped the daemon or taken over from it, in which case unfinished jobs
    /// need no new daemon.
    stopped_by_client: AtomicBool,
}

impl Server {
    pub fn new(
        engine: EngineHandle,
        store: Store,
        daemon_mode: DaemonMode,
        shutdown: CancellationToken,
    ) -> Arc<Self> {
        Arc::new(Self {
            engine,
            store,
            daemon_mode,
            shutdown,
            clients: watch::Sender::new(0),
            connections: TaskTracker::new(),
            disconnect: CancellationToken::new(),
            stopped_by_client: AtomicBool::new(false),
        })
    }

    pub async fn accept(self: Arc<Self>, listener: &UnixListener) {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            if stream
                .peer_cred()
                .is_ok_and(|peer| [rustix::process::geteuid().as_raw(), 0].contains(&peer.uid()))
            {
                let server = self.clone();
                self.clients.send_modify(|count| *count += 1);
                self.connections.spawn(async move {
                    server
                        .disconnect
                        .run_until_cancelled(server.serve_connection(Wire::new(stream)))
                        .await;
                    server.clients.send_modify(|count| *count -= 1);
                });
            }
        }
    }

    /// Waits up to `grace` for the requests in progress to be answered, then disconnects.
    pub async fn close(&self, grace: Duration) {
        self.connections.close();
        timeout(grace, self.connections.wait()).await.ok();
        self.disconnect.cancel();
        self.connections.wait().await;
    }

    pub fn was_stopped_by_client(&self) -> bool {
        self.stopped_by_client.load(Ordering::SeqCst)
    }

    async fn serve_connection(&self, mut wire: Wire) -> Result<()> {
        wire.send(&Hello { version: VERSION.into(), pid: std::process::id() }).await?;
        let Some(request) = wire.receive().await? else { return Ok(()) };
        let wire = &mut wire;
        match request {
            Request::Attend => {
                self.shutdown.run_until_cancelled(wire.receive::<()>()).await;
                Ok(())
            }
            Request::Configure(configuration) => {
                reply(wire, self.engine.configure(*configuration).await).await
            }
            Request::Remember(credentials) => {
                reply(wire, self.engine.add_credentials(credentials).await).await
            }
            Request::Submit(submissions, environment) => {
                reply(wire, self.engine.submit(submissions, environment).await).await
            }
            Request::Resume(ids, credentials) => {
                reply(wire, self.engine.resume(ids, credentials).await).await
            }
            Request::Signal(ids, signal, why) => {
                reply(wire, self.engine.signal(ids, signal, why).await).await
            }
            Request::Machines(true) => reply(wire, self.engine.connect_machines().await).await,
            Request::Machines(false) => reply(wire, self.engine.machines().await).await,
            Request::Jobs(selection) => reply(wire, self.jobs(selection).await).await,
            Request::History(id) => {
                reply(wire, self.read(move |records| records.history(id)).await).await
            }
            Request::Watch(ids) => {
                let mut watcher = JobWatcher::new(self.store.clone(), self.engine.commits(), ids);
                reply(wire, Ok(())).await?;
                loop {
                    let updates = tokio::select! {
                        updates = watcher.next_updates() => updates?,
                        _ = wire.receive::<()>() => None,
                    };
                    let Some(updates) = updates else { return Ok(()) };
                    for update in updates {
                        wire.send(&update).await?;
                    }
                }
            }
            Request::Quote(specs) => {
                let quote = async {
                    let QuoteInputs { clouds, policy, accounts } =
                        self.engine.quote_inputs(&specs).await?;
                    let quoter = Quoter { clouds, policy, accounts };
                    Ok(quoter.quote(specs, self.engine.plugins()).await?)
                };
                reply(wire, quote.await).await
            }
            Request::Accounts => reply(wire, self.engine.accounts().await).await,
            Request::Down(project) => reply(wire, self.engine.down(project).await).await,
            Request::Swap(policy) => reply(wire, self.engine.swap_policy(policy).await).await,
            Request::Stop => {
                let answer = self.engine.halt("the scheduler was stopped".into()).await;
                self.reply_and_shut_down(wire, answer).await
            }
            Request::Yield if self.daemon_mode == DaemonMode::Serving => {
                let refusal = anyhow!(
                    "process {} is serving already; `schedhost stop` ends it",
                    std::process::id()
                );
                reply::<()>(wire, Err(refusal.into())).await
            }
            Request::Yield => {
                self.reply_and_shut_down(wire, self.engine.session_credentials().await).await
            }
        }
    }

    async fn reply_and_shut_down<T: Serialize + Sync>(
        &self,
        wire: &mut Wire,
        answer: Result<T, EngineError>,
    ) -> Result<()> {
        self.stopped_by_client.fetch_or(answer.is_ok(), Ordering::SeqCst);
        self.shutdown.cancel();
        reply(wire, answer).await
    }

    /// Reads the records away from the engine's thread, which a long listing would block.
    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(Records) -> Result<T> + Send + 'static,
    ) -> Result<T, EngineError> {
        let records = Records(self.store.clone());
        Ok(spawn_blocking(|| read(records)).await.map_err(anyhow::Error::from)??)
    }

    async fn jobs(&self, selection: Selection) -> Result<Vec<JobStatus>, EngineError> {
        let mut statuses = self.read(move |records| records.statuses(&selection)).await?;
        let ids = statuses.iter().map(|status| status.job.id).collect();
        let reasons = self.engine.why_waiting(ids).await?;
        for (status, reason) in statuses.iter_mut().zip(reasons) {
            status.waiting = reason;
        }
        Ok(statuses)
    }
}

/// Sends the outcome of a request to the client.
async fn reply<T: Serialize + Sync>(
    wire: &mut Wire,
    outcome: Result<T, EngineError>,
) -> Result<()> {
    wire.send(&match outcome {
        Ok(value) => Reply::Done(value),
        Err(EngineError::Stopped) => Reply::Leaving,
        Err(error) => Reply::Refused(error.to_string()),
    })
    .await
}
