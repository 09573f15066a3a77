//! Downloads a process's metrics file as it grows.

use schedhost_core::{Metrics, PlannedProcess};
use schedhost_fleet::{Process, Status};

use crate::log_metrics::MetricsFile;

pub(super) struct MetricsDownload<'a> {
    process: &'a Process,
    file: MetricsFile,
    max_bytes: u64,
}

impl<'a> MetricsDownload<'a> {
    pub fn new(process: &'a Process, plan: &PlannedProcess, max_bytes: u64) -> Self {
        Self { process, file: MetricsFile::new(&plan.env), max_bytes }
    }

    /// Reads the file's new lines. The job may do anything with that file, so a failure to read it
    /// is ignored.
    pub async fn catch_up(&mut self, status: &Status) {
        let size = status.metrics_file;
        if size > self.max_bytes {
            return;
        }
        loop {
            let offset = self.file.sync_offset(size);
            if offset >= size {
                return;
            }
            let Ok(piece) = self.process.read_metrics_file(offset, size).await else { return };
            self.file.feed(&piece);
        }
    }

    pub fn metrics(&self) -> Metrics {
        self.file.metrics()
    }
}
