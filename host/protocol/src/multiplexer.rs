//! Lets many calls share one connection, with flow control.
//!
//! Two limits apply to what a side sends. The connection's [`Window`] keeps the link's queue short.
//! Each call may also be only so far ahead of its reader, which bounds the receiver's memory.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use bytes::{Bytes, BytesMut};
use tokio::sync::Notify;

use crate::{
    Frame, FrameKind, ProtocolError,
    transfer_budget::{self, Transfer},
    window::{self, MIN_FRAME_BYTES, Window},
};

/// How far a call may be ahead of its reader, beyond what the window has on its way.
const READ_AHEAD_BYTES: usize = 512 << 10;
/// A peer that leaves more than this unread in one call has ignored flow control.
const MAX_UNREAD_BYTES: usize = window::MAX_BYTES + READ_AHEAD_BYTES + 4 * Frame::MAX_BODY_BYTES;
/// Each frame counts this much beyond its body, so that empty frames are limited too.
const FRAME_OVERHEAD_BYTES: usize = 128;

/// One side of a connection. Its owner reads frames from the byte stream and passes them to
/// [`receive`](Self::receive).
#[derive(Clone)]
pub struct Multiplexer(Arc<Shared>);

struct Shared {
    output: Box<dyn Fn(Frame) + Send + Sync>,
    state: Mutex<State>,
    /// Calls queue here for the window, so that each gets its share.
    turn: tokio::sync::Mutex<()>,
    window_changed: Notify,
}

struct State {
    is_closed: bool,
    last_stream: u64,
    streams: HashMap<u64, StreamState>,
    window: Window,
}

struct StreamState {
    changed: Arc<Notify>,
    inbox: VecDeque<Frame>,
    inbox_cost: usize,
    /// The cost of each frame that was sent, and that the peer has not read yet.
    unread: VecDeque<usize>,
    unread_cost: usize,
    /// Whether the peer has replied or cancelled, and so expects nothing more.
    is_finished: bool,
    last_activity: Instant,
    /// This is set once the call has used the window, in either direction.
    transfer: Option<Transfer>,
}

/// What a frame asks of the multiplexer's owner.
pub enum Incoming {
    Call(Stream),
    Notice(Bytes),
}

pub enum Message {
    Data(Bytes),
    Reply(Bytes),
}

impl Multiplexer {
    /// Creates a multiplexer. `output` must write the frames in the order in which it gets them.
    pub fn new(output: impl Fn(Frame) + Send + Sync + 'static) -> Self {
        let streams = HashMap::new();
        let state = State { is_closed: false, last_stream: 0, streams, window: Window::new() };
        Self(Arc::new(Shared {
            output: Box::new(output),
            state: Mutex::new(state),
            turn: tokio::sync::Mutex::new(()),
            window_changed: Notify::new(),
        }))
    }

    /// Opens a call. Its first message must be sent with [`Stream::send_request`].
    pub fn open(&self) -> Stream {
        let mut state = self.state();
        state.last_stream += 1;
        let id = state.last_stream;
        self.add_stream(&mut state, id)
    }

    /// Sends a message that belongs to no call. It must fit in one frame.
    pub fn notify(&self, message: Bytes) {
        self.write(FrameKind::Notice, 0, message);
    }

    /// Handles a frame from the peer. After an error the connection must be closed.
    pub fn receive(&self, frame: Frame) -> Result<Option<Incoming>, ProtocolError> {
        match frame.kind {
            FrameKind::Notice => return Ok(Some(Incoming::Notice(frame.body))),
            FrameKind::Open => return self.accept(frame).map(|call| Some(Incoming::Call(call))),
            FrameKind::Arrived => {
                let offered = usize::try_from(frame.stream).unwrap_or(usize::MAX);
                let limit = offered.min(transfer_budget::share());
                self.state().window.record_arrival(Instant::now(), limit);
                self.0.window_changed.notify_one();
            }
            FrameKind::Part | FrameKind::End => {
                self.write(FrameKind::Arrived, transfer_budget::share() as u64, Bytes::new());
                self.deliver(frame)?;
            }
            FrameKind::Final | FrameKind::Close | FrameKind::Read => self.deliver(frame)?,
        }
        Ok(None)
    }

    /// Ends all calls, because the connection has ended.
    pub fn close(&self) {
        let mut state = self.state();
        state.is_closed = true;
        for stream in state.streams.values_mut() {
            stream.is_finished = true;
            stream.changed.notify_one();
        }
        self.0.window_changed.notify_one();
    }

    pub fn has_calls(&self) -> bool {
        !self.state().streams.is_empty()
    }

    fn accept(&self, frame: Frame) -> Result<Stream, ProtocolError> {
        let mut state = self.state();
        if state.streams.contains_key(&frame.stream) {
            return Err(ProtocolError::Violation("a call was opened twice"));
        }
        let stream = self.add_stream(&mut state, frame.stream);
        drop(state);
        if !frame.body.is_empty() {
            self.deliver(frame)?;
        }
        Ok(stream)
    }

    fn add_stream(&self, state: &mut State, id: u64) -> Stream {
        let changed = Arc::new(Notify::new());
        let stream = StreamState {
            changed: changed.clone(),
            inbox: VecDeque::new(),
            inbox_cost: 0,
            unread: VecDeque::new(),
            unread_cost: 0,
            is_finished: state.is_closed,
            last_activity: Instant::now(),
            transfer: None,
        };
        state.streams.insert(id, stream);
        Stream { multiplexer: self.clone(), id, changed }
    }

    fn deliver(&self, frame: Frame) -> Result<(), ProtocolError> {
        let mut state = self.state();
        // Frames may still be on their way when a call is cancelled.
        let Some(stream) = state.streams.get_mut(&frame.stream) else { return Ok(()) };
        stream.last_activity = Instant::now();
        stream.is_finished |= matches!(frame.kind, FrameKind::Final | FrameKind::Close);
        if matches!(frame.kind, FrameKind::Part | FrameKind::End) {
            stream.transfer.get_or_insert_with(Transfer::begin);
        }
        match frame.kind {
            FrameKind::Read => stream.unread_cost -= stream.unread.pop_front().unwrap_or(0),
            FrameKind::Close => {
                stream.inbox.clear();
                stream.inbox_cost = 0;
            }
            _ => {
                stream.inbox_cost += cost(&frame.body);
                stream.inbox.push_back(frame);
            }
        }
        if stream.inbox_cost > MAX_UNREAD_BYTES {
            return Err(ProtocolError::Violation("it ignored flow control"));
        }
        let changed = stream.changed.clone();
        drop(state);
        changed.notify_one();
        Ok(())
    }

    fn write(&self, kind: FrameKind, stream: u64, body: Bytes) {
        (self.0.output)(Frame { kind, stream, body });
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One side of a call. Dropping it before the reply cancels the call. It may do only one of sending
/// and receiving at a time.
pub struct Stream {
    multiplexer: Multiplexer,
    id: u64,
    changed: Arc<Notify>,
}

impl Stream {
    pub async fn send_request(&self, request: Bytes) -> Result<(), ProtocolError> {
        if request.len() <= MIN_FRAME_BYTES {
            self.multiplexer.write(FrameKind::Open, self.id, request);
            return Ok(());
        }
        self.multiplexer.write(FrameKind::Open, self.id, Bytes::new());
        self.send(request).await
    }

    /// Sends a message, which the peer receives whole.
    pub async fn send(&self, message: Bytes) -> Result<(), ProtocolError> {
        let rest = self.send_leading_frames(FrameKind::Part, message).await?;
        self.send_frame(FrameKind::End, rest).await
    }

    /// Sends bytes that the peer may receive as several messages, which spares it a copy.
    pub async fn send_bytes(&self, bytes: Bytes) -> Result<(), ProtocolError> {
        let rest = self.send_leading_frames(FrameKind::End, bytes).await?;
        self.send_frame(FrameKind::End, rest).await
    }

    /// Ends the call. A short reply does not wait for the window.
    pub async fn reply(&self, reply: Bytes) -> Result<(), ProtocolError> {
        let mut rest = self.send_leading_frames(FrameKind::Part, reply).await?;
        if rest.len() > MIN_FRAME_BYTES {
            self.send_frame(FrameKind::Part, std::mem::take(&mut rest)).await?;
        }
        self.with_state(|stream, _| stream.is_finished = true);
        self.multiplexer.write(FrameKind::Final, self.id, rest);
        Ok(())
    }

    /// Waits for the next message, which may have at most `limit` bytes.
    pub async fn receive(&self, limit: usize) -> Result<Message, ProtocolError> {
        let mut parts = BytesMut::new();
        loop {
            let Frame { kind, mut body, .. } = self.next_frame().await?;
            if parts.len() + body.len() > limit {
                return Err(ProtocolError::TooLong(limit as u64));
            }
            if kind == FrameKind::Part {
                parts.extend_from_slice(&body);
                continue;
            }
            if !parts.is_empty() {
                parts.extend_from_slice(&body);
                body = parts.freeze();
            }
            let is_reply = kind == FrameKind::Final;
            return Ok(if is_reply { Message::Reply(body) } else { Message::Data(body) });
        }
    }

    /// Returns whether the peer has replied or cancelled, or the connection has ended.
    pub fn is_finished(&self) -> bool {
        self.with_state(|stream, _| stream.is_finished)
    }

    /// Returns when the peer last sent or read anything in this call.
    pub fn last_activity(&self) -> Instant {
        self.with_state(|stream, _| stream.last_activity)
    }

    /// Sends `bytes` in frames of this kind, and returns the rest once that fits in one frame.
    async fn send_leading_frames(
        &self,
        kind: FrameKind,
        mut bytes: Bytes,
    ) -> Result<Bytes, ProtocolError> {
        loop {
            let frame_bytes = self.multiplexer.state().window.frame_bytes();
            if bytes.len() <= frame_bytes {
                return Ok(bytes);
            }
            self.send_frame(kind, bytes.split_to(frame_bytes)).await?;
        }
    }

    async fn send_frame(&self, kind: FrameKind, body: Bytes) -> Result<(), ProtocolError> {
        let is_too_far_ahead = |stream: &mut StreamState, window: &mut Window| {
            !stream.is_finished && stream.unread_cost >= window.size() + READ_AHEAD_BYTES
        };
        while self.with_state(is_too_far_ahead) {
            self.changed.notified().await;
        }
        let shared = &self.multiplexer.0;
        let _turn = shared.turn.lock().await;
        while self.with_state(|stream, window| !stream.is_finished && !window.has_room()) {
            shared.window_changed.notified().await;
        }
        self.with_state(|stream, window| {
            if stream.is_finished {
                return Err(ProtocolError::Closed);
            }
            stream.transfer.get_or_insert_with(Transfer::begin);
            stream.unread.push_back(cost(&body));
            stream.unread_cost += cost(&body);
            window.record_sent(cost(&body), Instant::now());
            Ok(())
        })?;
        self.multiplexer.write(kind, self.id, body);
        Ok(())
    }

    async fn next_frame(&self) -> Result<Frame, ProtocolError> {
        loop {
            let (frame, is_finished) = self.with_state(|stream, _| {
                let frame = stream.inbox.pop_front();
                stream.inbox_cost -= frame.as_ref().map_or(0, |frame| cost(&frame.body));
                (frame, stream.is_finished)
            });
            match frame {
                Some(frame) => {
                    if matches!(frame.kind, FrameKind::Part | FrameKind::End) && !is_finished {
                        self.multiplexer.write(FrameKind::Read, self.id, Bytes::new());
                    }
                    return Ok(frame);
                }
                None if is_finished => return Err(ProtocolError::Closed),
                None => self.changed.notified().await,
            }
        }
    }

    fn with_state<T>(&self, work: impl FnOnce(&mut StreamState, &mut Window) -> T) -> T {
        let State { streams, window, .. } = &mut *self.multiplexer.state();
        work(streams.get_mut(&self.id).expect("a stream has a state until it is dropped"), window)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let stream = self.multiplexer.state().streams.remove(&self.id);
        if stream.is_some_and(|stream| !stream.is_finished) {
            self.multiplexer.write(FrameKind::Close, self.id, Bytes::new());
        }
    }
}

fn cost(body: &[u8]) -> usize {
    body.len() + FRAME_OVERHEAD_BYTES
}
