//! Shows people what their jobs did: a text Gantt chart, a text summary and an HTML report.
//!
//! Each is a pure function of the jobs' records and the time.

mod axis;
mod format;
mod html;
mod text;
mod timeline;

use std::collections::BTreeMap;

use itertools::Itertools;
use schedhost_core::{Event, Job, Rental, Round, State, Timestamp};

pub use html::{Comparison, PolicyResults, comparison, html};
pub use text::{gantt, summary};

const MAX_DETAILED: usize = 10;

/// Everything that is recorded about one job.
#[derive(Clone, Copy, Debug)]
pub struct History<'a> {
    pub job: &'a Job,
    /// The job's events, in any order.
    pub events: &'a [Event],
    /// The job's rounds, in the order of their numbers.
    pub rounds: &'a [Round],
    pub rentals: &'a [Rental],
    /// The end of a failed process's stderr, such as a traceback.
    pub error_output: Option<&'a str>,
    /// The values of each metric that was read from the job's log, in order.
    pub logged: Option<&'a BTreeMap<String, Vec<f64>>>,
}

impl History<'_> {
    fn has_failed(&self) -> bool {
        self.job.state() == State::Failed
    }

    /// Returns the job's share of the cost of its rentals, if it had any.
    fn cost(&self, now: Timestamp) -> Option<f64> {
        self.rentals.iter().map(|rental| rental.cost_to(self.job.id, now)).reduce(|a, b| a + b)
    }

    fn reason(&self) -> Option<String> {
        self.job.ending.as_ref()?.reason_text()
    }
}

/// Returns the jobs that a page describes in full. Only these need `error_output` and `logged`.
pub fn detailed_jobs<'a, 'b>(jobs: &'a [History<'b>]) -> Vec<&'a History<'b>> {
    urgent_first(jobs, MAX_DETAILED, History::has_failed)
}

/// Returns at most `limit` of the items, the urgent ones first.
fn urgent_first<T>(items: &[T], limit: usize, is_urgent: impl Fn(&T) -> bool) -> Vec<&T> {
    items.iter().sorted_by_key(|item| !is_urgent(item)).take(limit).collect()
}
