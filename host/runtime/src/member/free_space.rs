//! Waits for free space when the host's disk is full. The files that are to be downloaded stay safe
//! on their machine meanwhile.

use std::time::Duration;

use schedhost_core::{Attempt, Level, format_duration};
use schedhost_fleet::Error;
use schedhost_snapshot::DiskGuard;
use tokio::time::{Instant, sleep};

use super::MemberRunner;

/// The wait is limited because the member keeps its machine meanwhile, which may cost money.
const FREE_SPACE_TIMEOUT: Duration = Duration::from_secs(3600);
const POLL_PERIOD: Duration = Duration::from_secs(1);

impl MemberRunner {
    /// Runs `step`, and repeats it once there is enough free space if it failed for lack of space.
    /// This gives up when the attempt is cancelled or closed, or after a timeout.
    pub(super) async fn retry_when_disk_has_space<T, F>(
        &self,
        step: impl Fn() -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut since = None;
        let mut pause = POLL_PERIOD;
        loop {
            let (error, needed) = match step().await {
                Err(error @ Error { free_bytes_needed: Some(needed), .. }) => (error, needed),
                outcome => return outcome,
            };
            let since = *since.get_or_insert_with(|| {
                let text = format!(
                    "{error}; {} waits up to {}",
                    self.member,
                    format_duration(FREE_SPACE_TIMEOUT)
                );
                self.note(Level::Warning, text);
                Instant::now()
            });
            // A quota does not show in the free space, so each try also waits longer than the last.
            let earliest = Instant::now() + pause;
            pause *= 2;
            while Instant::now() < earliest
                || DiskGuard::at(self.services.state.path()).take(needed).is_err()
            {
                let is_over =
                    |attempt: Attempt| attempt.cancelled.is_some() || attempt.closed.is_some();
                if since.elapsed() > FREE_SPACE_TIMEOUT || self.load_attempt().is_some_and(is_over)
                {
                    return Err(error);
                }
                sleep(POLL_PERIOD).await;
            }
        }
    }
}
