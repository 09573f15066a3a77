//! One value in the series of a job's metric.

use crate::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MetricPoint {
    /// When the scheduler received the report.
    pub at: Timestamp,
    /// The number of the attempt that reported the value, counted from 1.
    pub attempt: usize,
    /// The value of the metric `step` in the same report, if that is a whole number.
    pub step: Option<u64>,
    /// The value is always finite.
    pub value: f64,
}
