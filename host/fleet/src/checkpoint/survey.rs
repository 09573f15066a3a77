//! Describes a checkpoint on its machine at one moment.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use itertools::Itertools;
use schedhost_core::Timestamp;

use super::listing::{Listing, parse_time};

pub(super) struct Survey {
    pub listing: Listing,
    /// The files that are open for writing.
    pub open: BTreeSet<PathBuf>,
    /// The checkpoint's path with no link in it.
    pub real_path: PathBuf,
    /// When the member's last process ended, if all have, on the machine's clock.
    pub ended: Option<Duration>,
    pub free_bytes: Option<u64>,
    machine_time: Option<Duration>,
    host_time: Timestamp,
}

/// How the files are kept from changing while they are downloaded.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Snapshot {
    /// Hard links cost nothing, and protect files from being replaced or deleted.
    Links,
    /// Only a second copy protects files from being overwritten.
    Copies,
}

impl Survey {
    /// Reads what `facts` and `list` in `sh/checkpoint.sh` print.
    pub fn parse(facts: &[&[u8]], entries: &[u8]) -> Option<Self> {
        let &[real_path, open, machine_time, ended, disks] = facts else { return None };
        let path = |bytes| Path::new(OsStr::from_bytes(bytes));
        let real_path = path(real_path);
        let open = open.split(|&byte| byte == b'\n').filter_map(|line| {
            Some(path(line.strip_prefix(b">")?).strip_prefix(real_path).ok()?.to_owned())
        });
        let host_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Some(Self {
            listing: Listing::parse(entries)?,
            open: open.collect(),
            real_path: real_path.to_owned(),
            ended: String::from_utf8_lossy(ended).lines().filter_map(parse_time).max(),
            free_bytes: String::from_utf8_lossy(disks).lines().filter_map(free_bytes).min(),
            machine_time: parse_time(&String::from_utf8_lossy(machine_time)),
            host_time: Timestamp(0) + host_time,
        })
    }

    /// Converts a time on the machine's clock, so that times from several machines compare.
    pub fn on_host_clock(&self, time: Duration) -> Timestamp {
        self.host_time.before(self.machine_time.unwrap_or(time).saturating_sub(time))
    }

    /// Returns whether a snapshot would leave the job enough disk space for its next save.
    pub fn has_room_for_snapshot(&self) -> bool {
        self.free_bytes.is_some_and(|free| free / 2 > self.listing.bytes())
    }
}

/// Reads a line of `df -Pk`, in which the free space comes just before the percentage.
fn free_bytes(line: &str) -> Option<u64> {
    let (free, _) = line.split_whitespace().tuple_windows().find(|(_, it)| it.ends_with('%'))?;
    Some(free.parse::<u64>().ok()?.saturating_mul(1024))
}
