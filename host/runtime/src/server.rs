//! The daemon's end of the control socket.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Result, anyhow};
use futures::future::join_all;
use schedhost_core::{JobId, Signal, Submission};
use serde::Serialize;
use tokio::{
    net::UnixListener,
    sync::watch,
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    DaemonMode, Records,
    engine::{Engine, Services},
    protocol::{Hello, JobStatus, Reply, Request, Selection, VERSION},
    wire::Wire,
};

/// How long a request waits for machines to reconnect, or to report on their devices.
const MACHINE_CHECK_TIMEOUT: Duration = Duration::from_secs(3);

const SIGNAL_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Server {
    services: Arc<Services>,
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
        services: Arc<Services>,
        daemon_mode: DaemonMode,
        shutdown: CancellationToken,
    ) -> Arc<Self> {
        Arc::new(Self {
            services,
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
                self.call(wire, |engine| engine.configure(*configuration)).await
            }
            Request::Remember(credentials) => {
                self.call_infallible(wire, |engine| engine.add_credentials(credentials)).await
            }
            Request::Submit(submissions, environment) => {
                self.check_devices(&submissions).await;
                self.call(wire, move |engine| engine.submit(submissions, &environment)).await
            }
            Request::Resume(ids, credentials) => {
                self.call(wire, |engine| engine.resume(ids, credentials)).await
            }
            Request::Signal(ids, signal, why) => {
                reply(wire, self.signal(ids, signal, why).await).await
            }
            Request::Machines(wake) => {
                self.call_infallible(wire, move |engine| engine.machines(wake)).await
            }
            Request::Jobs(selection) => reply(wire, self.jobs(selection).await).await,
            Request::History(id) => {
                reply(wire, Some(self.read(move |records| records.history(id)).await)).await
            }
            Request::Watch(ids) => {
                let mut updates = match self.services.call(|engine| engine.watch(ids)).await {
                    Some(Ok(updates)) => updates,
                    other => return reply(wire, other.map(|outcome| outcome.map(drop))).await,
                };
                reply(wire, Some(Ok(()))).await?;
                loop {
                    let update = tokio::select! {
                        update = updates.recv() => update,
                        _ = wire.receive::<()>() => None,
                    };
                    let Some(update) = update else { return Ok(()) };
                    wire.send(&update).await?;
                }
            }
            Request::Quote(specs) => {
                let wanted = specs.clone();
                let quote = match self.services.call(move |engine| engine.quoter(&wanted)).await {
                    Some(Ok(quoter)) => Some(quoter.quote(specs, &self.services.plugins).await),
                    other => other.and_then(Result::err).map(Err),
                };
                reply(wire, quote).await
            }
            Request::Accounts => self.call_infallible(wire, |engine| engine.accounts()).await,
            Request::Down(project) => {
                self.call(wire, move |engine| engine.down(project.as_deref())).await
            }
            Request::Swap(policy) => {
                // The plugin is loaded here, because compiling it would block the engine.
                let plugins = self.services.plugins.clone();
                let wanted = policy.clone();
                match spawn_blocking(move || plugins.load(&wanted)).await? {
                    Ok(code) => {
                        self.call(wire, move |engine| engine.swap(code.kind(), policy)).await
                    }
                    Err(error) => reply::<()>(wire, Some(Err(error))).await,
                }
            }
            Request::Stop => {
                self.call_and_shut_down(wire, |engine| {
                    engine.halt("the scheduler was stopped".into())
                })
                .await
            }
            Request::Yield if self.daemon_mode == DaemonMode::Serving => {
                let refusal = anyhow!(
                    "process {} is serving already; `schedhost stop` ends it",
                    std::process::id()
                );
                reply::<()>(wire, Some(Err(refusal))).await
            }
            Request::Yield => {
                self.call_and_shut_down(wire, |engine| engine.session_credentials()).await
            }
        }
    }

    async fn call<T: Serialize + Sync + Send + 'static>(
        &self,
        wire: &mut Wire,
        call: impl FnOnce(&mut Engine) -> Result<T> + Send + 'static,
    ) -> Result<()> {
        reply(wire, self.services.call(call).await).await
    }

    async fn call_infallible<T: Serialize + Sync + Send + 'static>(
        &self,
        wire: &mut Wire,
        call: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<()> {
        self.call(wire, |engine| Ok(call(engine))).await
    }

    async fn call_and_shut_down<T: Serialize + Sync + Send + 'static>(
        &self,
        wire: &mut Wire,
        last_call: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<()> {
        let answer = self.services.call(last_call).await;
        self.stopped_by_client.fetch_or(answer.is_some(), Ordering::SeqCst);
        self.shutdown.cancel();
        reply(wire, answer.map(Ok)).await
    }

    /// Reads the records away from the engine's thread, which a long listing would block.
    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(Records) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let records = Records(self.services.store.clone());
        spawn_blocking(|| read(records)).await?
    }

    async fn jobs(&self, selection: Selection) -> Option<Result<Vec<JobStatus>>> {
        let mut statuses = match self.read(move |records| records.statuses(&selection)).await {
            Ok(statuses) => statuses,
            Err(error) => return Some(Err(error)),
        };
        let explain = |engine: &mut Engine| {
            for status in &mut statuses {
                status.waiting = engine.why_waiting(status.job.id);
            }
            Ok(statuses)
        };
        self.services.call(explain).await
    }

    /// Signals jobs. A cancellation is stored, so it is sure to be carried out. Any other signal is
    /// not stored, so this waits until the signal has been delivered.
    async fn signal(&self, ids: Vec<JobId>, signal: Signal, why: String) -> Option<Result<()>> {
        self.reconnect(ids.clone()).await;
        self.services.call(move |engine| engine.signal(&ids, signal, &why)).await?;
        if signal.cancels() {
            return Some(Ok(()));
        }
        let delivered = timeout(SIGNAL_TIMEOUT, self.services.signals.wait()).await;
        Some(
            delivered
                .map_err(|_| anyhow!("{signal} has not arrived, as a machine is out of reach")),
        )
    }

    /// Tries once more to reach these jobs' machines, because a cancellation does not wait for a
    /// machine that is down.
    async fn reconnect(&self, ids: Vec<JobId>) {
        let machines = self
            .services
            .call(move |engine| engine.unreachable_machines(&ids))
            .await
            .unwrap_or_default();
        timeout(
            MACHINE_CHECK_TIMEOUT,
            join_all(machines.iter().map(|machine| machine.reconnect())),
        )
        .await
        .ok();
    }

    async fn check_devices(&self, submissions: &[Submission]) {
        if submissions.iter().flat_map(|submission| &submission.specs).any(|spec| spec.wants_gpus())
        {
            let machines =
                self.services.call(|engine| engine.connected_machines()).await.unwrap_or_default();
            timeout(
                MACHINE_CHECK_TIMEOUT,
                join_all(machines.iter().map(|machine| machine.check_devices())),
            )
            .await
            .ok();
        }
    }
}

/// Sends the outcome of a request to the client. `None` means that the engine has exited.
async fn reply<T: Serialize + Sync>(wire: &mut Wire, outcome: Option<Result<T>>) -> Result<()> {
    wire.send(&match outcome {
        Some(Ok(value)) => Reply::Done(value),
        Some(Err(error)) => Reply::Refused(format!("{error:#}")),
        None => Reply::Leaving,
    })
    .await
}
