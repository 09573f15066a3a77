//! Finds free ports on a machine for the members of a gang.

use std::{
    collections::HashSet,
    ops::Range,
    sync::atomic::{AtomicU32, Ordering},
};

use schedhost_protocol::machine::ListBoundPorts;

use crate::{Error, link::Link};

/// The ports for members, which lie below the range that Linux uses for outgoing connections.
const PORTS: Range<u32> = 20000..32000;

/// Hands out ports in turn, so that a member does not get one that another has yet to bind.
pub(super) struct PortAllocator {
    cursor: AtomicU32,
}

impl PortAllocator {
    pub fn new() -> Self {
        Self { cursor: AtomicU32::new(fastrand::u32(..)) }
    }

    /// Returns up to `count` ports that no socket on the machine uses.
    pub async fn allocate(&self, link: &Link, count: usize) -> Result<Vec<u16>, Error> {
        let taken: HashSet<u32> =
            link.call(ListBoundPorts).await?.into_iter().map(Into::into).collect();
        let candidates = std::iter::repeat_with(|| self.advance()).take(PORTS.len());
        let free = candidates.filter(|port| !taken.contains(port));
        Ok(free.take(count).map(|port| port as u16).collect())
    }

    fn advance(&self) -> u32 {
        PORTS.start + self.cursor.fetch_add(1, Ordering::Relaxed) % PORTS.len() as u32
    }
}
