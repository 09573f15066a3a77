//! Makes requests on whichever connection to a machine is current.

use std::{sync::Arc, time::Duration};

use schedhost_protocol::{
    RawPath, Request,
    command::{BaseEnvironment, Command, Output, Run},
    encode,
    files::{Apply, FileOperation, MeasureFiles, ReadFile},
};
use tokio::sync::watch;

use crate::{Error, error::TryError, facts::Facts, session::Session};

/// The most of a small file, or of a quick command's output, that is read.
pub(crate) const MAX_TEXT_BYTES: usize = 256 << 10;
/// Even a network disk measures this many files well within the request's timeout.
const MAX_MEASURED_PATHS: usize = 2000;

/// A session whose machine has been probed.
#[derive(Clone)]
pub(crate) struct Connection {
    pub session: Arc<Session>,
    pub facts: Arc<Facts>,
}

/// Outlasts a machine's connections. Work that loses one waits for the next, and runs again.
pub(crate) struct Link {
    machine_name: String,
    current: watch::Sender<Option<Connection>>,
}

impl Link {
    pub fn new(machine_name: &str) -> Self {
        Self { machine_name: machine_name.to_owned(), current: watch::Sender::new(None) }
    }

    /// Makes `connection` the current one, which lets waiting work go on.
    pub fn connect(&self, connection: Connection) {
        self.current.send_replace(Some(connection));
    }

    pub fn disconnect(&self) {
        if let Some(connection) = self.current.send_replace(None) {
            connection.session.mark_broken("disconnected");
        }
    }

    /// Returns the current connection without waiting for one.
    pub fn current(&self) -> Option<Connection> {
        self.current.borrow().clone()
    }

    /// Waits for a usable connection.
    pub async fn connection(&self) -> Connection {
        let mut current = self.current.subscribe();
        loop {
            let connection = current.borrow_and_update().clone();
            if let Some(connection) = connection.filter(|it| !it.session.is_broken()) {
                return connection;
            }
            current.changed().await.ok();
        }
    }

    pub async fn facts(&self) -> Arc<Facts> {
        self.connection().await.facts
    }

    /// Repeats `step` on each new connection until it ends without losing the connection.
    pub async fn retry_on_reconnect<T, F>(
        &self,
        step: impl Fn(Arc<Session>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, TryError>>,
    {
        loop {
            match step(self.connection().await.session).await {
                Ok(value) => return Ok(value),
                Err(TryError::Failed(error)) => return Err(error),
                Err(TryError::Link(why)) => {
                    tracing::debug!(machine = self.machine_name, "will try again: {why}")
                }
            }
        }
    }

    pub async fn call<R: Request>(&self, request: R) -> Result<R::Reply, Error> {
        let request = &encode(&request.into());
        let call =
            |session: Arc<Session>| async move { session.call_encoded::<R>(request.clone()).await };
        self.retry_on_reconnect(call).await
    }

    pub async fn apply(&self, operations: impl Into<Vec<FileOperation>>) -> Result<(), Error> {
        self.call(Apply::all(operations.into())).await.map(drop)
    }

    /// Returns the start of a small file, or `None` if there is no such file.
    pub async fn read_text(&self, path: String) -> Result<Option<String>, Error> {
        let request = ReadFile { path: path.into(), offset: 0, length: MAX_TEXT_BYTES as u64 };
        Ok(self.call(request).await?.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// Returns the size of each of these paths that exists.
    pub async fn sizes(&self, paths: Vec<RawPath>) -> Result<Vec<Option<u64>>, Error> {
        let mut sizes = Vec::new();
        for paths in paths.chunks(MAX_MEASURED_PATHS) {
            let count = sizes.len() + paths.len();
            sizes.extend(self.call(MeasureFiles(paths.to_vec())).await?);
            sizes.resize(count, None);
        }
        Ok(sizes)
    }

    pub async fn exists(&self, path: String) -> Result<bool, Error> {
        Ok(self.sizes(vec![path.into()]).await?[0].is_some())
    }
}

/// Returns the request for a command that prints little and ends soon.
pub(crate) fn quick_run(base: BaseEnvironment, command: Command) -> Run {
    Run { base, command, timeout: Duration::from_secs(30), max_output_bytes: MAX_TEXT_BYTES }
}

pub(crate) fn stdout_of(output: &Output) -> String {
    String::from_utf8_lossy(&output.stdout[..output.stdout.len().min(MAX_TEXT_BYTES)]).into_owned()
}
