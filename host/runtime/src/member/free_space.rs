//! Waits for free space when the host's disk is full. The files that are to be downloaded stay safe
//! on their machine meanwhile.

use std::time::Duration;

use schedhost_core::format_duration;
use schedhost_fleet::{Error, ErrorKind};
use tokio::time::{Instant, sleep};

use super::{files::HostFiles, record::MemberRecord, reporter::Reporter};

/// The wait is limited because the member keeps its machine meanwhile, which may cost money.
const FREE_SPACE_TIMEOUT: Duration = Duration::from_secs(3600);
const POLL_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct FreeSpace {
    record: MemberRecord,
    files: HostFiles,
    reporter: Reporter,
}

impl FreeSpace {
    pub fn new(record: MemberRecord, files: HostFiles, reporter: Reporter) -> Self {
        Self { record, files, reporter }
    }

    /// Runs `step`, and repeats it once there is enough free space if it failed for lack of space.
    /// This gives up when the attempt is cancelled or closed, or after a timeout.
    pub async fn retry<T, F>(&self, step: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut deadline = None;
        let mut pause = POLL_PERIOD;
        loop {
            let error = match step().await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let &ErrorKind::HostDiskFull { needed } = error.kind() else { return Err(error) };
            if deadline.is_none() {
                let limit = format_duration(FREE_SPACE_TIMEOUT);
                self.reporter.warn(format!("{error}; {} waits up to {limit}", self.record));
            }
            let deadline = *deadline.get_or_insert(Instant::now() + FREE_SPACE_TIMEOUT);
            // A quota does not show in the free space, so each try also waits longer than the last.
            let earliest = Instant::now() + pause;
            pause *= 2;
            while Instant::now() < earliest || !self.has_room_for(needed) {
                if Instant::now() > deadline || self.record.is_cancelled_or_closed() {
                    return Err(error);
                }
                sleep(POLL_PERIOD).await;
            }
        }
    }

    /// Waits until the disk has room for `bytes`, and gives up as [`retry`](Self::retry) does.
    pub async fn wait_for(&self, bytes: u64) -> Result<(), Error> {
        self.retry(|| async { Ok(self.files.disk_guard().take(bytes)?) }).await
    }

    fn has_room_for(&self, bytes: u64) -> bool {
        self.files.disk_guard().take(bytes).is_ok()
    }
}
