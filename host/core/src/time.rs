//! Timestamps, and the formatting of durations.

use std::{ops::Add, time::Duration};

use serde::{Deserialize, Serialize};

/// Milliseconds since the Unix epoch, or since the start of a simulation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// Returns the time from `earlier` to `self`, or zero if the clock went back.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    /// Returns the time that is `span` before `self`.
    pub fn before(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(millis(span)))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(millis(span)))
    }
}

fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Formats a duration in its two largest units, such as `1.5s`, `4m 10s` or `2d 3h`. The second
/// unit is left out if it is zero.
pub fn format_duration(span: Duration) -> String {
    match span.as_secs() {
        0 => format!("{}ms", span.as_millis()),
        1..10 if span.subsec_millis() > 0 => format!("{:.1}s", span.as_secs_f64()),
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => two_units(s / 60, 'm', s % 60, 's'),
        s @ ..86400 => two_units(s / 3600, 'h', s / 60 % 60, 'm'),
        s => two_units(s / 86400, 'd', s / 3600 % 24, 'h'),
    }
}

fn two_units(large: u64, large_unit: char, small: u64, small_unit: char) -> String {
    match small {
        0 => format!("{large}{large_unit}"),
        _ => format!("{large}{large_unit} {small}{small_unit}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_last_unit_of_zero_is_left_out() {
        let spans = [250, 1800, 3600, 3660, 259_200].map(Duration::from_secs);
        assert_eq!(spans.map(format_duration), ["4m 10s", "30m", "1h", "1h 1m", "3d"]);
    }
}
