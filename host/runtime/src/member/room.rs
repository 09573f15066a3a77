//! Waiting out a full disk on the host, while what is to come home stays safe on its machine.

use std::time::Duration;

use schedhost_core::{Attempt, Level, brief};
use schedhost_fleet::Error;
use schedhost_snapshot::DiskGuard;
use tokio::time::{Instant, sleep};

use super::MemberRunner;

/// The member holds its machine meanwhile, which may cost money.
const PATIENCE: Duration = Duration::from_secs(3600);
const GLANCE: Duration = Duration::from_secs(1);

impl MemberRunner {
    /// Repeats `step` when there is the room that it lacked, unless the job is cancelled first.
    pub(super) async fn with_room<T, F>(&self, step: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (mut since, mut pause) = (None, GLANCE);
        loop {
            let (error, needed) = match step().await {
                Err(error @ Error { room_needed: Some(needed), .. }) => (error, needed),
                outcome => return outcome,
            };
            let since = *since.get_or_insert_with(|| {
                let text = format!("{error}; {} waits up to {}", self.member, brief(PATIENCE));
                self.note(Level::Warning, text);
                Instant::now()
            });
            // A quota does not show in what is free, so each try also waits longer than the last.
            let earliest = Instant::now() + pause;
            pause *= 2;
            while Instant::now() < earliest
                || DiskGuard::at(self.services.state.path()).take(needed).is_err()
            {
                let is_over = |it: Attempt| it.cancelled.is_some() || it.closed.is_some();
                if since.elapsed() > PATIENCE || self.attempt_now().is_some_and(is_over) {
                    return Err(error);
                }
                sleep(GLANCE).await;
            }
        }
    }
}
