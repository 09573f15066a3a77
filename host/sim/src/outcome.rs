//! The result of replaying a trace, and the statistics that are computed from it.

use std::time::Duration;

use itertools::Itertools;
use schedhost_core::Timestamp;

use crate::JobRecord;

#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// The number of GPUs in the cluster.
    pub gpus: u32,
    /// Each job's GPUs and record, in the order of submission.
    pub jobs: Vec<(u32, JobRecord)>,
}

/// The summary statistics of a replay. Times are in seconds. A job's completion time (JCT) runs
/// from its submission to its end, and its wait is the part of that time in which it did no work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Statistics {
    pub jobs: usize,
    pub avg_jct: f64,
    pub median_jct: f64,
    pub p95_jct: f64,
    pub p99_jct: f64,
    pub avg_wait: f64,
    pub max_wait: f64,
    /// The time from the first submission to the end of the last job.
    pub makespan: f64,
    /// The share of the cluster's GPU time, over the makespan, that did work.
    pub utilisation: f64,
    pub preemptions: usize,
}

impl Outcome {
    pub fn figures(&self) -> Statistics {
        let times = self.completion_times();
        // The nearest-rank method makes each percentile the actual time of some job.
        let percentile = |percent: usize| {
            let rank = (times.len() * percent).div_ceil(100);
            times.get(rank.saturating_sub(1)).map_or(0.0, Duration::as_secs_f64)
        };
        // The sums are in milliseconds, since many long times may overflow a `Duration`.
        let mean = |sum: u128| sum as f64 / 1e3 / times.len().max(1) as f64;
        let waits = self.records().map(|job| completion_time(job).saturating_sub(job.work));
        let makespan = self.makespan().as_secs_f64();
        let work = self.jobs.iter().map(|(gpus, job)| f64::from(*gpus) * job.work.as_secs_f64());
        let capacity = f64::from(self.gpus) * makespan;
        Statistics {
            jobs: times.len(),
            avg_jct: mean(times.iter().map(Duration::as_millis).sum()),
            median_jct: percentile(50),
            p95_jct: percentile(95),
            p99_jct: percentile(99),
            avg_wait: mean(waits.clone().map(|wait| wait.as_millis()).sum()),
            max_wait: waits.max().unwrap_or_default().as_secs_f64(),
            makespan,
            utilisation: if capacity > 0.0 { work.sum::<f64>() / capacity } else { 0.0 },
            preemptions: self.records().map(|job| job.intervals.len().saturating_sub(1)).sum(),
        }
    }

    /// Returns the jobs' completion times, shortest first.
    pub fn completion_times(&self) -> Vec<Duration> {
        self.records().map(completion_time).sorted_unstable().collect()
    }

    pub fn makespan(&self) -> Duration {
        let end = self.records().filter_map(|job| job.finished).max();
        end.unwrap_or_default().since(self.start())
    }

    /// Returns the mean number of working GPUs in each of `parts` equal parts of `span`.
    pub fn gpus_at_work(&self, span: Duration, parts: usize) -> Vec<f64> {
        let intervals = self.jobs.iter().flat_map(|(gpus, job)| {
            job.intervals.iter().map(|interval| (interval.start, interval.end, f64::from(*gpus)))
        });
        self.means(intervals, span, parts)
    }

    /// Returns the mean number of waiting jobs in each of `parts` equal parts of `span`.
    pub fn jobs_waiting(&self, span: Duration, parts: usize) -> Vec<f64> {
        let waits = self.records().flat_map(|job| {
            let stops = [job.submitted]
                .into_iter()
                .chain(job.intervals.iter().map(|interval| interval.end));
            stops.zip(&job.intervals).map(|(since, next)| (since, next.start, 1.0))
        });
        self.means(waits, span, parts)
    }

    /// Returns the time-weighted mean of the intervals' summed heights in each part of `span`.
    fn means(
        &self,
        intervals: impl Iterator<Item = (Timestamp, Timestamp, f64)>,
        span: Duration,
        parts: usize,
    ) -> Vec<f64> {
        let start = self.start();
        let span = span.max(Duration::from_millis(1));
        let position = |time: Timestamp| time.since(start).div_duration_f64(span) * parts as f64;
        let mut means = vec![0.0; parts];
        for (from, to, height) in intervals {
            let from = position(from);
            let to = position(to);
            for (part, mean) in
                means.iter_mut().enumerate().take(to.ceil() as usize).skip(from as usize)
            {
                *mean += height * (to.min(part as f64 + 1.0) - from.max(part as f64));
            }
        }
        means
    }

    fn start(&self) -> Timestamp {
        self.records().next().map(|job| job.submitted).unwrap_or_default()
    }

    fn records(&self) -> impl Iterator<Item = &JobRecord> + Clone {
        self.jobs.iter().map(|(_, record)| record)
    }
}

fn completion_time(job: &JobRecord) -> Duration {
    job.finished.unwrap_or_default().since(job.submitted)
}
