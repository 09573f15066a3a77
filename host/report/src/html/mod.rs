//! The HTML report. All text passes through maud's escaping; only the style sheet does not.

mod comparison;
mod curves;
mod elements;
mod job;
mod lanes;
mod rentals;
mod sweep;
mod usage;

use schedhost_core::{Timestamp, counted};

pub use self::comparison::{Comparison, PolicyResults, comparison};
use self::elements::{date, document};
use crate::{History, format};

/// Renders one self-contained page, which needs no script and makes no request.
///
/// Several jobs get an overview of all, then details of a few, failed ones first.
pub fn html(jobs: &[History], now: Timestamp) -> String {
    let (title, body) = match jobs {
        [only] => (format::name(&only.job.spec.name), job::page(only, now)),
        _ => (counted(jobs.len(), "job"), sweep::page(jobs, now)),
    };
    document(&title, &body, &format!("As of {}", date(now)))
}
