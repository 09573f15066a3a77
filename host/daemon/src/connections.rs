//! Serves HTTP on each client's connection, and counts the clients.

use std::{pin::pin, time::Duration};

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::UnixListener,
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::caller::Caller;

/// The pause after a failure to accept, which usually means that no file descriptor is free.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub(crate) struct Connections {
    router: Router,
    count: watch::Sender<usize>,
    tasks: TaskTracker,
    /// Tells each connection to close after its current request.
    finish: CancellationToken,
    /// Tells each connection to close at once.
    abort: CancellationToken,
}

impl Connections {
    pub fn new(router: Router) -> Self {
        Self {
            router,
            count: watch::Sender::new(0),
            tasks: TaskTracker::new(),
            finish: CancellationToken::new(),
            abort: CancellationToken::new(),
        }
    }

    /// Returns the number of open connections, as it changes.
    pub fn count(&self) -> watch::Receiver<usize> {
        self.count.subscribe()
    }

    /// Serves every connection to `listener`. This never returns.
    pub async fn accept(&self, listener: &UnixListener) {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            if let Ok(caller) = Caller::of_peer(&stream) {
                self.serve(stream, caller);
            }
        }
    }

    pub fn serve(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        caller: Caller,
    ) {
        let router = Router::new().fallback_service(self.router.clone()).layer(Extension(caller));
        let connection = http1::Builder::new()
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
        let finish = self.finish.clone();
        let serve = async move {
            let mut connection = pin!(connection);
            if finish.run_until_cancelled(connection.as_mut()).await.is_none() {
                connection.as_mut().graceful_shutdown();
                connection.await.ok();
            }
        };

        let abort = self.abort.clone();
        let count = self.count.clone();
        count.send_modify(|count| *count += 1);
        self.tasks.spawn(async move {
            abort.run_until_cancelled(serve).await;
            count.send_modify(|count| *count -= 1);
        });
    }

    /// Waits up to `grace` for the requests in progress to be answered, and then disconnects.
    pub async fn close(self, grace: Duration) {
        self.tasks.close();
        self.finish.cancel();
        timeout(grace, self.tasks.wait()).await.ok();
        self.abort.cancel();
        self.tasks.wait().await;
    }
}
