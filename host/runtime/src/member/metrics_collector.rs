//! Passes a process's metrics on to the core. They are sent in periodic batches, because each
//! report is written to the store.

use std::{convert::Infallible, time::Duration};

use schedhost_core::{Input, MemberId, Metrics};
use schedhost_fleet::{Logs, Process, Status};

use super::{
    messages::Inbox, metrics_download::MetricsDownload, record::MemberRecord, reporter::Reporter,
};
use crate::log_metrics::LogMetricsReader;

const REPORT_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct MetricsCollector<'a> {
    reporter: &'a Reporter,
    member: MemberId,
    process: &'a Process,
    inbox: &'a Inbox,
    rank: u32,
    /// Only a member's first process warns, since the others usually print the same.
    warns: bool,
    log_files: Logs,
    logs: LogMetricsReader<'a>,
    metrics_file: MetricsDownload<'a>,
    sent: Metrics,
}

impl<'a> MetricsCollector<'a> {
    pub fn new(
        record: &'a MemberRecord,
        reporter: &'a Reporter,
        index: usize,
        process: &'a Process,
        logs: &Logs,
        inbox: &'a Inbox,
    ) -> Self {
        let plan = &record.member().processes[index].plan;
        Self {
            reporter,
            member: record.id(),
            process,
            inbox,
            rank: plan.rank,
            warns: index == 0,
            log_files: logs.clone(),
            logs: LogMetricsReader::new(logs.clone(), &record.spec().log_metrics),
            metrics_file: MetricsDownload::new(process, plan, record.spec().limits.log_bytes),
            sent: Metrics::new(),
        }
    }

    /// Collects metrics while the process runs. Cancelling the future loses nothing.
    pub async fn collect_periodically(&mut self) -> Infallible {
        let mut watch = self.process.watch();
        loop {
            tokio::time::sleep(REPORT_PERIOD).await;
            let status = watch.until(|_| true).await;
            let is_downloaded = self.log_files.have_caught_up_with(&status);
            self.metrics_file.catch_up(&status).await;
            let logged = self.logs.catch_up().await;
            self.send(logged);
            if is_downloaded {
                watch.until(|later| *later != status).await;
            }
        }
    }

    /// Collects the last metrics, once the process has ended and its logs and messages are read.
    pub async fn finish(mut self, status: &Status) {
        self.metrics_file.catch_up(status).await;
        let logged = self.logs.finish().await;
        for (name, ambiguity) in self.logs.ambiguities().filter(|_| self.warns) {
            if !self.inbox.metrics().contains_key(name) {
                self.reporter.warn(format!("the metric {name} is ambiguous: {ambiguity}"));
                self.reporter.input(Input::MetricAmbiguous(self.member, name.to_owned()));
            }
        }
        self.send(logged);
    }

    /// Sends the metrics that have changed. Those that the process reported explicitly take
    /// precedence over those in its logs, which take precedence over its metrics file.
    fn send(&mut self, logged: Metrics) {
        let mut latest = self.metrics_file.metrics();
        latest.extend(logged);
        latest.extend(self.inbox.metrics());
        let is_new = |(name, value): &(String, f64)| {
            self.sent.get(name).is_none_or(|sent| sent.total_cmp(value).is_ne())
        };
        let metrics: Metrics = latest.clone().into_iter().filter(is_new).collect();
        if !metrics.is_empty() {
            self.reporter.input(Input::Reported { member: self.member, rank: self.rank, metrics });
        }
        self.sent = latest;
    }
}
