//! The format of a process's metrics file, which is that of TGS's throughput log. It has a line for
//! each step, which begins with the Unix time at which the step ended.

use std::collections::{BTreeMap, VecDeque};

/// The variable that gives each process the path of its metrics file. TGS's workloads read it.
pub const PATH_VARIABLE: &str = "TGS_LOG_FILE_PATH";
/// The variable in which a job may give its total number of steps.
const STEPS_VARIABLE: &str = "SCHEDHOST_STEPS";

/// Throughput is the mean over this many of the latest seconds, as in TGS's own reports.
const WINDOW_SECONDS: f64 = 10.0;
/// The mean is over only this many steps if they take less time than the window.
const MAX_STEPS: usize = 10_000;

/// Derives the metrics `throughput` and `progress` from the lines of a metrics file.
pub struct Parser {
    steps: u64,
    /// The number of steps that the job will take, if that is known.
    total: Option<u64>,
    /// The times at which the latest steps ended.
    times: VecDeque<f64>,
}

impl Parser {
    /// Returns a parser for the file of a process that has these environment variables.
    pub fn new(variables: &BTreeMap<String, String>) -> Self {
        let total = variables.get(STEPS_VARIABLE).and_then(|total| total.parse().ok());
        Self { steps: 0, total: total.filter(|&total| total > 0), times: VecDeque::new() }
    }

    /// Forgets the lines that have been read.
    pub fn reset(&mut self) {
        self.steps = 0;
        self.times.clear();
    }

    /// Reads the next line. A line that does not begin with a time is ignored.
    pub fn read_line(&mut self, line: &str) {
        let time = line.split_whitespace().next().and_then(|word| word.parse::<f64>().ok());
        let Some(time) = time.filter(|time| time.is_finite()) else { return };
        self.steps += 1;
        if self.times.back().is_some_and(|&last| time < last) {
            // The machine's clock was set back.
            self.times.clear();
        }
        self.times.push_back(time);
        while self.times.len() > MAX_STEPS
            || self.times.get(1).is_some_and(|&second| time - second >= WINDOW_SECONDS)
        {
            self.times.pop_front();
        }
    }

    /// Returns the metrics of the lines so far, by name.
    pub fn metrics(&self) -> BTreeMap<String, f64> {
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
