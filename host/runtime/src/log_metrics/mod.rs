//! Reads a process's metrics from its logs and its metrics file.
//!
//! Nothing here looks at a clock, and the sources have a fixed precedence. So the metrics depend
//! only on the files, however they arrived, and a restarted daemon computes the same ones.

mod curves;
mod lines;
mod metrics_file;
mod named;
mod progress_line;
#[cfg(test)]
mod tests;

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::PathBuf,
};

pub use curves::{Curves, curves};
use lines::Lines;
pub(crate) use metrics_file::MetricsFile;
use named::{Ambiguity, Candidates, Reader};
use schedhost_core::{LogMetric, Metrics};
use schedhost_fleet::Logs;

/// How much of a log is read before other tasks get their turn.
const READ_CHUNK_BYTES: usize = 256 << 10;

/// Reads the metrics from a process's stdout and stderr. Where they disagree, stdout wins.
pub(crate) struct LogMetricsReader<'a> {
    named: &'a [LogMetric],
    streams: [Stream<'a>; 2],
}

struct Stream<'a> {
    /// The host's copy of the log, in which secrets are masked.
    file: PathBuf,
    lines: Lines,
    scanner: Scanner<'a>,
}

/// The metrics found so far in the lines of one log. It keeps a bounded number of names.
struct Scanner<'a> {
    reader: Reader<'a>,
    /// The candidate series for each of the job's named metrics.
    candidates: Vec<Candidates<()>>,
    progress: Metrics,
}

impl<'a> LogMetricsReader<'a> {
    pub fn new(Logs { stdout, stderr }: Logs, named: &'a [LogMetric]) -> Self {
        let stream = |file| Stream { file, lines: Lines::default(), scanner: Scanner::new(named) };
        Self { named, streams: [stderr, stdout].map(stream) }
    }

    /// Reads what has been added to the logs, and returns the latest metrics. Cancelling the future
    /// loses nothing.
    pub async fn catch_up(&mut self) -> Metrics {
        for stream in &mut self.streams {
            stream.catch_up().await;
        }
        self.latest()
    }

    /// Reads the rest of the logs of a process that has ended, whose last lines may have no line
    /// break.
    pub async fn finish(&mut self) -> Metrics {
        self.catch_up().await;
        for Stream { lines, scanner, .. } in &mut self.streams {
            lines.finish(|line| scanner.scan(line));
        }
        self.latest()
    }

    /// Returns the named metrics that have no value because the logs are ambiguous, with the reason
    /// for each.
    pub fn ambiguities(&self) -> impl Iterator<Item = (&str, Ambiguity)> {
        self.named_values().filter_map(|(name, value)| Some((name, value.err()?)))
    }

    /// Returns the latest values. An ambiguous metric is NaN, which removes its earlier value.
    fn latest(&self) -> Metrics {
        let named = self.named_values();
        let named = named.map(|(name, value)| (name.to_owned(), value.unwrap_or(f64::NAN)));
        let progress = self.streams.iter().flat_map(|stream| stream.scanner.progress.clone());
        named.chain(progress).collect()
    }

    fn named_values(&self) -> impl Iterator<Item = (&str, Result<f64, Ambiguity>)> {
        self.named.iter().enumerate().filter_map(|(index, metric)| {
            let mut candidates = Candidates::default();
            for stream in &self.streams {
                candidates.overlay(stream.scanner.candidates[index].clone());
            }
            Some((metric.name.as_str(), candidates.latest(&metric.name)?))
        })
    }
}

impl Stream<'_> {
    async fn catch_up(&mut self) -> Option<()> {
        let Self { file, lines, scanner } = self;
        let end = file.metadata().ok()?.len();
        while lines.offset < end {
            let mut file = File::open(&*file).ok()?;
            let mut piece = vec![0; READ_CHUNK_BYTES];
            file.seek(SeekFrom::Start(lines.offset)).ok()?;
            let length = file.read(&mut piece).ok().filter(|&length| length > 0)?;
            lines.feed(&piece[..length], |line| scanner.scan(line));
            tokio::task::yield_now().await;
        }
        Some(())
    }
}

impl<'a> Scanner<'a> {
    fn new(named: &'a [LogMetric]) -> Self {
        Self {
            reader: Reader::new(named),
            candidates: vec![Candidates::default(); named.len()],
            progress: Metrics::new(),
        }
    }

    fn scan(&mut self, line: &str) {
        for reading in self.reader.read(line) {
            self.candidates[reading.metric].record(reading);
        }
        let progress = progress_line::metrics(line);
        self.progress.extend(progress.map(|(name, value)| (name.to_owned(), value)));
    }
}
