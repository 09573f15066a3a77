//! A connection to the control socket, from either end.

use anyhow::{Context, Result};
use futures::StreamExt;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{io::AsyncWriteExt, net::UnixStream};
use tokio_util::codec::{FramedRead, LinesCodec};

/// A connection that carries lines of JSON in both directions.
pub(crate) struct Wire(FramedRead<UnixStream, LinesCodec>);

impl Wire {
    pub fn new(stream: UnixStream) -> Self {
        Self(FramedRead::new(stream, LinesCodec::new()))
    }

    pub async fn send(&mut self, value: &(impl Serialize + Sync)) -> Result<()> {
        self.send_line(serde_json::to_string(value)?).await
    }

    pub async fn send_line(&mut self, line: String) -> Result<()> {
        Ok(self.0.get_mut().write_all((line + "\n").as_bytes()).await?)
    }

    /// Reads the next message. Returns `None` if the other end has disconnected, even in mid-line.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let Some(Ok(line)) = self.0.next().await else { return Ok(None) };
        match serde_json::from_str(&line) {
            Err(error) if error.is_eof() => Ok(None),
            parsed => parsed
                .map(Some)
                .context("the scheduler is from a different build; `schedhost stop` ends it"),
        }
    }
}
