//! Parses TGS's throughput log. It has a line for each step, which begins with the Unix time at
//! which the step ended.

use std::collections::VecDeque;

use schedhost_core::Metrics;

use super::Lines;

/// Throughput is the mean over this many of the latest seconds, as in TGS's own reports.
const WINDOW_SECONDS: f64 = 10.0;
/// The mean is over only this many steps if they take less time than the window.
const MAX_STEPS: usize = 10_000;

pub(crate) struct ThroughputLog {
    lines: Lines,
    steps: u64,
    /// The number of steps that the job will take, if that is known.
    total: Option<u64>,
    /// The times at which the latest steps ended.
    times: VecDeque<f64>,
}

impl ThroughputLog {
    pub fn new(total: Option<u64>) -> Self {
        let total = total.filter(|&total| total > 0);
        Self { lines: Lines::default(), steps: 0, total, times: VecDeque::new() }
    }

    /// Returns the offset at which to continue reading a file of this size. If the file has shrunk,
    /// it was started again, so this resets the reader.
    pub fn sync_offset(&mut self, size: u64) -> u64 {
        if size < self.lines.offset {
            *self = Self::new(self.total);
        }
        self.lines.offset
    }

    pub fn feed(&mut self, piece: &[u8]) {
        let Self { lines, steps, times, .. } = self;
        lines.feed(piece, |line| {
            let time = line.split_whitespace().next().and_then(|word| word.parse::<f64>().ok());
            let Some(time) = time.filter(|time| time.is_finite()) else { return };
            *steps += 1;
            if times.back().is_some_and(|&last| time < last) {
                // The machine's clock was set back.
                times.clear();
            }
            times.push_back(time);
            while times.len() > MAX_STEPS
                || times.get(1).is_some_and(|&t| time - t >= WINDOW_SECONDS)
            {
                times.pop_front();
            }
        });
    }

    pub fn metrics(&self) -> Metrics {
        let span = self.times.back().zip(self.times.front()).map(|(last, first)| last - first);
        let throughput = span.map(|span| (self.times.len() - 1) as f64 / span);
        let total = self.total.filter(|_| self.steps > 0);
        let progress = total.map(|total| (self.steps as f64 / total as f64).min(1.0));
        [("throughput", throughput.filter(|rate| rate.is_finite())), ("progress", progress)]
            .into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), value?)))
            .collect()
    }
}
