//! Chooses ticks that fall on round values.

use std::{iter, time::Duration};

use itertools::Itertools;

use crate::{format, timeline::Window};

pub struct Tick {
    /// The tick's position along the axis, from 0 to 1.
    pub fraction: f64,
    pub label: String,
}

/// Returns ticks at round times since the window's start, which split it into at most `parts`.
pub fn time_ticks(window: Window, parts: u32) -> Vec<Tick> {
    let millis = [1, 2, 5, 10, 20, 50, 100, 200, 500].map(Duration::from_millis);
    let sixtieths = [1, 2, 5, 10, 15, 30];
    let hours = iter::successors(Some(3), |hours| Some(hours * 2));
    let step = (millis.into_iter())
        .chain(sixtieths.map(Duration::from_secs))
        .chain(sixtieths.map(Duration::from_mins))
        .chain([1, 2].into_iter().chain(hours).map(Duration::from_hours))
        .find(|&step| step >= window.length() / parts)
        .unwrap_or(Duration::MAX);
    iter::successors(Some(Duration::ZERO), |time| time.checked_add(step))
        .take_while(|&time| time <= window.length())
        .map(|time| Tick {
            fraction: window.fraction(window.start + time),
            label: format::short_duration(time),
        })
        .collect()
}

/// A linear axis. It halves values before subtracting them, so that no range of floats overflows.
pub struct Scale {
    low: f64,
    high: f64,
}

impl Scale {
    /// Returns an axis for finite values. Values that hardly differ get extra padding.
    pub fn over(values: impl Iterator<Item = f64>) -> Self {
        let (low, high) = values.minmax().into_option().unwrap_or_default();
        let size = low.abs().max(high.abs());
        let padding = match size {
            ..1e-300 => 1.0,
            _ if high - low < size * 1e-5 => size / 10.0,
            _ => (high / 2.0 - low / 2.0) / 10.0,
        };
        Self { low: (low - padding).max(f64::MIN), high: (high + padding).min(f64::MAX) }
    }

    /// Returns an axis for whole numbers.
    pub fn between(first: u32, last: u32) -> Self {
        let padding = if first == last { 0.5 } else { 0.0 };
        Self { low: f64::from(first) - padding, high: f64::from(last) + padding }
    }

    pub fn fraction(&self, value: f64) -> f64 {
        (value / 2.0 - self.low / 2.0) / (self.high / 2.0 - self.low / 2.0)
    }

    /// Returns ticks at round values that are at least `min_step` apart.
    pub fn ticks(&self, min_step: f64) -> Vec<Tick> {
        let wanted = ((self.high / 2.0 - self.low / 2.0) / 3.0).max(min_step);
        let power = wanted.log10().floor();
        let (step, power) = match wanted / 10f64.powf(power) {
            ..=1.0 => (1.0, power),
            ..=2.0 => (2.0, power),
            ..=5.0 => (5.0, power),
            _ => (1.0, power + 1.0),
        };
        let step = step * 10f64.powf(power);
        let size = self.low.abs().max(self.high.abs());
        let label = |value: f64| match size {
            1e-3..1e6 => format!("{value:.*}", -power as usize),
            _ if value == 0.0 => "0".into(),
            _ => format!("{value:.*e}", (size.log10().floor() - power) as usize),
        };
        ((self.low / step).ceil() as i64..=(self.high / step).floor() as i64)
            .map(|n| n as f64 * step)
            .map(|value| Tick { fraction: self.fraction(value), label: label(value) })
            .collect()
    }
}

/// A logarithmic axis of times.
pub struct TimeScale {
    low: Duration,
    high: Duration,
}

impl TimeScale {
    /// The round times at which ticks may be placed, in seconds.
    const MARKS: [u64; 11] =
        [1, 10, 60, 600, 3600, 6 * 3600, 86400, 7 * 86400, 30 * 86400, 180 * 86400, 1000 * 86400];

    /// Returns an axis from the round time below the shortest time to the one above the longest.
    pub fn over(times: impl Iterator<Item = Duration>) -> Self {
        let (shortest, longest) = times.minmax().into_option().unwrap_or_default();
        let mut marks = Self::MARKS.map(Duration::from_secs).into_iter();
        let low =
            marks.clone().rfind(|&mark| mark < shortest).unwrap_or(Duration::from_millis(100));
        Self { low, high: marks.find(|&mark| mark >= longest).unwrap_or(longest) }
    }

    pub fn fraction(&self, time: Duration) -> f64 {
        let above_low = |time: Duration| time.max(self.low).div_duration_f64(self.low).ln();
        above_low(time) / above_low(self.high)
    }

    pub fn ticks(&self) -> Vec<Tick> {
        let marks = Self::MARKS.map(Duration::from_secs).into_iter();
        iter::once(self.low)
            .chain(marks.filter(|&mark| self.low < mark && mark <= self.high))
            .map(|mark| Tick { fraction: self.fraction(mark), label: format::short_duration(mark) })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use schedhost_core::Timestamp;

    use super::*;

    fn labels(ticks: Vec<Tick>) -> String {
        ticks.iter().map(|tick| &tick.label).join("|")
    }

    #[test]
    fn times_fall_on_round_values() {
        let ticks =
            |end| labels(time_ticks(Window { start: Timestamp(0), end: Timestamp(end) }, 6));
        assert_eq!(ticks(0), "0");
        assert_eq!(ticks(1700), "0|500ms|1s|1.5s");
        assert_eq!(ticks(130_000), "0|30s|1m|1m 30s|2m");
        assert_eq!(ticks(50 * 3_600_000), "0|12h|1d|1d 12h|2d");
    }

    #[test]
    fn values_fall_on_round_values() {
        let ticks = |values: &[f64]| labels(Scale::over(values.iter().copied()).ticks(0.0));
        assert_eq!(ticks(&[0.1, 2.3]), "0.0|0.5|1.0|1.5|2.0");
        assert_eq!(ticks(&[-7.0]), "-7.5|-7.0|-6.5");
        assert_eq!(ticks(&[0.0, 3e-9]), "0|1e-9|2e-9|3e-9");
        assert_eq!(labels(Scale::between(1, 1).ticks(1.0)), "1");
        assert_eq!(labels(Scale::between(1, 3).ticks(1.0)), "1|2|3");
    }

    #[test]
    fn any_finite_values_get_a_few_distinct_ticks() {
        let mut rng = fastrand::Rng::with_seed(1);
        let random = iter::repeat_with(|| f64::from_bits(rng.u64(..))).filter(|v| v.is_finite());
        let edges = [0.0, 5e-324, 1e-300, 1.0, 1.00002, f64::MIN, f64::MAX];
        let values = random.take(60).chain(edges).collect_vec();
        for (&a, &b) in values.iter().cartesian_product(&values) {
            let scale = Scale::over([a, b].into_iter());
            let ticks = scale.ticks(0.0);
            assert!((0.0..=1.0).contains(&scale.fraction(a)), "{a:e} {b:e}");
            assert!((2..=7).contains(&ticks.len()), "{a:e} {b:e}");
            assert!(ticks.iter().map(|tick| &tick.label).all_unique(), "{a:e} {b:e}");
        }
    }
}
