//! Tests machines, costs and figures on traces that are small enough to work out by hand, and
//! tests that misbehaving policies are stopped.

use std::time::Duration;

use schedhost_core::Timestamp;
use schedhost_sim::{Arrival, Cluster, Delays, JobRecord, Outcome, Statistics, replay};
use serde_json::json;

use crate::{arrival, policy};

/// Builds a trace from each job's arrival time and duration in seconds, and its GPU count.
fn trace(jobs: &[(u64, u64, u32)]) -> Vec<Arrival> {
    jobs.iter().map(|&(at, duration, gpus)| arrival(at * 1000, duration * 1000, gpus)).collect()
}

fn run(name: &str, machines: &str, resume_delay: u64, jobs: &[(u64, u64, u32)]) -> Outcome {
    let delays = Delays { resume: Duration::from_secs(resume_delay), ..Delays::default() };
    replay(&trace(jobs), &machines.parse().unwrap(), policy(name, json!({})), delays).unwrap()
}

fn ends(outcome: &Outcome) -> Vec<u64> {
    outcome.jobs.iter().map(|(_, job)| job.finished.unwrap().0 / 1000).collect()
}

#[test]
fn a_job_that_fits_on_one_machine_is_not_split() {
    let jobs = [(0, 10, 3), (0, 10, 3), (0, 10, 2)];
    assert_eq!(ends(&run("fifo", "1x8", 0, &jobs)), [10, 10, 10]);
    assert_eq!(ends(&run("fifo", "2x4", 0, &jobs)), [10, 10, 20]);
}

#[test]
fn a_job_larger_than_a_machine_takes_whole_machines_and_then_the_rest() {
    let jobs = [(0, 10, 13), (0, 10, 3), (0, 10, 1), (0, 5, 16)];
    assert_eq!(ends(&run("fifo", "2x4,1x8", 0, &jobs)), [10, 10, 20, 25]);
}

#[test]
fn each_resumption_adds_its_delay_and_the_figures_add_up() {
    let outcome = run("srtf", "1x2", 5, &[(100, 40, 2), (110, 5, 1)]);
    let expected = Statistics {
        jobs: 2,
        avg_jct: 27.5,
        median_jct: 5.0,
        p95_jct: 50.0,
        p99_jct: 50.0,
        avg_wait: 5.0,
        max_wait: 10.0,
        makespan: 50.0,
        utilisation: 0.85,
        preemptions: 1,
    };
    assert_eq!(outcome.figures(), expected);
    let tenths =
        |means: Vec<f64>| means.iter().map(|mean| (mean * 10.0).round()).collect::<Vec<_>>();
    assert_eq!(tenths(outcome.gpus_at_work(outcome.makespan(), 5)), [20.0, 5.0, 20.0, 20.0, 20.0]);
    assert_eq!(tenths(outcome.jobs_waiting(outcome.makespan(), 2)), [4.0, 0.0]);
}

#[test]
fn times_too_long_to_add_up_still_have_a_mean() {
    let record = JobRecord { finished: Some(Timestamp(10_u64.pow(19))), ..JobRecord::default() };
    let figures = Outcome { gpus: 1, jobs: vec![(1, record); 2048] }.figures();
    assert_eq!((figures.avg_jct, figures.avg_wait), (1e16, 1e16));
}

#[test]
fn clusters_have_limits() {
    for text in ["", "8", "0x8", "8x0", "8x4,", "100001x1", "70000x70000"] {
        assert!(text.parse::<Cluster>().is_err(), "{text}");
    }
}

#[test]
fn a_misbehaving_policy_is_stopped_and_the_error_names_its_behaviour() {
    for (behaviour, expected_error) in [
        ("idle", "has stalled"),
        ("fidget", "loops on wake-ups"),
        ("dawdle", "no job got any work done"),
        ("churn", "without letting time pass"),
        ("invent_machine", "overruled: it tried to put job 1 on atlantis"),
        ("panic", "no idea what to do with job 1"),
    ] {
        let policy = policy("unruly.wasm", json!({ "vice": behaviour }));
        let cluster = Cluster::pool(1);
        let outcome = replay(&trace(&[(0, 1, 1)]), &cluster.unwrap(), policy, Delays::default());
        let (_, error) = outcome.unwrap_err();
        assert!(error.to_string().contains(expected_error), "{error}");
    }
}
