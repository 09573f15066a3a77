//! Manages one connection to a machine's agent.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use bytes::{BufMut, Bytes};
use schedhost_protocol::{
    Buffer, Event, Failure, Frame, Header, Incoming, Message, Multiplexer, Notice, ProtocolError,
    Request, Stream, decode, encode,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter},
    sync::{mpsc, watch},
    time::sleep,
};

use crate::{
    Error,
    error::TryError,
    transport::{Duplex, Transport},
};

/// The smallest transfer whose rate says something about the connection.
const MIN_MEASURED_BYTES: u64 = 1 << 20;
/// Flow control keeps the queue of frames far shorter, unless the agent sends without reading.
const MAX_QUEUED_FRAMES: usize = 100_000;

pub(crate) struct Session {
    transport: Arc<Transport>,
    multiplexer: Multiplexer,
    /// The reason why the session became unusable, once it has.
    broken: Arc<watch::Sender<Option<String>>>,
    /// The fastest recent transfer, in bytes a second.
    best_rate: AtomicU64,
}

/// The frames that wait to be written.
pub(crate) struct Outbox(mpsc::Receiver<Frame>);

impl Session {
    /// Creates a session, which does nothing until [`run`](Self::run) is awaited.
    pub fn new(transport: impl Into<Arc<Transport>>) -> (Self, Outbox) {
        let transport = transport.into();
        let (frames, outbox) = mpsc::channel(MAX_QUEUED_FRAMES);
        let broken = Arc::new(watch::Sender::new(None));
        let on_overflow = broken.clone();
        let multiplexer = Multiplexer::new(move |frame| {
            if frames.try_send(frame).is_err() {
                record_reason(&on_overflow, "its agent has stopped reading");
            }
        });
        (Self { transport, multiplexer, broken, best_rate: AtomicU64::new(0) }, Outbox(outbox))
    }

    /// Moves frames until the session is unusable, and returns the reason.
    pub async fn run(
        &self,
        agent: impl Duplex,
        outbox: Outbox,
        on_event: impl Fn(Event),
    ) -> String {
        let (input, output) = tokio::io::split(agent);
        let Err(why) = tokio::select! {
            failed = self.read_frames(input, on_event) => failed,
            failed = write_frames(output, outbox) => failed,
            why = self.broken() => Err(why),
        };
        self.mark_broken(&why);
        why
    }

    /// Connects to a port on the machine's loopback interface.
    pub async fn tunnel(&self, port: u16) -> Result<Box<dyn Duplex>, String> {
        self.transport.tunnel(port).await
    }

    pub async fn call<R: Request>(&self, request: R) -> Result<R::Reply, TryError> {
        self.call_encoded::<R>(encode(&request.into())).await
    }

    pub async fn call_encoded<R: Request>(&self, request: Bytes) -> Result<R::Reply, TryError> {
        self.open::<R>(request).await?.reply::<R>().await
    }

    /// Sends an encoded request of the type `R`, for which further messages follow.
    pub async fn open<R: Request>(&self, request: Bytes) -> Result<Call, TryError> {
        let stream = self.multiplexer.open();
        let call = Call { stream, timeout: R::TIMEOUT, broken: self.broken.clone() };
        call.guard(call.stream.send_request(request)).await?;
        Ok(call)
    }

    pub fn notify(&self, notice: &Notice) {
        self.multiplexer.notify(encode(notice));
    }

    pub fn has_calls(&self) -> bool {
        self.multiplexer.has_calls()
    }

    /// Returns the best rate of a large transfer since the last call, in megabits a second.
    pub fn take_best_rate(&self) -> Option<f64> {
        let rate = self.best_rate.swap(0, Ordering::Relaxed);
        (rate > 0).then_some(rate as f64 * 8e-6)
    }

    pub fn record_transfer(&self, bytes: u64, began: Instant) {
        if bytes >= MIN_MEASURED_BYTES {
            let rate = bytes as f64 / began.elapsed().as_secs_f64();
            self.best_rate.fetch_max(rate as u64, Ordering::Relaxed);
        }
    }

    pub fn is_broken(&self) -> bool {
        self.broken.borrow().is_some()
    }

    /// Ends the session and all calls on it.
    pub fn mark_broken(&self, why: &str) {
        record_reason(&self.broken, why);
        self.multiplexer.close();
    }

    async fn broken(&self) -> String {
        let mut broken = self.broken.subscribe();
        broken.wait_for(Option::is_some).await.ok().and_then(|why| why.clone()).unwrap_or_default()
    }

    async fn read_frames(
        &self,
        mut input: impl AsyncRead + Unpin,
        on_event: impl Fn(Event),
    ) -> Result<Infallible, String> {
        loop {
            let handled = self.handle(read_frame(&mut input).await?, &on_event);
            handled.map_err(|error| format!("its agent misbehaved: {error}"))?;
        }
    }

    fn handle(&self, frame: Frame, on_event: &impl Fn(Event)) -> Result<(), ProtocolError> {
        match self.multiplexer.receive(frame)? {
            Some(Incoming::Notice(event)) => on_event(decode(&event)?),
            Some(Incoming::Call(_)) => return Err(ProtocolError::Violation("it made a request")),
            None => {}
        }
        Ok(())
    }
}

/// A request whose reply has yet to come. Dropping it cancels the request.
pub(crate) struct Call {
    stream: Stream,
    timeout: Duration,
    broken: Arc<watch::Sender<Option<String>>>,
}

impl Call {
    /// Sends a message, and returns false if the agent has replied or is gone.
    pub async fn send(&self, message: Bytes) -> Result<bool, TryError> {
        self.guard(async { Ok(self.stream.send(message).await.is_ok()) }).await
    }

    pub async fn receive<R: Request>(&self) -> Result<Message, TryError> {
        self.guard(self.stream.receive(R::MAX_REPLY_BYTES)).await
    }

    pub async fn reply<R: Request>(&self) -> Result<R::Reply, TryError> {
        match self.receive::<R>().await? {
            Message::Reply(reply) => Ok(decode_reply::<R>(&reply)?),
            Message::Data(_) => {
                Err(Error::invalid_reply("it sent data in place of a reply").into())
            }
        }
    }

    /// Awaits a step of the call. A call that stalls or is dropped by the agent ends the session.
    async fn guard<T>(
        &self,
        step: impl Future<Output = Result<T, ProtocolError>>,
    ) -> Result<T, TryError> {
        let began = Instant::now();
        let stall = async {
            let idle = || self.stream.last_activity().max(began).elapsed();
            while let Some(left) = self.timeout.checked_sub(idle()) {
                sleep(left).await;
            }
        };
        let error = tokio::select! {
            biased;
            outcome = step => match outcome {
                Ok(value) => return Ok(value),
                Err(closed @ ProtocolError::Closed) => TryError::link(closed),
                Err(error) => Error::invalid_reply(error).into(),
            },
            () = stall => TryError::stalled(self.timeout),
        };
        if let TryError::Link(why) = &error {
            record_reason(&self.broken, why);
        }
        Err(error)
    }
}

pub(crate) fn decode_reply<R: Request>(reply: &[u8]) -> Result<R::Reply, Error> {
    Ok(decode::<Result<R::Reply, Failure>>(reply).map_err(Error::invalid_reply)??)
}

fn record_reason(broken: &watch::Sender<Option<String>>, why: &str) {
    broken.send_modify(|known| *known = known.take().or_else(|| Some(why.to_owned())));
}

async fn read_frame(input: &mut (impl AsyncRead + Unpin)) -> Result<Frame, String> {
    let closed = || ProtocolError::Closed.to_string();
    let mut header = [0; Header::BYTES];
    input.read_exact(&mut header).await.map_err(|_| closed())?;
    let header = Header::parse(header).map_err(|error| format!("its agent misbehaved: {error}"))?;
    let mut body = Buffer::with_capacity(header.body_bytes);
    let mut room = (&mut *body).limit(header.body_bytes);
    while room.has_remaining_mut() {
        if input.read_buf(&mut room).await.unwrap_or(0) == 0 {
            return Err(closed());
        }
    }
    Ok(header.with_body(body.into()))
}

async fn write_frames(
    output: impl AsyncWrite + Unpin,
    Outbox(mut frames): Outbox,
) -> Result<Infallible, String> {
    let mut output = BufWriter::new(output);
    let closed = |_| ProtocolError::Closed.to_string();
    while let Some(frame) = frames.recv().await {
        output.write_all(&frame.header()).await.map_err(closed)?;
        output.write_all(&frame.body).await.map_err(closed)?;
        if frames.is_empty() {
            output.flush().await.map_err(closed)?;
        }
    }
    Err(ProtocolError::Closed.to_string())
}

#[cfg(test)]
mod tests {
    use schedhost_protocol::{
        FrameKind,
        checkpoint::{Entries, Entry, ListCheckpoint},
        member::FileKind,
        process::ProcessStatus,
    };
    use schedhost_test_support::fuzz::{self, assert_sanitized};

    use super::*;

    fn bytes_of(frames: &[(FrameKind, u64, Bytes)]) -> Vec<u8> {
        let bytes = |(kind, stream, body): &(_, _, Bytes)| {
            let frame = Frame { kind: *kind, stream: *stream, body: body.clone() };
            [&frame.header()[..], body].concat()
        };
        frames.iter().flat_map(bytes).collect()
    }

    /// Makes one call to an agent that sends `input` and then hangs up.
    fn call_with(
        runtime: &tokio::runtime::Runtime,
        input: &[u8],
    ) -> (Result<Entries, TryError>, String) {
        let (session, outbox) = Session::new(Transport::Local);
        let agent = tokio::io::join(std::io::Cursor::new(input.to_vec()), tokio::io::sink());
        let call = session.call(ListCheckpoint("path".into()));
        runtime.block_on(async { tokio::join!(biased; call, session.run(agent, outbox, drop)) })
    }

    #[test]
    fn fuzz_agents() {
        let entry = Entry {
            path: "a".into(),
            kind: FileKind::File,
            size: 1,
            inode: 2,
            born: None,
            modified: Duration::from_secs(3),
        };
        let reply = encode(&Ok::<_, Failure>(Entries(vec![entry])));
        let status = ProcessStatus { mark: Some(7), code: Some(1), ..ProcessStatus::default() };
        let event = encode(&Event::Status { watch: 1, status, uptime: Duration::from_secs(9) });
        let sample = bytes_of(&[
            (FrameKind::Notice, 0, event),
            (FrameKind::Arrived, 0, Bytes::new()),
            (FrameKind::Read, 1, Bytes::new()),
            (FrameKind::Part, 1, reply.slice(..3)),
            (FrameKind::Final, 1, reply.slice(3..)),
        ]);
        let failure = encode(&Err::<(), _>(Failure::new("it \u{1b}[2J broke")));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        fuzz::run(5000, &[sample, bytes_of(&[(FrameKind::Final, 1, failure)])], |input| {
            let (reply, why) = call_with(&runtime, input);
            assert_sanitized(&why, 200);
            if let Err(TryError::Failed(error)) = &reply {
                assert_sanitized(&error.to_string(), 4096);
            }
            !matches!(reply, Err(TryError::Link(_)))
        });
    }

    #[tokio::test]
    async fn an_agent_that_ignores_flow_control_is_cut_off() {
        let (session, outbox) = Session::new(Transport::Local);
        let _unread = session.open::<ListCheckpoint>(Bytes::from_static(b"x")).await.unwrap();
        let frame = (FrameKind::End, 1, Bytes::from(vec![0; Frame::MAX_BODY_BYTES]));
        let flood = std::io::Cursor::new(bytes_of(&vec![frame; 64]));
        let why = session.run(tokio::io::join(flood, tokio::io::sink()), outbox, drop).await;
        assert!(why.contains("ignored flow control"), "{why}");
    }
}
