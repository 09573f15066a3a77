//! Keeps a copy of a download's bytes on the host's disk, so that a later scheduler can go on with it.
//!
//! The copy is never synced, and the files on the machine may have changed since. So the machine
//! checks it before it is used.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Write},
    path::{Path, PathBuf},
};

use schedhost_snapshot::DiskGuard;
use tokio::io::{AsyncReadExt, Take};

use super::{Download, Received};
use crate::{Error, error::blocking};

const READ_BYTES: usize = 256 << 10;

/// The file that holds what has arrived of one download.
pub(crate) struct Spool {
    path: PathBuf,
    /// This is `None` once the file could not grow. The download then goes on without a copy.
    writer: Option<File>,
    disk_guard: DiskGuard,
    /// The bytes from the earlier download that have yet to be yielded.
    earlier: Take<tokio::fs::File>,
    /// What has come from the machine, and follows `earlier`.
    held: Option<Received>,
}

impl Spool {
    /// Makes `download`, which must not have begun, skip the bytes that the file has. The caller
    /// removes the file when it has no more use for it. The file never grows beyond `max_bytes`.
    pub async fn open(
        path: &Path,
        max_bytes: u64,
        download: &mut Download<'_>,
    ) -> Result<Self, Error> {
        let owned = path.to_owned();
        let (writer, length, checksum) =
            blocking(move || open_and_checksum(&owned).map_err(Error::at(&owned))).await?;
        let reader = tokio::fs::File::open(path).await.map_err(Error::at(path))?;
        download.received_bytes = length;
        download.checksum = checksum;
        Ok(Self {
            path: path.to_owned(),
            writer: Some(writer),
            disk_guard: DiskGuard::at(path).within(max_bytes.saturating_sub(length)),
            earlier: reader.take(length),
            held: None,
        })
    }

    /// Works like [`Download::next`], but begins with the bytes that `download` skips.
    pub async fn next(&mut self, download: &mut Download<'_>) -> Result<Received, Error> {
        let received = match self.held.take() {
            Some(held) => held,
            None => self.fetch(download).await?,
        };
        if self.earlier.limit() == 0 || matches!(received, Received::Changed) {
            return Ok(received);
        }
        self.held = Some(received);
        let mut bytes = Vec::with_capacity(READ_BYTES);
        match self.earlier.read_buf(&mut bytes).await.map_err(Error::at(&self.path))? {
            0 => Err(Error::at(&self.path)(io::ErrorKind::UnexpectedEof.into())),
            _ => Ok(Received::Bytes(bytes.into())),
        }
    }

    /// Skips the empty messages that the machine sends while it checks the earlier bytes.
    async fn fetch(&mut self, download: &mut Download<'_>) -> Result<Received, Error> {
        loop {
            match download.next().await? {
                Received::Bytes(bytes) if bytes.is_empty() => {}
                Received::Bytes(bytes) => {
                    self.append(&bytes);
                    return Ok(Received::Bytes(bytes));
                }
                last => return Ok(last),
            }
        }
    }

    /// This is synchronous, so that no write can happen after a cancellation.
    fn append(&mut self, bytes: &[u8]) {
        let Some(writer) = &mut self.writer else { return };
        let has_room = self.disk_guard.take(bytes.len() as u64).is_ok();
        if !has_room || writer.write_all(bytes).is_err() {
            self.writer = None;
            fs::remove_file(&self.path).ok();
        }
    }
}

/// Opens the file for appending, and returns it with its length and its checksum.
fn open_and_checksum(path: &Path) -> io::Result<(File, u64, crc32fast::Hasher)> {
    let file = File::options().read(true).append(true).create(true).open(path)?;
    let mut reader = BufReader::with_capacity(READ_BYTES, file);
    let mut length = 0;
    let mut checksum = crc32fast::Hasher::new();
    while let bytes @ [_, ..] = reader.fill_buf()? {
        let count = bytes.len();
        checksum.update(bytes);
        length += count as u64;
        reader.consume(count);
    }
    Ok((reader.into_inner(), length, checksum))
}
