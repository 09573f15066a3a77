//! Replays markets measured on AWS, and compares the results with independently computed figures.

use std::path::Path;

use itertools::Itertools;
use schedhost_compat::{
    availability,
    table::{Row, Table},
};
use schedhost_sim::market::Scenario;
use schedhost_test_support::suite;
use serde_json::json;

use super::run;

/// Calls `check` with each row of `expected.csv` for one policy: its trace's name, its scenario,
/// and its figures by column. Returns whether the data is present.
fn for_each_window(
    policy: &str,
    mut check: impl FnMut(&str, &Scenario, &dyn Fn(&str) -> f64),
) -> bool {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/availability");
    if !folder.is_dir() {
        suite::skip("recorded spot markets", "../shared/data/availability");
        return false;
    }
    let (table, [trace, policy_name]) =
        Table::read(&folder.join("expected.csv"), [&["trace"], &["policy"]]).unwrap();
    let rows = table.rows().map(Result::unwrap).filter(|row| row.text(policy_name) == policy);
    let rows: Vec<Row> = rows.collect();
    assert!(!rows.is_empty());
    for row in rows {
        let figure = |name: &str| row.number(table.required(&[name]).unwrap()).unwrap();
        let seconds = |name| std::time::Duration::from_secs_f64(figure(name));
        let recording = availability::read(&folder.join(row.text(trace))).unwrap();
        let scenario = Scenario {
            tick: recording.tick,
            counts: &recording.counts,
            start_tick: figure("start_tick") as usize,
            instances: figure("instances") as u32,
            work: seconds("work_s"),
            deadline: std::time::Duration::from_hours(60),
            changeover: seconds("changeover_s"),
            spot_price: 0.9731,
            on_demand_price: 3.06,
        };
        assert_eq!(scenario.effective_deadline(), seconds("deadline_s"));
        check(row.text(trace), &scenario, &figure);
    }
    true
}

fn reproduces(policy: &str, rule: &str) {
    for_each_window(policy, |trace, scenario, figure| {
        let bill = run(scenario, "deadline", json!({ "rule": rule }));
        let each = |total: f64| total / f64::from(scenario.instances);
        let finish = bill.finished.unwrap().div_duration_f64(scenario.tick).ceil();
        assert_eq!(
            [each(bill.spot_ticks as f64), each(bill.on_demand_ticks as f64), finish],
            ["spot_ticks", "on_demand_ticks", "finish_tick"].map(figure),
            "{trace} from tick {}",
            scenario.start_tick
        );
        assert!((each(bill.cost) - figure("cost_usd")).abs() < 1e-4 && bill.met_deadline);
    });
}

#[test]
fn greedy_is_the_published_rule() {
    reproduces("greedy", "greedy");
}

#[test]
fn uniform_progress_is_the_published_rule() {
    reproduces("uniform_progress", "uniform-progress");
}

/// With `--nocapture`, this prints the figures in `docs/reference/performance.md`.
#[test]
fn the_default_rule_closes_three_tenths_of_the_gap_to_the_optimum() {
    let mut uniform = Vec::new();
    let mut costs = Vec::new();
    let has_data =
        for_each_window("uniform_progress", |_, _, figure| uniform.push(figure("cost_usd")));
    if !has_data {
        return;
    }
    for_each_window("optimum", |trace, scenario, figure| {
        let bill = run(scenario, "deadline", json!({}));
        let ours = bill.cost / f64::from(scenario.instances);
        let best = figure("cost_usd");
        assert!(bill.met_deadline && bill.remarks.is_empty() && ours > best - 1e-4, "{bill:?}");
        costs.push((trace.to_owned(), [uniform[costs.len()], ours, best]));
    });
    let share = |label: &str, counts: &dyn Fn(&str) -> bool| {
        let rows = costs.iter().filter(|(trace, _)| counts(trace)).collect_vec();
        let [uniform, ours, best] = [0, 1, 2]
            .map(|i| rows.iter().map(|(_, costs)| costs[i]).sum::<f64>() / rows.len() as f64);
        let share = (uniform - ours) / (uniform - best);
        println!("{label}: {uniform:.2} {ours:.2} {best:.2} {:.1}%", 100.0 * share);
        share
    };
    for trace in costs.iter().map(|(trace, _)| trace).dedup() {
        assert!(share(trace, &|other| other == trace) > 0.0);
        assert!(share("  without it", &|other| other != trace) >= 0.25);
    }
    assert!(share("all", &|_| true) >= 0.3);
}
