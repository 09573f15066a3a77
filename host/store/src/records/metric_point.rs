//! The record of one value in a metric's series.

use schedhost_core as domain;
use serde::{Deserialize, Serialize};

use super::{Record, Timestamp};

/// The time, the attempt, the step and the value. They are stored as an array, because their names
/// would take more room than they do. A new field must come last.
#[derive(Serialize, Deserialize)]
pub(crate) struct MetricPoint(Timestamp, usize, Option<u64>, f64);

impl Record<domain::MetricPoint> for MetricPoint {
    fn from_value(point: &domain::MetricPoint) -> Self {
        let domain::MetricPoint { at, attempt, step, value } = *point;
        Self(at.0, attempt, step, value)
    }

    fn into_value(self) -> domain::MetricPoint {
        let Self(at, attempt, step, value) = self;
        domain::MetricPoint { at: at.into_value(), attempt, step, value }
    }
}
