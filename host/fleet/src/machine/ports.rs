//! Finds free ports on a machine for the members of a gang.

use std::{
    ops::Range,
    sync::atomic::{AtomicU32, Ordering},
};

use itertools::Itertools;

use crate::{Error, link::Link, session::Lane};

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
        let sockets = link.run(Lane::Quick, "cat /proc/net/tcp /proc/net/tcp6 || :").await?;
        let taken = sockets.lines().filter_map(local_port).collect_vec();
        let candidates = std::iter::repeat_with(|| self.advance()).take(PORTS.len());
        let free = candidates.filter(|port| !taken.contains(port));
        Ok(free.take(count).map(|port| port as u16).collect())
    }

    fn advance(&self) -> u32 {
        PORTS.start + self.cursor.fetch_add(1, Ordering::Relaxed) % PORTS.len() as u32
    }
}

/// Reads the local port from a line of `/proc/net/tcp`.
fn local_port(line: &str) -> Option<u32> {
    let address = line.split_whitespace().nth(1)?;
    u32::from_str_radix(address.rsplit(':').next()?, 16).ok()
}
