//! Replays real clusters' traces, and compares the results with independently computed figures.

use std::path::Path;

use schedhost_compat::{table::Table, trace};
use schedhost_sim::{Cluster, Delays, replay};
use schedhost_test_support::suite;
use serde_json::json;

use crate::{arrival, policy};

fn reproduces(name: &str) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/traces");
    if !folder.is_dir() {
        return suite::skip("published traces", "../shared/data/traces");
    }
    let (table, [file, gpus, policy_name, avg_jct, makespan]) = Table::read(
        &folder.join("expected.csv"),
        [&["trace"], &["gpus"], &["policy"], &["avg_jct_s"], &["makespan_s"]],
    )
    .unwrap();
    let rows = table.rows().map(Result::unwrap).filter(|row| row.text(policy_name) == name);
    let rows: Vec<_> = rows.collect();
    assert!(!rows.is_empty());
    for row in rows {
        let entries = trace::read(&folder.join(row.text(file)), &[]).unwrap();
        let jobs = entries.iter().map(|job| {
            arrival(job.submitted.as_millis() as u64, job.duration.as_millis() as u64, job.gpus)
        });
        let jobs: Vec<_> = jobs.collect();
        let cluster = Cluster::pool(row.whole(gpus).unwrap());
        let outcome = replay(&jobs, &cluster.unwrap(), policy(name, json!({})), Delays::default());
        let figures = outcome.unwrap().figures();
        assert_eq!(
            [format!("{:.3}", figures.avg_jct), figures.makespan.to_string()],
            [row.text(avg_jct), row.text(makespan)],
            "line {}",
            row.line
        );
    }
}

#[test]
fn fifo() {
    reproduces("fifo");
}

#[test]
fn srtf() {
    reproduces("srtf");
}

#[test]
fn las() {
    reproduces("las");
}
