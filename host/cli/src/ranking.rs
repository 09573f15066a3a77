//! Sorts jobs by a metric.

use std::{cmp::Ordering, convert::Infallible, str::FromStr};

use anyhow::{Result, ensure};
use itertools::Itertools;
use schedhost_api::views::JobView;

use schedhost_spec::config::suggestion;

/// A sort order. `loss` is lowest first and `-accuracy` highest first, as in the system's `ps`.
#[derive(Clone)]
pub struct Ranking {
    pub metric: String,
    is_descending: bool,
}

impl FromStr for Ranking {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        let metric = text.strip_prefix(['-', '+']).unwrap_or(text).to_owned();
        Ok(Self { metric, is_descending: text.starts_with('-') })
    }
}

impl Ranking {
    /// Sorts the jobs by the metric. Jobs that have no value for it come last.
    pub fn sort(&self, jobs: &mut [JobView]) -> Result<()> {
        let known = jobs.iter().flat_map(|job| {
            job.metrics.keys().chain(job.log_metrics.iter().map(|metric| &metric.name))
        });
        let known = known.map(String::as_str).unique().collect_vec();
        ensure!(
            jobs.is_empty() || known.contains(&self.metric.as_str()),
            "none of these jobs has a metric {}; {}",
            self.metric,
            suggestion(&self.metric, known)
        );
        let value = |job: &JobView| job.metrics.get(&self.metric).copied();
        jobs.sort_by(|a, b| self.compare(value(a), value(b)));
        Ok(())
    }

    fn compare(&self, a: Option<f64>, b: Option<f64>) -> Ordering {
        match (a, b) {
            (Some(a), Some(b)) if self.is_descending => b.total_cmp(&a),
            (Some(a), Some(b)) => a.total_cmp(&b),
            _ => b.is_some().cmp(&a.is_some()),
        }
    }
}
