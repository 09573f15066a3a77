//! Lets a request's thread use its stream.

use bytes::Bytes;
use pollster::block_on;
use schedhost_protocol::{Message, Request, Stream, encode};

use crate::failure::Result;

/// The longest message that the agent reads. A data set's manifest may be this large.
const MAX_MESSAGE_BYTES: usize = 1 << 30;

pub struct Call(pub Stream);

impl Call {
    pub fn receive(&self) -> Result<Bytes> {
        let (Message::Data(bytes) | Message::Reply(bytes)) =
            block_on(self.0.receive(MAX_MESSAGE_BYTES))?;
        Ok(bytes)
    }

    pub fn send_bytes(&self, bytes: Bytes) -> Result {
        Ok(block_on(self.0.send_bytes(bytes))?)
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.is_finished()
    }

    /// Carries out a request, and sends its outcome. Nobody is left to tell if that fails.
    pub fn answer<R: Request>(&self, request: R, work: impl FnOnce(R) -> Result<R::Reply>) {
        block_on(self.0.reply(encode(&work(request)))).ok();
    }
}
