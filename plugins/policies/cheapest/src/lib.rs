//! An acquisition policy that rents the cheapest machines that meet each job's needs.

mod plan;
mod round;
#[cfg(test)]
mod tests;

use schedhost_sdk::acquisition::{Buyer, HOUR, MINUTE, Marketplace, Span};

use crate::round::Round;

#[derive(serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Cheapest {
    /// The run time that is assumed for a job with no estimate.
    horizon: Span,
    /// How long a rental with no work is kept.
    idle: Span,
    max_machines: Option<u32>,
    /// How long a gang keeps its rentals while its other machines are unavailable.
    patience: Span,
    /// How old a market's offers may be.
    refresh: Span,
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

impl Buyer for Cheapest {
    fn acquire(&mut self, market: &mut Marketplace) {
        Round::new(self).run(market);
    }
}

schedhost_sdk::export_acquisition!(Cheapest);
