//! A file that a transfer reads on its own thread.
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

pub(crate) struct Direct<'a>(pub &'a File);

impl AsyncRead for Direct<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Poll::Ready(self.0.read(buffer.initialize_unfilled()).map(|count| buffer.advance(count)))
    }
}
