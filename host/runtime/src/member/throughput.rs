//! Downloads TGS's throughput log, from which a process's throughput and progress are derived.

use schedhost_core::{Metrics, PlannedProcess};
use schedhost_fleet::{Process, Status};

use crate::log_metrics::ThroughputLog;

/// The variable that gives the total number of steps that a throughput log will have.
const STEPS_VARIABLE: &str = "SCHEDHOST_STEPS";

pub(super) struct ThroughputReader<'a> {
    process: &'a Process,
    log: ThroughputLog,
    max_bytes: u64,
}

impl<'a> ThroughputReader<'a> {
    pub fn new(process: &'a Process, plan: &PlannedProcess, max_bytes: u64) -> Self {
        let total = plan.env.get(STEPS_VARIABLE).and_then(|total| total.parse().ok());
        Self { process, log: ThroughputLog::new(total), max_bytes }
    }

    /// Reads the log's new lines. The job may do anything with that file, so a failure to read it
    /// is ignored.
    pub async fn catch_up(&mut self, status: &Status) {
        let size = status.throughput_log;
        if size > self.max_bytes {
            return;
        }
        loop {
            let offset = self.log.sync_offset(size);
            if offset >= size {
                return;
            }
            let Ok(piece) = self.process.read_throughput_log(offset, size).await else { return };
            self.log.feed(&piece);
        }
    }

    pub fn metrics(&self) -> Metrics {
        self.log.metrics()
    }
}
