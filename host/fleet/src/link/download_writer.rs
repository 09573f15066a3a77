//! Writes a download from a machine to a file on the host.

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

/// Writes a script's output, up to `limit` bytes, to a file. A failed download removes the file.
pub(crate) async fn download_to_file(
    session: &Session,
    script: &str,
    path: &Path,
    limit: u64,
) -> Result<(), TryError> {
    // Overwriting the last round's result is quicker than allocating new blocks.
    let file = File::options().write(true).create(true).truncate(false).open(path);
    let file = file.map_err(Error::at(path))?;
    let disk_guard = DiskGuard::at(path.parent().unwrap_or(path));
    let mut writer = DownloadWriter { file, path, disk_guard, write_error: None };
    let copied = session.copy(Lane::Transfer, script, Sink { writer: &mut writer, limit }).await;
    let DownloadWriter { mut file, write_error, .. } = writer;
    if let Err(error) = copied {
        fs::remove_file(path).ok();
        return Err(write_error.map_or(error, TryError::Failed));
    }
    Ok(file.stream_position().and_then(|end| file.set_len(end)).map_err(Error::at(path))?)
}

/// Writes on the transfer's own thread, so that no write can happen after the transfer is dropped.
struct DownloadWriter<'a> {
    file: File,
    path: &'a Path,
    disk_guard: DiskGuard,
    /// The reason why a write failed, with the details that an `io::Error` would lose.
    write_error: Option<Error>,
}

impl DownloadWriter<'_> {
    fn store(&mut self, bytes: &[u8]) -> Result<usize, Error> {
        self.disk_guard.take(bytes.len() as u64)?;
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
        Poll::Ready(match stored {
            Ok(count) => Ok(count),
            Err(error) => {
                let message = error.to_string();
                self.write_error = Some(error);
                Err(io::Error::other(message))
            }
        })
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
