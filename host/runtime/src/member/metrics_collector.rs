//! Passes a process's metrics on to the core. They are sent in periodic batches, because each
//! report is written to the store.

use std::{convert::Infallible, time::Duration};

use schedhost_core::{Input, Level, Metrics};
use schedhost_fleet::{Logs, Process, Status};

use super::{MemberRunner, messages::Inbox};
use crate::log_metrics::{LogMetricsReader, ThroughputLog};

const REPORT_PERIOD: Duration = Duration::from_secs(1);
/// The variable that gives the total number of steps that a throughput log will have.
const STEPS_VARIABLE: &str = "SCHEDHOST_STEPS";

pub(super) struct MetricsCollector<'a> {
    runner: &'a MemberRunner,
    process: &'a Process,
    inbox: &'a Inbox,
    rank: u32,
    /// Only a member's first process warns, since the others usually print the same.
    warns: bool,
    logs: LogMetricsReader<'a>,
    steps: ThroughputLog,
    sent: Metrics,
}

impl<'a> MetricsCollector<'a> {
    pub fn new(
        runner: &'a MemberRunner,
        index: usize,
        process: &'a Process,
        logs: &Logs,
        inbox: &'a Inbox,
    ) -> Self {
        let plan = &runner.member.processes[index].plan;
        let total = plan.env.get(STEPS_VARIABLE).and_then(|total| total.parse().ok());
        let logs = LogMetricsReader::new(logs.clone(), &runner.job.spec.log_metrics);
        let steps = ThroughputLog::new(total);
        let warns = index == 0;
        Self { runner, process, inbox, rank: plan.rank, warns, logs, steps, sent: Metrics::new() }
    }

    /// Collects metrics while the process runs. Cancelling the future loses nothing.
    pub async fn collect_periodically(&mut self) -> Infallible {
        let mut watch = self.process.watch();
        loop {
            tokio::time::sleep(REPORT_PERIOD).await;
            self.read_steps(&watch.until(|_| true).await).await;
            let logged = self.logs.catch_up().await;
            self.send(logged);
        }
    }

    /// Collects the last metrics, once the process has ended and its logs and messages are read.
    pub async fn finish(mut self, status: &Status) {
        self.read_steps(status).await;
        let logged = self.logs.finish().await;
        for (name, ambiguity) in self.logs.ambiguities().filter(|_| self.warns) {
            if !self.inbox.reported.borrow().contains_key(name) {
                self.runner
                    .note(Level::Warning, format!("the metric {name} is ambiguous: {ambiguity}"));
            }
        }
        self.send(logged);
    }

    /// Reads the new lines of the throughput log. The job may do anything with that file, so a
    /// failure to read it is ignored.
    async fn read_steps(&mut self, status: &Status) {
        let size = status.throughput_log;
        while size <= self.runner.job.spec.limits.log_bytes
            && let offset = self.steps.sync_offset(size)
            && offset < size
            && let Ok(piece) = self.process.read_throughput_log(offset, size).await
        {
            self.steps.feed(&piece);
        }
    }

    /// Sends the metrics that have changed. Those that the process reported explicitly take
    /// precedence over those in its logs, which take precedence over its throughput log.
    fn send(&mut self, logged: Metrics) {
        let mut latest = self.steps.metrics();
        latest.extend(logged);
        latest.extend(self.inbox.reported.borrow().clone());
        let is_new = |(name, value): &(String, f64)| {
            self.sent.get(name).is_none_or(|sent| sent.total_cmp(value).is_ne())
        };
        let metrics: Metrics = latest.clone().into_iter().filter(is_new).collect();
        if !metrics.is_empty() {
            let member = self.runner.member.id;
            let rank = self.rank;
            self.runner.services.input(Input::Reported { member, rank, metrics });
        }
        self.sent = latest;
    }
}
