//! A metric that a job prints, and that the host is asked to read from its log.

use std::str::FromStr;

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
    #[default]
    Raw,
    /// The value is a fraction of one, and is shown as a percentage.
    Percentage,
}

impl LogMetric {
    pub const MAX_PER_JOB: usize = 32;
    const MAX_NAME_BYTES: usize = 64;
}

/// Parses `NAME` or `NAME:FORMAT`.
impl FromStr for LogMetric {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, format) = text.rsplit_once(':').unwrap_or((text, "RAW"));
        let format = match format.trim().to_uppercase().as_str() {
            "RAW" => MetricFormat::Raw,
            "PERCENTAGE" => MetricFormat::Percentage,
            _ => return Err(format!("in {text:?}, the format must be RAW or PERCENTAGE")),
        };
        let name = name.trim();
        if !(1..=Self::MAX_NAME_BYTES).contains(&name.len())
            || name.contains(|c: char| c.is_control() || "=,".contains(c))
        {
            return Err(format!(
                "{text:?} is not a valid metric; give one name of up to {} bytes, as the log has \
                 it before the value, such as \"loss\" or \"accuracy:PERCENTAGE\"",
                Self::MAX_NAME_BYTES
            ));
        }
        Ok(Self { name: name.to_owned(), format })
    }
}

impl MetricFormat {
    /// Formats a value such as `93.25%`. Returns `None` for a value that is shown as a plain
    /// number, which includes one that the job printed as a percentage already.
    pub fn as_percentage(self, value: f64) -> Option<String> {
        (self == Self::Percentage && value.abs() <= 1.0).then(|| format!("{:.2}%", value * 100.0))
    }
}
