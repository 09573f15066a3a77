//! Builds the script with which a rented machine stops or destroys itself while the host is away.

use std::time::Duration;

use itertools::Itertools;
use schedhost_core::{Timestamp, boot_grace};

/// A time in seconds that stands for no expiry.
pub(crate) const NEVER: u64 = 99_999_999_999;
const TICKS: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(5));

/// Returns a POSIX sh script that never ends, to be run in the background at every boot.
///
/// It calls `stop_machine` after `unattended` with no work and no host. At the lease's expiry,
/// which is `expiry` until the host has renewed it, it calls `stop_machine` if the machine has
/// results that the host has not downloaded, and otherwise `destroy_machine`. The caller defines
/// those two, and `login_home`.
pub fn watchdog(expiry: Option<Timestamp>, unattended: Duration) -> String {
    let tick = (unattended / 8).clamp(TICKS.0, TICKS.1).as_millis();
    let ticks = |span: Duration| span.as_millis().div_ceil(tick).clamp(1, NEVER.into());
    let settings = format!(
        "wd_expiry={} wd_tick={} wd_unattended={} wd_grace={}",
        expiry.map_or(NEVER, |expiry| expiry.0.div_ceil(1000)),
        tick as f64 / 1000.0,
        ticks(unattended),
        ticks(boot_grace(unattended)),
    );
    // Providers allow a start-up script only a few thousand bytes.
    let lines = include_str!("../sh/watchdog.sh").lines().map(str::trim);
    let code = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).join("\n");
    format!("{settings}\n{code}\n")
}
