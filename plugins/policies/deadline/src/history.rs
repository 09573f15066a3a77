//! Records when spot machines were available to one job. The averages start as if one period of
//! two hours had been observed already.

use schedhost_sdk::{
    Timestamp,
    acquisition::{HOUR, MINUTE, hours},
};

const PRIOR: u64 = 2 * HOUR;

#[derive(Debug, Default)]
pub struct History {
    /// The times of the first and the last observation.
    observed: Option<(Timestamp, Timestamp)>,
    is_up: bool,
    changed: Timestamp,
    uptime: u64,
    losses: u64,
    /// Whether an order for a spot offer has ever failed to yield a machine.
    has_failed_order: bool,
    /// How many times in a row the job left on-demand machines for an order that failed.
    misses: u32,
}

impl History {
    pub fn observe(&mut self, now: Timestamp, is_up: bool) {
        let (first, last) = self.observed.unwrap_or((now, now));
        if self.is_up {
            self.uptime += now.saturating_sub(last);
        }
        if self.observed.is_none() || is_up != self.is_up {
            self.losses += u64::from(self.is_up);
            self.is_up = is_up;
            self.changed = now;
        }
        self.observed = Some((first, now));
    }

    /// Records whether an order for spot led to a machine.
    pub fn record_order(&mut self, got_machine: bool, left_on_demand: bool) {
        self.has_failed_order |= !got_machine;
        self.misses = if got_machine { 0 } else { self.misses + u32::from(left_on_demand) };
    }

    pub fn has_begun(&self) -> bool {
        self.observed.is_some()
    }

    pub fn is_up(&self) -> bool {
        self.is_up
    }

    /// Returns how long spot has been in its present state, available or unavailable.
    pub fn age(&self) -> u64 {
        self.observed.map_or(0, |(_, last)| last.saturating_sub(self.changed))
    }

    pub fn losses_per_hour(&self) -> f64 {
        let watched = self.observed.map_or(0, |(first, last)| last.saturating_sub(first));
        (self.losses + 1) as f64 / hours(watched + PRIOR)
    }

    pub fn mean_uptime(&self) -> u64 {
        (self.uptime + PRIOR) / (self.losses + 1)
    }

    /// Returns how long to wait between tries, in a market whose offers may be out of stock.
    pub fn retry_delay(&self) -> u64 {
        if self.has_failed_order { (30 * MINUTE) << self.misses.min(4) } else { 0 }
    }
}
