//! Works out how long a job needs a rented machine.

use std::time::Duration;

use super::WIND_DOWN;
use crate::{CloudRules, JobSpec, Offer};

/// This is about the longest time limit that providers accept.
const LONGEST_TERM: Duration = Duration::from_hours(100 * 24);
/// The link speed that is assumed of an offer that states none, in megabits a second.
const ASSUMED_BANDWIDTH: f64 = 50.0;

/// Returns how long a machine that is rented for a job should be allowed to run.
///
/// Only `max_run` shortens that, since an `estimate` may be wrong. Each of the job's earlier
/// `attempts` adds time for setup, in case a slow setup used up its last lease.
pub(crate) fn term(spec: &JobSpec, offer: &Offer, rules: &CloudRules, attempts: usize) -> Duration {
    let bandwidth = offer.bandwidth.filter(|rate| *rate >= 1.0).unwrap_or(ASSUMED_BANDWIDTH);
    let megabits = spec.setup_traffic().inbound as f64 * 8e-6;
    let transfer = Duration::try_from_secs_f64(megabits / bandwidth).unwrap_or(LONGEST_TERM);
    let setup = rules.boot * 3 * (1 + attempts.min(30) as u32) + transfer;
    let with_overhead = |run: Duration| {
        let spans = [run, spec.grace, setup, WIND_DOWN];
        spans.into_iter().fold(Duration::ZERO, Duration::saturating_add).min(LONGEST_TERM)
    };
    let wanted = match (spec.max_run, spec.estimate) {
        (Some(limit), _) => with_overhead(limit),
        (None, Some(estimate)) => {
            with_overhead(estimate.saturating_add(estimate / 4)).max(rules.expiry)
        }
        (None, None) => rules.expiry,
    };
    if rules.jobs_may_outlast_expiry { wanted } else { wanted.min(rules.expiry) }
}
