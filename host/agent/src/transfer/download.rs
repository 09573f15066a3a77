//! Sends a file or an archive to the host.
//!
//! To go on with an interrupted download, the same bytes are produced again. Those that the host has
//! are only checked against its checksum.

use std::io::{self, ErrorKind, Read, Write};

use schedhost_protocol::{
    Buffer, Frame,
    transfer::{Download, Downloaded, Prefix, Source},
};

use super::archive;
use crate::{
    call::Call,
    failure::{Context, Result},
    files::basic,
};

pub fn send(Download { source, received }: &Download, call: &Call) -> Result<Downloaded> {
    let mut output = Output::new(call, *received);
    let outcome = match source {
        Source::File(path) => {
            let file = basic::open(path).cannot("read", &path.0)?;
            output.send_all(file).map(|()| None).cannot("read", &path.0)
        }
        Source::Archive { folder, entries } => {
            archive::write(folder, entries, &mut output).cannot("send", &folder.0)
        }
    };
    let flushed = output.flush();
    if output.has_changed || (outcome.is_ok() && output.to_skip > 0) {
        return Ok(Downloaded::Changed);
    }
    flushed.cannot("send", "a download")?;
    Ok(Downloaded::Complete { first_problem: outcome? })
}

struct Output<'a> {
    call: &'a Call,
    buffer: Buffer,
    to_skip: u64,
    skipped_crc32: crc32fast::Hasher,
    expected_crc32: u32,
    has_changed: bool,
}

impl<'a> Output<'a> {
    fn new(call: &'a Call, received: Prefix) -> Self {
        Self {
            call,
            buffer: Buffer::with_capacity(Frame::MAX_BODY_BYTES),
            to_skip: received.length,
            skipped_crc32: crc32fast::Hasher::new(),
            expected_crc32: received.crc32,
            has_changed: false,
        }
    }

    /// Reads straight into the frames, which spares a large file one copy.
    fn send_all(&mut self, mut file: impl Read) -> io::Result<()> {
        loop {
            if (&mut file).take(Frame::MAX_BODY_BYTES as u64).read_to_end(&mut self.buffer)? == 0 {
                return Ok(());
            }
            self.flush()?;
        }
    }
}

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(Frame::MAX_BODY_BYTES - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..count]);
        if self.buffer.len() == Frame::MAX_BODY_BYTES {
            self.flush()?;
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        let next = Buffer::with_capacity(Frame::MAX_BODY_BYTES);
        let mut bytes = bytes::Bytes::from(std::mem::replace(&mut self.buffer, next));
        if self.to_skip > 0 {
            let skipped = bytes.split_to((bytes.len() as u64).min(self.to_skip) as usize);
            self.skipped_crc32.update(&skipped);
            self.to_skip -= skipped.len() as u64;
            self.has_changed =
                self.to_skip == 0 && self.skipped_crc32.clone().finalize() != self.expected_crc32;
            // An empty message shows the host that the download has not stalled.
        }
        if self.has_changed {
            return Err(ErrorKind::InvalidData.into());
        }
        self.call.send_bytes(bytes).map_err(io::Error::other)
    }
}
