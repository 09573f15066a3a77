//! Runs commands on whichever connection to a machine is current.

mod direct_reader;
mod download_writer;

use std::{
    fs::File,
    io::{Seek, SeekFrom},
    path::Path,
    sync::Arc,
};

use direct_reader::DirectReader;
use download_writer::download_to_file;
use tokio::sync::watch;

use crate::{
    Error,
    error::TryError,
    facts::Facts,
    quote::sh,
    session::{Lane, Session},
};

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

    /// Runs a script, and returns its output as text.
    pub async fn run(&self, lane: Lane, script: &str) -> Result<String, Error> {
        let output = self.run_for_bytes(lane, script).await?;
        Ok(String::from_utf8_lossy(&output).into_owned())
    }

    pub async fn run_for_bytes(&self, lane: Lane, script: &str) -> Result<Vec<u8>, Error> {
        self.retry_on_reconnect(|session| async move { session.run(lane, script).await }).await
    }

    pub async fn feed_bytes(&self, script: &str, bytes: &[u8]) -> Result<(), Error> {
        self.retry_on_reconnect(|session| async move {
            session.feed(script, bytes, bytes.len() as u64).await
        })
        .await
    }

    /// Feeds a script `length` bytes of a file, from `offset`. The script is made for each try.
    pub async fn feed_file(
        &self,
        script: &(impl Fn() -> String + Sync),
        path: &Path,
        offset: u64,
        length: u64,
    ) -> Result<(), Error> {
        self.retry_on_reconnect(|session| async move {
            let mut file = File::open(path).map_err(Error::at(path))?;
            file.seek(SeekFrom::Start(offset)).map_err(Error::at(path))?;
            session.feed(&script(), DirectReader(&file), length).await
        })
        .await
    }

    /// Replaces the file `remote` atomically.
    pub async fn upload(&self, path: &Path, remote: &str) -> Result<(), Error> {
        let length = tokio::fs::metadata(path).await.map_err(Error::at(path))?.len();
        self.feed_file(&|| sh!("save {} {}", remote, length), path, 0, length).await
    }

    /// Writes a script's output, up to `limit` bytes, to a file.
    pub async fn download(&self, script: &str, path: &Path, limit: u64) -> Result<(), Error> {
        self.retry_on_reconnect(|session| async move {
            download_to_file(&session, script, path, limit).await
        })
        .await
    }
}
