//! Builds the script with which a rented machine stops or destroys itself while the host is away.

use std::time::Duration;

use itertools::Itertools;
use schedhost_core::{Timestamp, boot_grace};

/// A time in seconds that stands for no expiry.
pub(crate) const NEVER: u64 = 99_999_999_999;
/// The script checks its limits this often within the `unattended` period, but within these bounds.
const CHECKS_PER_PERIOD: u32 = 8;
const MIN_TICK: Duration = Duration::from_millis(250);
const MAX_TICK: Duration = Duration::from_secs(5);
/// A count of ticks is capped, so that it fits in the shell's arithmetic.
const MAX_TICKS: u128 = NEVER as u128;

/// Returns a POSIX sh script that never ends, to be run in the background at every boot.
///
/// The script calls `stop_machine` once it has had no work and no host for `unattended`. When the
/// lease expires it calls `destroy_machine`, or `stop_machine` if results are still to be downloaded.
/// `expiry` applies until the host renews the lease. The cloud's adapter defines those two shell
/// functions, and `login_home`, which prints the home folder of the account that the host logs in to.
pub fn watchdog(expiry: Option<Timestamp>, unattended: Duration) -> String {
    let tick_ms = (unattended / CHECKS_PER_PERIOD).clamp(MIN_TICK, MAX_TICK).as_millis();
    let ticks = |span: Duration| span.as_millis().div_ceil(tick_ms).clamp(1, MAX_TICKS);
    let expiry_seconds = expiry.map_or(NEVER, |Timestamp(ms)| ms.div_ceil(1000));
    let settings = format!(
        "wd_expiry={} wd_tick={} wd_unattended={} wd_grace={}",
        expiry_seconds,
        tick_ms as f64 / 1000.0,
        ticks(unattended),
        ticks(boot_grace(unattended)),
    );
    format!("{settings}\n{}", compact(include_str!("../boot/watchdog.sh")))
}

/// Leaves out comments and indentation, since providers allow a start-up script only a few thousand
/// bytes.
pub(crate) fn compact(script: &str) -> String {
    let lines = script.lines().map(str::trim);
    lines.filter(|line| !line.is_empty() && !line.starts_with('#')).join("\n") + "\n"
}
