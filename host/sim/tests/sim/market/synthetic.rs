//! Tests acquisition policies on synthetic markets that are designed to be difficult.

use std::time::Duration;

use schedhost_sim::market::{Scenario, ScenarioError};
use serde_json::json;

use super::run;

const RULES: [&str; 3] = ["reserve", "uniform-progress", "greedy"];

/// Returns a scenario with ticks of an hour, spot at $1 and on demand at $3. The job is 4 h of work
/// within 8 h, and a changeover takes 30 min.
fn scenario(counts: &[u32]) -> Scenario<'_> {
    Scenario {
        tick: Duration::from_hours(1),
        counts,
        start_tick: 0,
        instances: 1,
        work: Duration::from_hours(4),
        deadline: Duration::from_hours(8),
        changeover: Duration::from_mins(30),
        spot_price: 1.0,
        on_demand_price: 3.0,
    }
}

#[test]
fn any_policy_is_billed_for_whole_ticks_and_for_the_whole_gang() {
    for plugin in ["cheapest", "spot-train"] {
        let scenario = Scenario { instances: 2, ..scenario(&[2, 2, 1, 2, 2, 2, 2, 2]) };
        let bill = run(&scenario, plugin, json!({}));
        // The job does 1.5 h of work on spot, and 2.5 h on demand after a second changeover.
        assert_eq!((bill.spot_ticks, bill.on_demand_ticks, bill.cost), (4, 6, 22.0), "{plugin}");
        assert_eq!(bill.finished, Some(Duration::from_hours(5)));
        assert_eq!((bill.changeovers, bill.revocations), (2, 1));
    }
}

#[test]
fn work_that_ends_as_spot_is_revoked_counts_as_done() {
    let scenario = Scenario { changeover: Duration::ZERO, ..scenario(&[1, 1, 1, 1, 0, 0, 0, 0]) };
    let bill = run(&scenario, "deadline", json!({}));
    assert_eq!((bill.cost, bill.changeovers, bill.met_deadline), (4.0, 1, true));
}

#[test]
fn the_bill_reports_a_job_that_is_late_or_never_runs() {
    let tight = Scenario { deadline: Duration::from_hours(4), ..scenario(&[1; 4]) };
    let bill = run(&tight, "deadline", json!({}));
    assert_eq!((bill.met_deadline, bill.finished), (false, Some(Duration::from_mins(270))));
    assert!(bill.remarks[0].contains("deadline is at risk"));

    let bill = run(&scenario(&[0; 8]), "spot-train", json!({ "on_demand": false }));
    assert_eq!((bill.met_deadline, bill.finished, bill.cost), (false, None, 0.0));
}

#[test]
fn spot_that_is_no_cheaper_is_not_waited_for() {
    let bill = run(&Scenario { spot_price: 4.0, ..scenario(&[1; 8]) }, "deadline", json!({}));
    assert_eq!((bill.spot_ticks, bill.on_demand_ticks), (0, 5));
}

#[test]
fn a_window_must_lie_within_its_trace() {
    assert_eq!(scenario(&[1; 7]).check(), Err(ScenarioError::ShortTrace { needs: 8, has: 7 }));
    let late = Scenario { start_tick: usize::MAX, ..scenario(&[1; 10]) };
    assert_eq!(late.check(), Err(ScenarioError::LateStart { last: 2 }));
}

#[test]
fn no_rule_misses_a_deadline_that_can_be_met() {
    for seed in 0..150 {
        let mut random = fastrand::Rng::with_seed(seed);
        let tick: u64 = random.choice([60, 195, 600, 3600]).unwrap();
        let changeover = random.choice([0, 1, tick / 3, tick, tick + 1, 2 * tick, 5 * tick - 1]);
        let changeover = changeover.unwrap();
        let work = random.u64(1..40 * tick);
        let ticks =
            (work + changeover).div_ceil(tick) + random.choice([0, 1, 2, 5, 12, 30]).unwrap();
        // Periods of spot may be just too short to use, long enough to tempt, or end very late.
        let longest = random.choice([1, changeover / tick + 1, 8, ticks]).unwrap();
        let instances = random.u32(1..4);
        let mut counts = Vec::new();
        let mut is_up = random.bool();
        while counts.len() < ticks as usize {
            let period = random.u64(1..=if is_up { longest } else { 6 }) as usize;
            counts.extend(std::iter::repeat_n(instances - u32::from(!is_up), period));
            is_up = !is_up;
        }
        let [tick, changeover, work, deadline] =
            [tick, changeover, work, ticks * tick + tick / 2].map(Duration::from_secs);
        let scenario =
            Scenario { tick, instances, work, deadline, changeover, ..scenario(&counts) };
        for rule in RULES {
            let bill = run(&scenario, "deadline", json!({ "rule": rule }));
            assert!(bill.met_deadline && bill.remarks.is_empty(), "{rule} {scenario:?} {bill:?}");
        }
    }
}
