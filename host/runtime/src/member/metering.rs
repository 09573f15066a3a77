//! Passing a process's metrics on to the core. Each is written to the store, so they go in doses.

use std::{convert::Infallible, time::Duration};

use schedhost_core::{Input, Level, Metrics};
use schedhost_fleet::{Logs, Process, Status};

use super::{MemberRunner, messages::Inbox};
use crate::meter::{LogMeter, ThroughputLog};

const PERIOD: Duration = Duration::from_secs(1);
/// The variable that says how many steps a throughput log will come to.
const STEPS: &str = "SCHEDHOST_STEPS";

pub(super) struct MetricsCollector<'a> {
    runner: &'a MemberRunner,
    process: &'a Process,
    inbox: &'a Inbox,
    rank: u32,
    /// Only a member's first process warns, since the others usually print the same.
    warns: bool,
    logs: LogMeter<'a>,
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
        let total = plan.env.get(STEPS).and_then(|total| total.parse().ok());
        let logs = LogMeter::new(logs.clone(), &runner.job.spec.log_metrics);
        let steps = ThroughputLog::new(total);
        let warns = index == 0;
        Self { runner, process, inbox, rank: plan.rank, warns, logs, steps, sent: Metrics::new() }
    }

    /// While the process runs. Cancelling it loses nothing.
    pub async fn keep_up(&mut self) -> Infallible {
        let mut watch = self.process.watch();
        loop {
            tokio::time::sleep(PERIOD).await;
            self.read_steps(&watch.until(|_| true).await).await;
            let logged = self.logs.catch_up().await;
            self.send(logged);
        }
    }

    /// Once it has ended, and its logs and messages have been read.
    pub async fn finish(mut self, status: &Status) {
        self.read_steps(status).await;
        let logged = self.logs.finish().await;
        for (name, doubt) in self.logs.doubts().filter(|_| self.warns) {
            if !self.inbox.reported.borrow().contains_key(name) {
                self.runner
                    .note(Level::Warning, format!("the metric {name} is ambiguous: {doubt}"));
            }
        }
        self.send(logged);
    }

    /// The job may do anything with that file, so failing to read it is no fault.
    async fn read_steps(&mut self, status: &Status) {
        let size = status.throughput_log;
        while size <= self.runner.job.spec.limits.log_bytes
            && let offset = self.steps.offset(size)
            && offset < size
            && let Ok(piece) = self.process.read_throughput_log(offset, size).await
        {
            self.steps.feed(&piece);
        }
    }

    /// What the process said on purpose outranks its logs, and those its throughput log.
    fn send(&mut self, logged: Metrics) {
        let mut latest = self.steps.metrics();
        latest.extend(logged);
        latest.extend(self.inbox.reported.borrow().clone());
        let is_new = |(name, value): &(String, f64)| {
            self.sent.get(name).is_none_or(|sent| sent.total_cmp(value).is_ne())
        };
        let metrics: Metrics = latest.clone().into_iter().filter(is_new).collect();
        if !metrics.is_empty() {
            let (member, rank) = (self.runner.member.id, self.rank);
            self.runner.services.input(Input::Reported { member, rank, metrics });
        }
        self.sent = latest;
    }
}
