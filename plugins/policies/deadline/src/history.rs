//! What one job has seen of the spot market. Its averages start as if one spell of two hours had
//! been seen already.

use schedhost_sdk::{
    Timestamp,
    acquisition::{HOUR, MINUTE, hours},
};

const PRIOR: u64 = 2 * HOUR;

#[derive(Debug, Default)]
pub struct History {
    /// The times of the first look and the last.
    looks: Option<(Timestamp, Timestamp)>,
    is_up: bool,
    changed: Timestamp,
    uptime: u64,
    losses: u64,
    /// Whether spot that was on offer has turned out not to be there.
    is_blind: bool,
    /// How often in a row on-demand was given up for such an offer.
    misses: u32,
}

impl History {
    pub fn observe(&mut self, now: Timestamp, is_up: bool) {
        let (first, last) = self.looks.unwrap_or((now, now));
        if self.is_up {
            self.uptime += now.saturating_sub(last);
        }
        if self.looks.is_none() || is_up != self.is_up {
            self.losses += u64::from(self.is_up);
            (self.is_up, self.changed) = (is_up, now);
        }
        self.looks = Some((first, now));
    }

    /// Takes in whether an order for spot led to a machine.
    pub fn ordered(&mut self, was_had: bool, left_on_demand: bool) {
        self.is_blind |= !was_had;
        self.misses = if was_had { 0 } else { self.misses + u32::from(left_on_demand) };
    }

    pub fn has_begun(&self) -> bool {
        self.looks.is_some()
    }

    pub fn is_up(&self) -> bool {
        self.is_up
    }

    /// How long spot has been on offer, or not.
    pub fn age(&self) -> u64 {
        self.looks.map_or(0, |(_, last)| last.saturating_sub(self.changed))
    }

    pub fn losses_per_hour(&self) -> f64 {
        let watched = self.looks.map_or(0, |(first, last)| last.saturating_sub(first));
        (self.losses + 1) as f64 / hours(watched + PRIOR)
    }

    pub fn mean_spell(&self) -> u64 {
        (self.uptime + PRIOR) / (self.losses + 1)
    }

    /// How long to let pass between tries, where an offer does not mean that there is stock.
    pub fn distrust(&self) -> u64 {
        if self.is_blind { (30 * MINUTE) << self.misses.min(4) } else { 0 }
    }
}
