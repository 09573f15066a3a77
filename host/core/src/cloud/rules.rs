//! The intervals and limits that apply on one cloud.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How the host deals with one cloud.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CloudRules {
    /// The longest interval between two polls of a machine that is starting or being destroyed.
    pub poll: Duration,
    /// How long a machine may take to accept the host's first login.
    pub boot: Duration,
    /// How long after an unanswered order its machine is still expected.
    pub settle: Duration,
    /// How long a machine may be unreachable while its provider says that it runs.
    pub lost_after: Duration,
    /// How long a machine with no work and no host goes on running.
    pub unattended: Duration,
    /// The longest that a machine is kept.
    pub expiry: Duration,
    /// Whether a job's `max_run` or `estimate` may exceed `expiry`, because the user set none.
    pub jobs_may_outlast_expiry: bool,
    /// How long the budget pays for the disk of a machine that has stopped with results on it.
    pub keep_disk: Duration,
    pub min_reliability: f64,
    /// The lowest acceptable bandwidth, in megabits a second.
    pub min_bandwidth: f64,
    /// Whether the cloud's machines can reach each other.
    pub peers: bool,
}

impl Default for CloudRules {
    fn default() -> Self {
        Self {
            poll: Duration::from_secs(10),
            boot: Duration::from_secs(15 * 60),
            settle: Duration::from_secs(90),
            lost_after: Duration::from_secs(5 * 60),
            unattended: Duration::from_secs(15 * 60),
            expiry: Duration::from_secs(24 * 3600),
            jobs_may_outlast_expiry: false,
            keep_disk: Duration::from_hours(3 * 24),
            min_reliability: 0.9,
            min_bandwidth: 50.0,
            peers: true,
        }
    }
}

impl CloudRules {
    /// Returns how long a watchdog waits for the host after a boot before it acts on an old expiry.
    pub fn boot_grace(&self) -> Duration {
        boot_grace(self.unattended)
    }

    /// Returns how long a defect that [may clear](crate::Defect::may_clear) is tolerated. The
    /// default is two minutes.
    pub fn startup_grace(&self) -> Duration {
        self.poll * 12
    }

    /// Returns the interval between polls of a stopped machine that waits for money or for GPUs.
    pub(crate) fn stopped_poll(&self) -> Duration {
        self.poll * 3
    }
}

/// Returns [`CloudRules::boot_grace`] for a cloud with this `unattended` setting.
pub fn boot_grace(unattended: Duration) -> Duration {
    unattended.clamp(Duration::from_secs(20), Duration::from_mins(5))
}
