//! Reuses the memory of large frames. Allocators give a block of that size back to the kernel when
//! it is freed, and getting new pages for each frame would cost more than moving its bytes.

use std::{
    mem::take,
    ops::{Deref, DerefMut},
    sync::Mutex,
};

use bytes::Bytes;

use crate::Frame;

/// Allocators reuse smaller blocks by themselves.
const MIN_REUSED_BYTES: usize = Frame::MAX_BODY_BYTES / 2;
const MAX_SPARE_BUFFERS: usize = 8;

static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// A vector for the body of a frame.
pub struct Buffer(Vec<u8>);

impl Buffer {
    /// Returns an empty buffer with room for at least `bytes`.
    pub fn with_capacity(bytes: usize) -> Self {
        if !(MIN_REUSED_BYTES..=Frame::MAX_BODY_BYTES).contains(&bytes) {
            return Self(Vec::with_capacity(bytes));
        }
        let spare = SPARE.lock().ok().and_then(|mut spare| spare.pop());
        Self(spare.unwrap_or_else(|| Vec::with_capacity(Frame::MAX_BODY_BYTES)))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.0.capacity() == Frame::MAX_BODY_BYTES
            && let Ok(mut spare) = SPARE.lock()
            && spare.len() < MAX_SPARE_BUFFERS
        {
            self.0.clear();
            spare.push(take(&mut self.0));
        }
    }
}

impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        Self::from_owner(buffer)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Deref for Buffer {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}
