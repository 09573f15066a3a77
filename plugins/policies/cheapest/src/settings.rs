//! The policy's settings and their defaults.

use schedhost_sdk::acquisition::{HOUR, MINUTE, Span};

#[derive(serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cheapest {
    /// The run time that is assumed for a job with no estimate.
    pub horizon: Span,
    /// How long a rental with no work is kept.
    pub idle: Span,
    pub max_machines: Option<u32>,
    /// How long a gang keeps its rentals while its other machines are unavailable.
    pub patience: Span,
    /// How old a market's offers may be.
    pub refresh: Span,
}

impl Default for Cheapest {
    fn default() -> Self {
        Self {
            horizon: Span(HOUR),
            idle: Span(0),
            max_machines: None,
            patience: Span(10 * MINUTE),
            refresh: Span(MINUTE / 2),
        }
    }
}
