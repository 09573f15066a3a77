//! Copies a process's output from a pipe to its log.
//!
//! A job gets pipes and not the files, because `echo >/dev/stderr` would truncate a file.

use std::{
    fs::File,
    io::{self, ErrorKind, PipeReader, Read, Write},
    path::PathBuf,
};

use schedhost_protocol::Mask;

use super::record::GAP;
use crate::files::basic;

/// A pipe is read this many times in a row at most, so that a flood delays nothing else.
const MAX_READS: usize = 16;
const READ_BYTES: usize = 64 << 10;

pub struct Log {
    /// This is `None` once every writer has closed the pipe.
    pub pipe: Option<PipeReader>,
    path: PathBuf,
    /// The file is created with its first bytes, since many logs stay empty.
    file: Option<File>,
    mask: Mask,
    /// The end of the output so far, if it may be the beginning of a secret.
    held_back: Vec<u8>,
}

impl Log {
    pub fn new(pipe: PipeReader, path: PathBuf, mask: Mask) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&pipe, true)?;
        Ok(Self { pipe: Some(pipe), path, file: None, mask, held_back: Vec::new() })
    }

    /// Copies what the pipe holds, and returns whether the log has grown.
    pub fn copy(&mut self, buffer: &mut Vec<u8>) -> bool {
        buffer.resize(READ_BYTES, 0);
        let mut has_grown = false;
        for _ in 0..MAX_READS {
            let Some(pipe) = &mut self.pipe else { break };
            let count = match pipe.read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                outcome => outcome.unwrap_or(0),
            };
            if count == 0 {
                self.pipe = None;
            }
            has_grown |= self.append(&buffer[..count]);
        }
        has_grown
    }

    fn append(&mut self, bytes: &[u8]) -> bool {
        self.held_back.extend_from_slice(bytes);
        let mut piece = self.held_back.clone();
        self.mask.piece(&mut piece, self.pipe.is_none());
        self.held_back.drain(..piece.len());
        // A full disk costs part of the log, and not the job.
        if !piece.is_empty() && self.write(&piece).is_err() {
            basic::touch(&self.path.with_file_name(GAP)).ok();
        }
        !piece.is_empty()
    }

    fn write(&mut self, piece: &[u8]) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(basic::without_links().create(true).append(true).open(&self.path)?),
        };
        file.write_all(piece)
    }
}
