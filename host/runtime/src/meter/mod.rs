//! Reading a process's metrics from what it writes.
//!
//! Nothing here looks at a clock, and the sources have a fixed precedence. So the metrics depend
//! only on the files, however they arrived, and a restarted host comes to the same ones.

mod curves;
mod lines;
mod named;
mod progress_line;
#[cfg(test)]
mod tests;
mod throughput_log;

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::PathBuf,
};

pub use curves::{Curves, curves};
use lines::Lines;
use named::{Candidates, Doubt, Reader};
use schedhost_core::{LogMetric, Metrics};
use schedhost_fleet::Logs;
pub(crate) use throughput_log::ThroughputLog;

/// How much of a log is read before other tasks get their turn.
const PIECE: usize = 256 << 10;

/// What a process's two logs say. Where they disagree, stdout counts.
pub(crate) struct LogMeter<'a> {
    named: &'a [LogMetric],
    streams: [Stream<'a>; 2],
}

struct Stream<'a> {
    /// The host's copy, in which secrets are masked.
    file: PathBuf,
    lines: Lines,
    scanner: Scanner<'a>,
}

/// What the lines of one log have said so far. It keeps a bounded number of names.
struct Scanner<'a> {
    reader: Reader<'a>,
    /// One for each of the job's named metrics.
    candidates: Vec<Candidates<()>>,
    progress: Metrics,
}

impl<'a> LogMeter<'a> {
    pub fn new(Logs { stdout, stderr }: Logs, named: &'a [LogMetric]) -> Self {
        let stream = |file| Stream { file, lines: Lines::default(), scanner: Scanner::new(named) };
        Self { named, streams: [stderr, stdout].map(stream) }
    }

    /// Reads what has been added. Cancelling it loses nothing.
    pub async fn catch_up(&mut self) -> Metrics {
        for stream in &mut self.streams {
            stream.catch_up().await;
        }
        self.latest()
    }

    /// For a process that has ended, whose last lines may have no line break.
    pub async fn finish(&mut self) -> Metrics {
        self.catch_up().await;
        for Stream { lines, scanner, .. } in &mut self.streams {
            lines.finish(|line| scanner.scan(line));
        }
        self.latest()
    }

    /// The named metrics that have no value because the logs are ambiguous, each with the reason.
    pub fn doubts(&self) -> impl Iterator<Item = (&str, Doubt)> {
        self.named_values().filter_map(|(name, value)| Some((name, value.err()?)))
    }

    /// A metric that is in doubt is NaN, which takes away any value that it had before.
    fn latest(&self) -> Metrics {
        let named = self.named_values();
        let named = named.map(|(name, value)| (name.to_owned(), value.unwrap_or(f64::NAN)));
        let progress = self.streams.iter().flat_map(|stream| stream.scanner.progress.clone());
        named.chain(progress).collect()
    }

    fn named_values(&self) -> impl Iterator<Item = (&str, Result<f64, Doubt>)> {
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
            let (mut file, mut piece) = (File::open(&*file).ok()?, vec![0; PIECE]);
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
