//! Shares one budget among all the transfers of this process, so that its memory does not grow with
//! the number of its connections.

use std::sync::atomic::{AtomicUsize, Ordering};

/// This many bytes on their way fill a link of 2 Gbit/s with a round trip of 100 ms.
const TOTAL_BYTES: usize = 24 << 20;
/// Stalled transfers keep their shares, and must not bring the others to a halt.
const MIN_SHARE_BYTES: usize = 256 << 10;

static TRANSFER_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Counts a call as a transfer until this is dropped.
pub(crate) struct Transfer(());

impl Transfer {
    pub fn begin() -> Self {
        TRANSFER_COUNT.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        TRANSFER_COUNT.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Returns the largest window that a connection may have now, in either direction.
pub(crate) fn share() -> usize {
    (TOTAL_BYTES / TRANSFER_COUNT.load(Ordering::Relaxed).max(1)).max(MIN_SHARE_BYTES)
}
