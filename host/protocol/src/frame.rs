//! Defines the frames that a connection carries.

use bytes::Bytes;

use crate::ProtocolError;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FrameKind {
    /// Begins a call. Its body is the request, or is empty if the request follows in parts.
    Open,
    /// Carries a part of a message, of which more follows.
    Part,
    /// Carries the last part of a message.
    End,
    /// Carries the last part of the reply, and so ends the call.
    Final,
    /// Cancels a call.
    Close,
    /// Says that the oldest unacknowledged `Part` or `End` of any call has arrived. In place of a
    /// call's id, it carries the largest window that its sender allows.
    Arrived,
    /// Says that the oldest unread `Part` or `End` of this call has been read.
    Read,
    /// Carries a whole message that belongs to no call.
    Notice,
}

impl FrameKind {
    const ALL: [Self; 8] = [
        Self::Open,
        Self::Part,
        Self::End,
        Self::Final,
        Self::Close,
        Self::Arrived,
        Self::Read,
        Self::Notice,
    ];
}

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub kind: FrameKind,
    pub stream: u64,
    pub body: Bytes,
}

impl Frame {
    pub const MAX_BODY_BYTES: usize = 256 << 10;

    pub fn header(&self) -> [u8; Header::BYTES] {
        let mut header = [0; Header::BYTES];
        header[0] = self.kind as u8;
        header[1..9].copy_from_slice(&self.stream.to_le_bytes());
        header[9..].copy_from_slice(&(self.body.len() as u32).to_le_bytes());
        header
    }
}

/// The start of a frame, whose body has yet to be read.
pub struct Header {
    kind: FrameKind,
    stream: u64,
    pub body_bytes: usize,
}

impl Header {
    pub const BYTES: usize = 13;

    pub fn parse(bytes: [u8; Self::BYTES]) -> Result<Self, ProtocolError> {
        let [kind, stream @ .., a, b, c, d] = bytes;
        let kind = FrameKind::ALL.get(usize::from(kind));
        let kind = *kind.ok_or(ProtocolError::Violation("a frame is of no known kind"))?;
        let body_bytes = u32::from_le_bytes([a, b, c, d]) as usize;
        if body_bytes > Frame::MAX_BODY_BYTES {
            return Err(ProtocolError::Violation("a frame is too long"));
        }
        Ok(Self { kind, stream: u64::from_le_bytes(stream), body_bytes })
    }

    pub fn with_body(self, body: Bytes) -> Frame {
        Frame { kind: self.kind, stream: self.stream, body }
    }
}
