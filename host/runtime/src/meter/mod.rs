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
use schedhost_core::{LogMetric, Metrics};
use schedhost_fleet::Logs;
pub(crate) use throughput_log::ThroughputLog;

/// How much of a log is read before other tasks get their turn.
const PIECE: usize = 256 << 10;

/// What a process's two logs say. Where they disagree, stdout counts.
pub(crate) struct LogMeter<'a>([Stream<'a>; 2]);

struct Stream<'a> {
    named: &'a [LogMetric],
    /// The host's copy, in which secrets are masked.
    file: PathBuf,
    lines: Lines,
    latest: Metrics,
}

impl<'a> LogMeter<'a> {
    pub fn new(Logs { stdout, stderr }: Logs, named: &'a [LogMetric]) -> Self {
        let stream = |file| Stream { named, file, lines: Lines::default(), latest: Metrics::new() };
        Self([stderr, stdout].map(stream))
    }

    /// Reads what has been added. Cancelling it loses nothing.
    pub async fn catch_up(&mut self) -> Metrics {
        for stream in &mut self.0 {
            stream.catch_up().await;
        }
        self.latest()
    }

    /// For a process that has ended, whose last lines may have no line break.
    pub async fn finish(&mut self) -> Metrics {
        self.catch_up().await;
        for Stream { named, lines, latest, .. } in &mut self.0 {
            lines.finish(|line| scan(line, named, latest));
        }
        self.latest()
    }

    fn latest(&self) -> Metrics {
        self.0.iter().flat_map(|stream| stream.latest.clone()).collect()
    }
}

impl Stream<'_> {
    async fn catch_up(&mut self) -> Option<()> {
        let Self { named, file, lines, latest } = self;
        let end = file.metadata().ok()?.len();
        while lines.offset < end {
            let (mut file, mut piece) = (File::open(&*file).ok()?, vec![0; PIECE]);
            file.seek(SeekFrom::Start(lines.offset)).ok()?;
            let length = file.read(&mut piece).ok().filter(|&length| length > 0)?;
            lines.feed(&piece[..length], |line| scan(line, named, latest));
            tokio::task::yield_now().await;
        }
        Some(())
    }
}

/// Every way in which a line of a log can give a metric. Each sets a bounded number of names.
fn scan(line: &str, named: &[LogMetric], latest: &mut Metrics) {
    latest.extend(named_metrics(line, named));
    latest.extend(progress_line::metrics(line).map(|(name, value)| (name.to_owned(), value)));
}

fn named_metrics(line: &str, named: &[LogMetric]) -> Vec<(String, f64)> {
    if !named.iter().any(|metric| line.contains(&metric.name)) {
        return Vec::new();
    }
    let line = console::strip_ansi_codes(line);
    let read =
        |metric: &LogMetric| Some((metric.name.clone(), named::value(&line, metric, named)?));
    named.iter().filter_map(read).collect()
}
