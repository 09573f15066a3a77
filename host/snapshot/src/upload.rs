//! The stream in which a client uploads a snapshot to a blob store.
//!
//! The stream is a series of frames, each a kind byte, a length and that many bytes. A file is sent
//! while it is read and scanned, so the frame that follows its chunks says whether to keep it.

use std::{
    ffi::OsString,
    io::{self, Read, Write},
};

use serde::{Deserialize, Serialize};

use crate::{cache::Cache, error::Error};

/// The limit on one frame. The summary of a project with the most files allowed fits within it.
const MAX_FRAME_BYTES: u32 = 512 << 20;

const CHUNK: u8 = b'c';
const KEEP: u8 = b'k';
const DISCARD: u8 = b'd';
const SUMMARY: u8 = b's';

pub enum Frame {
    /// The next bytes of the current file.
    Chunk(Vec<u8>),
    /// The current file is complete, and is part of the snapshot.
    Keep,
    /// The current file turned out to hold a secret.
    Discard,
    /// The last frame.
    Summary(Summary),
}

/// Everything about a capture apart from its files' contents.
#[derive(Serialize, Deserialize)]
pub struct Summary {
    /// The project's path on the client, under which `cache` is kept.
    pub project: OsString,
    pub manifest: Vec<u8>,
    pub cache: Cache,
    /// Each path that was left out, with the rule that excluded it.
    pub excluded: Vec<(OsString, String)>,
}

/// Writes frames. As a [`Write`], it sends chunks of the current file.
pub struct UploadWriter<W>(pub W);

impl<W: Write> UploadWriter<W> {
    pub fn keep_file(&mut self) -> Result<(), Error> {
        self.frame(KEEP, &[]).map_err(Error::Send)
    }

    pub fn discard_file(&mut self) -> Result<(), Error> {
        self.frame(DISCARD, &[]).map_err(Error::Send)
    }

    pub fn finish(mut self, summary: &Summary) -> Result<(), Error> {
        let bytes = postcard::to_allocvec(summary).expect("plain data encodes into memory");
        self.frame(SUMMARY, &bytes).and_then(|()| self.0.flush()).map_err(Error::Send)
    }

    fn frame(&mut self, kind: u8, bytes: &[u8]) -> io::Result<()> {
        let length = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        self.0.write_all(&[kind])?;
        self.0.write_all(&length.to_le_bytes())?;
        self.0.write_all(bytes)
    }
}

impl<W: Write> Write for UploadWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.frame(CHUNK, bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

pub fn read_frame(input: &mut impl Read) -> Result<Frame, Error> {
    let mut read = || -> io::Result<Frame> {
        let mut header = [0; 5];
        input.read_exact(&mut header)?;
        let [kind, length @ ..] = header;
        let length = u32::from_le_bytes(length);
        if length > MAX_FRAME_BYTES {
            return Err(io::Error::other("a frame is too long"));
        }
        let mut bytes = vec![0; length as usize];
        input.read_exact(&mut bytes)?;
        match kind {
            CHUNK => Ok(Frame::Chunk(bytes)),
            KEEP => Ok(Frame::Keep),
            DISCARD => Ok(Frame::Discard),
            SUMMARY => postcard::from_bytes(&bytes).map(Frame::Summary).map_err(io::Error::other),
            _ => Err(io::Error::other("a frame is of an unknown kind")),
        }
    };
    read().map_err(Error::Upload)
}
