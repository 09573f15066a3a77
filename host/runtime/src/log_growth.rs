//! Tells the daemon's clients which logs have grown. This bypasses the engine's thread, so that a
//! line of output never waits for a flush of the store.

use std::{
    collections::BTreeSet,
    mem::take,
    sync::{Arc, Weak},
};

use indexmap::IndexMap;
use parking_lot::Mutex;
use schedhost_api::views::LogView;
use schedhost_core::JobId;
use tokio::sync::Notify;

/// Passes the new size of a log to those who watch its job. Cloning it is cheap.
#[derive(Clone, Default)]
pub struct LogGrowth(Arc<Mutex<Vec<Weak<LogSubscription>>>>);

/// Collects the logs of some jobs that have grown, until it is dropped.
pub struct LogSubscription {
    jobs: BTreeSet<JobId>,
    /// Only each log's latest size is kept, so a slow client costs one entry for each log.
    grown: Mutex<IndexMap<(JobId, String), LogView>>,
    wake: Notify,
}

impl LogGrowth {
    pub fn subscribe(&self, jobs: BTreeSet<JobId>) -> Arc<LogSubscription> {
        let subscription = LogSubscription { jobs, grown: Mutex::default(), wake: Notify::new() };
        let subscription = Arc::new(subscription);
        let mut subscriptions = self.0.lock();
        subscriptions.retain(|known| known.strong_count() > 0);
        subscriptions.push(Arc::downgrade(&subscription));
        subscription
    }

    pub(crate) fn announce(&self, log: &LogView) {
        for subscription in self.0.lock().iter().filter_map(Weak::upgrade) {
            if subscription.jobs.contains(&log.job) {
                subscription.grown.lock().insert((log.job, log.path.clone()), log.clone());
                subscription.wake.notify_one();
            }
        }
    }
}

impl LogSubscription {
    /// Waits until [`take_grown`](Self::take_grown) has a log to return. Cancelling loses nothing.
    pub async fn wait(&self) {
        while self.grown.lock().is_empty() {
            self.wake.notified().await;
        }
    }

    /// Returns the logs that have grown since the last call, in the order in which they first grew.
    pub fn take_grown(&self) -> Vec<LogView> {
        take(&mut *self.grown.lock()).into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use schedhost_api::views::LogKind;
    use schedhost_core::MemberId;

    use super::*;
    use crate::JobFolder;

    #[test]
    fn a_subscriber_gets_only_the_latest_size_of_each_log_of_its_jobs() {
        let growth = LogGrowth::default();
        let subscription = growth.subscribe([JobId(1)].into());
        for (job, name, size) in
            [(1, "0.out", 1), (2, "0.out", 2), (1, "0.err", 3), (1, "0.out", 4)]
        {
            let member = MemberId { job: JobId(job), index: 0 };
            let log = JobFolder::log_view(member, LogKind::Process(0), Path::new(name), size);
            growth.announce(&log.unwrap());
        }
        let grown = subscription.take_grown();
        let grown = Vec::from_iter(grown.iter().map(|log| (log.path.as_str(), log.size)));
        assert_eq!(grown, [("logs/0/0.out", 4), ("logs/0/0.err", 3)]);
        assert!(subscription.take_grown().is_empty());
    }
}
