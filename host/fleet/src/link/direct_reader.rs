//! Lets a transfer read a file on its own thread.
//!
//! Each piece is a short copy from the kernel's cache. tokio's file would copy it twice and
//! wake another thread.

use std::{
    fs::File,
    io::{self, Read},
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, ReadBuf};

pub(crate) struct DirectReader<'a>(pub &'a File);

impl AsyncRead for DirectReader<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let count = self.0.read(buffer.initialize_unfilled())?;
        buffer.advance(count);
        Poll::Ready(Ok(()))
    }
}
