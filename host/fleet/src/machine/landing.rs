//! A file on the host that a machine fills.

use std::{
    fs::{self, File},
    io::{self, Seek, Write},
    path::Path,
    pin::Pin,
    task::{Context, Poll},
};

use schedhost_snapshot::DiskGuard;
use tokio::io::AsyncWrite;

use crate::{
    Error,
    error::TryError,
    session::{Lane, Session},
    shell::Sink,
};

/// Writes a script's output, up to `limit` bytes, to a file, of which a failure leaves nothing.
pub(crate) async fn land(
    session: &Session,
    script: &str,
    path: &Path,
    limit: u64,
) -> Result<(), TryError> {
    // Writing over the last round's result is quicker than taking new blocks.
    let file = File::options().write(true).create(true).truncate(false).open(path);
    let (file, room) =
        (file.map_err(Error::at(path))?, DiskGuard::at(path.parent().unwrap_or(path)));
    let mut landing = DownloadWriter { file, path, room, refusal: None };
    let copied = session.copy(Lane::Transfer, script, Sink { writer: &mut landing, limit }).await;
    let DownloadWriter { mut file, refusal, .. } = landing;
    if let Err(setback) = copied {
        fs::remove_file(path).ok();
        return Err(refusal.map_or(setback, TryError::Failed));
    }
    Ok(file.stream_position().and_then(|end| file.set_len(end)).map_err(Error::at(path))?)
}

/// It writes on the transfer's own thread, so that no write can land after that was dropped.
struct DownloadWriter<'a> {
    file: File,
    path: &'a Path,
    room: DiskGuard,
    /// Why a write failed, which an `io::Error` would not carry.
    refusal: Option<Error>,
}

impl DownloadWriter<'_> {
    fn store(&mut self, bytes: &[u8]) -> Result<usize, Error> {
        self.room.take(bytes.len() as u64)?;
        self.file.write_all(bytes).map(|()| bytes.len()).map_err(Error::at(self.path))
    }
}

impl AsyncWrite for DownloadWriter<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let stored = self.store(bytes);
        Poll::Ready(stored.map_err(|why| io::Error::other(self.refusal.insert(why).to_string())))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
