//! Describes a checkpoint on its machine at one moment.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use schedhost_core::Timestamp;
use schedhost_protocol::checkpoint;

use super::listing::Listing;
use crate::Error;

pub(super) struct Survey {
    pub listing: Listing,
    /// The files that are open for writing.
    pub open: BTreeSet<PathBuf>,
    /// The checkpoint's path with no link in it.
    pub real_path: PathBuf,
    /// When the member's last process ended, if all have, on the machine's clock.
    pub ended: Option<Duration>,
    pub free_bytes: Option<u64>,
    pub machine_time: Duration,
    host_time: Timestamp,
}

impl Survey {
    /// Checks and converts a survey that has just arrived.
    pub fn new(survey: checkpoint::Survey) -> Result<Self, Error> {
        let checkpoint::Survey { entries, open, real_path, now, ended, free_bytes } = survey;
        Ok(Self {
            listing: Listing::from_machine(entries)?,
            open: open.into_iter().map(|path| path.0).collect(),
            real_path: real_path.0,
            ended,
            free_bytes,
            machine_time: now,
            host_time: Timestamp(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        })
    }

    /// Converts a time on the machine's clock, so that times from several machines compare.
    pub fn on_host_clock(&self, time: Duration) -> Timestamp {
        self.host_time.before(self.machine_time.saturating_sub(time))
    }

    /// Returns whether a snapshot would leave the job enough disk space for its next save.
    pub fn has_room_for_snapshot(&self) -> bool {
        self.free_bytes.is_some_and(|free| free / 2 > self.listing.bytes())
    }
}
