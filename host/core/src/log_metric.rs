//! A metric that a job prints, and that the host is asked to read from its log.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogMetric {
    /// The metric's name, as the log spells it.
    pub name: String,
    pub format: MetricFormat,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum MetricFormat {
    /// The value is shown as a plain number.
    #[default]
    Raw,
    /// The value is a fraction of one, and is shown as a percentage.
    Percentage,
}

impl LogMetric {
    pub const MAX_PER_JOB: usize = 32;
}

impl MetricFormat {
    /// Formats a value such as `93.25%`. Returns `None` for a value that is shown as a plain
    /// number, which includes one that the job printed as a percentage already.
    pub fn as_percentage(self, value: f64) -> Option<String> {
        (self == Self::Percentage && value.abs() <= 1.0).then(|| format!("{:.2}%", value * 100.0))
    }
}
