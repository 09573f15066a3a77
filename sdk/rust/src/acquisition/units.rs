//! Parses and formats times and amounts of money for users. Times are in milliseconds.

use std::time::Duration;

use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

/// One second, in milliseconds.
pub const SECOND: u64 = 1000;
/// One minute, in milliseconds.
pub const MINUTE: u64 = 60 * SECOND;
/// One hour, in milliseconds.
pub const HOUR: u64 = 60 * MINUTE;

/// A length of time in a setting, such as `"90s"` or `"1h 30m"`, as milliseconds. A bare number
/// is seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Span(pub u64);

impl Span {
    /// The cap on a span, which is longer than any rental, and short enough for sums not to
    /// overflow.
    const MAX: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_lowercase);
        let span = match text.parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) => humantime::parse_duration(&text).ok(),
        };
        span.map(|span| Self(span.min(Self::MAX).as_millis() as u64)).ok_or_else(|| {
            D::Error::custom(format!("expected a time such as \"90s\" or \"30m\", not {value}"))
        })
    }
}

/// Converts milliseconds to hours, for multiplying by a price.
pub fn hours(span: u64) -> f64 {
    span as f64 / HOUR as f64
}

/// Formats milliseconds in their two largest units, such as `4m 10s`.
pub fn brief(span: u64) -> String {
    match span / SECOND {
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m {}s", s / 60, s % 60),
        s @ ..86400 => format!("{}h {}m", s / 3600, s / 60 % 60),
        s => format!("{}d {}h", s / 86400, s / 3600 % 24),
    }
}

/// Formats an amount to the cent, or to a tenth of a cent if it is under a dollar.
pub fn dollars(amount: f64) -> String {
    let text = format!("${:.*}", if amount < 1.0 { 3 } else { 2 }, amount.max(0.0) + 0.0);
    text.strip_suffix('0').filter(|_| amount < 1.0).unwrap_or(&text).to_owned()
}
