//! Shows people what their jobs did: a text Gantt chart, a text summary and an HTML report.
//!
//! Each is a pure function of the jobs' records and the time.

mod axis;
mod html;
mod text;
mod timeline;
mod words;

use std::collections::BTreeMap;

use itertools::Itertools;
use schedhost_core::{Event, Job, Rental, Round, State, Timestamp};

pub use html::{Comparison, Contestant, comparison, html};
pub use text::{gantt, summary};

const MOST_DETAILED: usize = 10;

/// All that is recorded of one job.
#[derive(Clone, Copy, Debug)]
pub struct History<'a> {
    pub job: &'a Job,
    /// In any order.
    pub events: &'a [Event],
    /// In the order of their numbers.
    pub rounds: &'a [Round],
    pub rentals: &'a [Rental],
    /// The end of a failed process's stderr, such as a traceback.
    pub error_output: Option<&'a str>,
    /// Each value that its log gave a metric, in order.
    pub logged: Option<&'a BTreeMap<String, Vec<f64>>>,
}

impl History<'_> {
    fn has_failed(&self) -> bool {
        self.job.state() == State::Failed
    }

    /// Its share of its rentals' cost, if it had any.
    fn cost(&self, now: Timestamp) -> Option<f64> {
        self.rentals.iter().map(|rental| rental.cost_to(self.job.id, now)).reduce(|a, b| a + b)
    }

    fn reason(&self) -> Option<&str> {
        self.job.ending.as_ref()?.reason.as_deref()
    }
}

/// The jobs that a page describes in full, which alone need their `error_output` and `logged`.
pub fn in_detail<'a, 'b>(jobs: &'a [History<'b>]) -> Vec<&'a History<'b>> {
    foremost(jobs, MOST_DETAILED, History::has_failed)
}

/// At most `limit` of the items, the urgent ones first.
fn foremost<T>(items: &[T], limit: usize, is_urgent: impl Fn(&T) -> bool) -> Vec<&T> {
    items.iter().sorted_by_key(|item| !is_urgent(item)).take(limit).collect()
}
