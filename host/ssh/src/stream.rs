//! Presents an SSH channel as a byte stream.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf, client::Msg};
use tokio::{
    io::{AsyncRead, AsyncWrite, BufReader, DuplexStream, ReadBuf, copy_buf, duplex},
    sync::watch,
    time::sleep,
};

use crate::{
    Error,
    inbox::{Inbox, InboxWriter, inbox},
};

const UNSENT_LIMIT: usize = 256 << 10;
/// How long a dropped stream may take to send what was written to it.
const LINGER: Duration = Duration::from_secs(5);

/// A command's stdin and stdout, or a forwarded connection.
///
/// Reading ends when the remote side or the connection closes, and writing then fails. `shutdown`
/// sends end of file, and dropping the stream closes the channel.
///
/// Up to 32 MiB of unread data is buffered. Beyond that, other streams of the same kind (commands
/// or tunnels) may block until this one is read or dropped.
#[derive(Debug)]
pub struct Stream {
    incoming: Inbox,
    outgoing: DuplexStream,
    /// The server's reply to a request. The background task also watches this channel to learn that
    /// the stream has been dropped.
    reply: watch::Receiver<bool>,
}

impl Stream {
    pub(crate) fn new(channel: Channel<Msg>) -> Self {
        let (received, incoming) = inbox();
        let (outgoing, to_send) = duplex(UNSENT_LIMIT);
        let (replied, reply) = watch::channel(false);
        tokio::spawn(async move {
            let (from_server, to_server) = channel.split();
            tokio::select! {
                () = receive(from_server, received, &replied) => {}
                () = async {
                    send(to_send, &to_server).await;
                    replied.closed().await
                } => {}
                () = async {
                    replied.closed().await;
                    sleep(LINGER).await
                } => {}
            }
            let _ = to_server.close().await;
        });
        Self { incoming, outgoing, reply }
    }

    /// Waits for the server's reply to the request that was sent on the channel.
    pub(crate) async fn accepted(&mut self) -> Result<(), Error> {
        self.reply.changed().await.map_err(|_| Error::connection_closed())?;
        let refusal = "the server refuses to run commands; use an account with a shell";
        self.reply.borrow().then_some(()).ok_or_else(|| Error::permanent(refusal))
    }
}

async fn receive(mut from: ChannelReadHalf, to: InboxWriter, replied: &watch::Sender<bool>) {
    let mut to = Some(to);
    while let Some(message) = from.wait().await {
        match message {
            ChannelMsg::Data { data } => {
                if let Some(to) = &to {
                    to.write(data).await;
                }
            }
            ChannelMsg::ExtendedData { data, .. } => {
                tracing::debug!("remote stderr: {:?}", String::from_utf8_lossy(&data));
            }
            ChannelMsg::Eof => to = None,
            ChannelMsg::Success => {
                let _ = replied.send(true);
            }
            ChannelMsg::Failure => {
                let _ = replied.send(false);
            }
            _ => {}
        }
    }
}

async fn send(from: DuplexStream, to: &ChannelWriteHalf<Msg>) {
    let mut from = BufReader::with_capacity(UNSENT_LIMIT, from);
    if copy_buf(&mut from, &mut to.make_writer()).await.is_ok() {
        let _ = to.eof().await;
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.incoming).poll_read(context, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.outgoing).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.outgoing).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.outgoing).poll_shutdown(context)
    }
}
