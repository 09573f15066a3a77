//! Reads the file to which a process may append metrics, as it arrives in pieces.

use std::collections::BTreeMap;

use schedhost_compat::metrics_file::Parser;
use schedhost_core::Metrics;

use super::lines::Lines;

pub(crate) struct MetricsFile {
    lines: Lines,
    parser: Parser,
}

impl MetricsFile {
    /// `variables` are the environment variables of the process that writes the file.
    pub fn new(variables: &BTreeMap<String, String>) -> Self {
        Self { lines: Lines::default(), parser: Parser::new(variables) }
    }

    /// Returns the offset at which to continue reading a file of this size. If the file has shrunk,
    /// it was started again, so this resets the reader.
    pub fn sync_offset(&mut self, size: u64) -> u64 {
        if size < self.lines.offset {
            self.lines = Lines::default();
            self.parser.reset();
        }
        self.lines.offset
    }

    pub fn feed(&mut self, piece: &[u8]) {
        self.lines.feed(piece, |line| self.parser.read_line(line));
    }

    pub fn metrics(&self) -> Metrics {
        self.parser.metrics()
    }
}
