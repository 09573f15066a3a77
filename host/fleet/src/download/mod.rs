//! Downloads a file or an archive. After a lost connection, it goes on where it was.

mod spool;

use std::{
    fs::{self, File},
    io::{Seek, Write},
    ops::Range,
    path::Path,
    sync::Arc,
    time::Instant,
};

use bytes::Bytes;
use schedhost_protocol::{
    Message, ProtocolError, encode,
    transfer::{self, Downloaded, Prefix, Source},
};
use schedhost_snapshot::DiskGuard;
pub(crate) use spool::Spool;

use crate::{
    Error,
    error::TryError,
    link::Link,
    session::{Call, Session, decode_reply},
};

/// A download starts afresh at most this often because its source changed during an interruption.
pub(crate) const MAX_STARTS: usize = 4;

pub(crate) type OnWritten<'a> = &'a (dyn Fn(Range<u64>) + Sync);

pub(crate) struct Download<'a> {
    link: &'a Link,
    source: &'a Source,
    received_bytes: u64,
    checksum: crc32fast::Hasher,
    current: Option<Try>,
}

/// The part of a download that uses one connection.
struct Try {
    session: Arc<Session>,
    call: Call,
    began: Instant,
    bytes_before: u64,
}

pub(crate) enum Received {
    Bytes(Bytes),
    /// The download is complete, apart from an archive's entries that could not be read.
    End {
        first_problem: Option<Error>,
    },
    /// The source has changed, so the bytes so far are of no use.
    Changed,
}

impl<'a> Download<'a> {
    pub fn new(link: &'a Link, source: &'a Source) -> Self {
        Self { link, source, received_bytes: 0, checksum: crc32fast::Hasher::new(), current: None }
    }

    pub async fn next(&mut self) -> Result<Received, Error> {
        loop {
            match self.try_next().await {
                Ok(received) => return Ok(received),
                Err(TryError::Failed(error)) => return Err(error),
                Err(TryError::Link(_)) => self.current = None,
            }
        }
    }

    async fn try_next(&mut self) -> Result<Received, TryError> {
        let current = match self.current.take() {
            Some(current) => current,
            None => self.request_rest().await?,
        };
        let reply = match current.call.receive::<transfer::Download>().await? {
            Message::Reply(reply) => decode_reply::<transfer::Download>(&reply)?,
            Message::Data(bytes) => {
                self.received_bytes += bytes.len() as u64;
                self.checksum.update(&bytes);
                self.current = Some(current);
                return Ok(Received::Bytes(bytes));
            }
        };
        current.session.record_transfer(self.received_bytes - current.bytes_before, current.began);
        Ok(match reply {
            Downloaded::Complete { first_problem } => {
                Received::End { first_problem: first_problem.map(Into::into) }
            }
            Downloaded::Changed => Received::Changed,
        })
    }

    async fn request_rest(&self) -> Result<Try, TryError> {
        let session = self.link.connection().await.session;
        let received =
            Prefix { length: self.received_bytes, crc32: self.checksum.clone().finalize() };
        let request = transfer::Download { source: self.source.clone(), received };
        let request = encode(&schedhost_protocol::AnyRequest::from(request));
        let call = session.open::<transfer::Download>(request).await?;
        Ok(Try { session, call, began: Instant::now(), bytes_before: self.received_bytes })
    }
}

/// Downloads at most `limit` bytes to a file, and returns the first problem with an archive's
/// entries. A failed download removes the file.
pub(crate) async fn to_file(
    link: &Link,
    source: &Source,
    path: &Path,
    limit: u64,
) -> Result<Option<Error>, Error> {
    to_file_with_progress(link, source, path, limit, &|_| {}).await
}

/// Works like [`to_file`], and gives `on_written` each range of the file once it is written.
pub(crate) async fn to_file_with_progress(
    link: &Link,
    source: &Source,
    path: &Path,
    limit: u64,
    on_written: OnWritten<'_>,
) -> Result<Option<Error>, Error> {
    let written = write_file(link, source, path, limit, on_written).await;
    written.inspect_err(|_| _ = fs::remove_file(path))
}

pub(crate) fn keeps_changing() -> Error {
    Error::on_machine("it keeps changing while it is being downloaded")
}

async fn write_file(
    link: &Link,
    source: &Source,
    path: &Path,
    limit: u64,
    on_written: OnWritten<'_>,
) -> Result<Option<Error>, Error> {
    for _ in 0..MAX_STARTS {
        // Overwriting the last round's result is quicker than allocating new blocks.
        let file = File::options().write(true).create(true).truncate(false).open(path);
        let mut file = file.map_err(Error::at(path))?;
        let mut disk_guard = DiskGuard::at(path.parent().unwrap_or(path));
        let mut download = Download::new(link, source);
        loop {
            match download.next().await? {
                Received::Bytes(_) if download.received_bytes > limit => {
                    return Err(Error::invalid_reply(ProtocolError::TooLong(limit)));
                }
                Received::Bytes(bytes) => {
                    disk_guard.take(bytes.len() as u64)?;
                    // This is synchronous, so that no write can happen after a cancellation.
                    file.write_all(&bytes).map_err(Error::at(path))?;
                    let end = download.received_bytes;
                    on_written(end - bytes.len() as u64..end);
                }
                Received::End { first_problem } => {
                    let end = file.stream_position();
                    end.and_then(|end| file.set_len(end)).map_err(Error::at(path))?;
                    return Ok(first_problem);
                }
                Received::Changed => break,
            }
        }
    }
    Err(keeps_changing())
}
