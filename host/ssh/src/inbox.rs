//! Holds a channel's data until it is read.
//!
//! The data stays in the packets in which it came. One buffer would keep the size of its longest
//! backlog for as long as the connection lasts.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::{
    io::{AsyncRead, ReadBuf},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
};

/// russh grants the server more window as data arrives, whether or not it is read, and stalls the
/// whole connection when one channel's queue is full. A large limit makes such a stall unlikely.
const UNREAD_LIMIT: usize = 32 << 20;
/// A packet counts as at least this long, so that tiny ones are limited too.
const MIN_PACKET_BYTES: usize = 256;

#[derive(Debug)]
struct Packet {
    data: Bytes,
    _room: OwnedSemaphorePermit,
}

/// Reads the packets, and ends once its [`InboxWriter`] has been dropped.
#[derive(Debug)]
pub(crate) struct Inbox {
    packets: mpsc::UnboundedReceiver<Packet>,
    current: Option<Packet>,
}

pub(crate) struct InboxWriter {
    packets: mpsc::UnboundedSender<Packet>,
    room: Arc<Semaphore>,
}

pub(crate) fn inbox() -> (InboxWriter, Inbox) {
    let (sender, packets) = mpsc::unbounded_channel();
    let writer = InboxWriter { packets: sender, room: Arc::new(Semaphore::new(UNREAD_LIMIT)) };
    (writer, Inbox { packets, current: None })
}

impl InboxWriter {
    /// Waits for room. The data is dropped if the inbox has been.
    pub async fn write(&self, data: Bytes) {
        let cost = data.len().clamp(MIN_PACKET_BYTES, UNREAD_LIMIT) as u32;
        if let Ok(room) = self.room.clone().acquire_many_owned(cost).await {
            self.packets.send(Packet { data, _room: room }).ok();
        }
    }
}

impl AsyncRead for Inbox {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            if let Some(packet) = self.current.as_mut().filter(|it| !it.data.is_empty()) {
                let length = packet.data.len().min(buffer.remaining());
                buffer.put_slice(&packet.data.split_to(length));
                return Poll::Ready(Ok(()));
            }
            self.current = None;
            self.current = ready!(self.packets.poll_recv(context));
            if self.current.is_none() {
                return Poll::Ready(Ok(()));
            }
        }
    }
}
