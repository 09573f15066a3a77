//! A VM's scheduling options: whether it is a spot VM, and when Google deletes it.

use chrono::{DateTime, SecondsFormat, Utc};
use schedhost_sdk::Timestamp;
use serde::{Deserialize, Serialize};

/// The longest run limit in milliseconds, which is a day short of Google's maximum.
pub const MAX_RUN: u64 = 119 * 24 * 3_600_000;
/// How long an expired VM waits to be deleted. Its run limit may come two minutes after the
/// watchdog's expiry, and Google may act up to 30 seconds after that.
pub const DELETION_WAIT_SECONDS: u64 = 240;

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Scheduling {
    provisioning_model: String,
    on_host_maintenance: String,
    automatic_restart: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    instance_termination_action: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    termination_time: Option<String>,
}

impl Scheduling {
    /// Builds the options. A VM that can migrate is set to, because E2 refuses anything else.
    pub fn new(spot: bool, has_gpus: bool, termination_time: Option<String>) -> Self {
        let can_end = spot || termination_time.is_some();
        Self {
            provisioning_model: if spot { "SPOT" } else { "STANDARD" }.into(),
            on_host_maintenance: if spot || has_gpus { "TERMINATE" } else { "MIGRATE" }.into(),
            automatic_restart: false,
            // The default is to stop, which leaves the disk to be billed. The action applies to
            // preemption too, where a kept disk could make a program's shutdown look like success.
            instance_termination_action: can_end.then(|| "DELETE".into()),
            termination_time,
        }
    }

    pub fn is_spot(&self) -> bool {
        self.provisioning_model == "SPOT"
    }

    pub fn with_termination_time(&self, termination_time: Option<String>) -> Self {
        Self::new(self.is_spot(), self.on_host_maintenance != "MIGRATE", termination_time)
    }
}

/// Returns the run limit as a point in time, because a restart might reset a duration's clock.
pub fn termination_time(
    now: Timestamp,
    expiry: Option<Timestamp>,
    shortest_run_seconds: u64,
) -> Option<String> {
    let run = expiry?.saturating_sub(now).max(shortest_run_seconds.saturating_mul(1000));
    let seconds = now.saturating_add(run.min(MAX_RUN)).div_ceil(1000);
    let time = DateTime::from_timestamp(seconds as i64, 0).unwrap_or(DateTime::<Utc>::MAX_UTC);
    Some(time.to_rfc3339_opts(SecondsFormat::Secs, true))
}
