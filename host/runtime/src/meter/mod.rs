//! Reading a process's metrics from what it writes.
//!
//! Nothing here looks at a clock, and the sources have a fixed precedence. So the metrics depend
//! only on the files, however they arrived, and a restarted host comes to the same ones.

mod lines;
mod progress_line;
#[cfg(test)]
mod tests;
mod throughput_log;

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::PathBuf,
};

use lines::Lines;
use schedhost_core::Metrics;
use schedhost_fleet::Logs;
pub(crate) use throughput_log::ThroughputLog;

/// How much of a log is read before other tasks get their turn.
const PIECE: usize = 256 << 10;

/// What a process's two logs say. Where they disagree, stdout counts.
pub(crate) struct LogMeter([Stream; 2]);

struct Stream {
    /// The host's copy, in which secrets are masked.
    file: PathBuf,
    lines: Lines,
    latest: Metrics,
}

impl LogMeter {
    pub fn new(Logs { stdout, stderr }: Logs) -> Self {
        let stream = |file| Stream { file, lines: Lines::default(), latest: Metrics::new() };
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
        for Stream { lines, latest, .. } in &mut self.0 {
            lines.finish(|line| scan(line, latest));
        }
        self.latest()
    }

    fn latest(&self) -> Metrics {
        self.0.iter().flat_map(|stream| stream.latest.clone()).collect()
    }
}

impl Stream {
    async fn catch_up(&mut self) -> Option<()> {
        let Self { file, lines, latest } = self;
        let end = file.metadata().ok()?.len();
        while lines.offset < end {
            let (mut file, mut piece) = (File::open(&*file).ok()?, vec![0; PIECE]);
            file.seek(SeekFrom::Start(lines.offset)).ok()?;
            let length = file.read(&mut piece).ok().filter(|&length| length > 0)?;
            lines.feed(&piece[..length], |line| scan(line, latest));
            tokio::task::yield_now().await;
        }
        Some(())
    }
}

/// Every way in which a line of a log can give a metric. Each sets a bounded number of names.
fn scan(line: &str, latest: &mut Metrics) {
    latest.extend(progress_line::metrics(line).map(|(name, value)| (name.to_owned(), value)));
}
