//! Tests the ways in which a job reports its progress.

use serde_json::json;

use crate::world::{GATE, World, assert_contains};

#[test]
fn a_log_line_shows_while_the_job_runs_and_the_last_counts_even_if_the_host_was_away() {
    let world = World::new();
    let line = format!(
        "echo 'schedhost: progress=1/4 throughput=12.5'; {GATE}; \
         seq -f 'schedhost: throughput=%g' 50000; printf 'schedhost: progress=100%%'; touch @OUT@/done"
    );
    let run = world.start(&["run", "--quiet", "--", &line]);
    world.await_shown("1", "progress 0.25");
    assert_contains(&world.ok(&["ps"]), &["progress 0.2500, throughput 12.5"]);
    run.kill();
    world.open_gate();
    world.await_file("done");

    let job = world.run(&["wait", "--json"]).exits(0).job();
    assert_eq!(job["metrics"], json!({ "progress": 1.0, "throughput": 50000.0 }));
    world.ok(&["report", "--output", "@OUT@/report.html"]);
    assert_contains(&world.read("report.html"), &["throughput"]);
}

#[test]
fn a_throughput_log_gives_steps_a_second() {
    let world = World::new();
    let line = "seq -f '%.2f 64.0' 1700000000 0.25 1700000009.75 >\"$TGS_LOG_FILE_PATH\"";
    let job = world.sh(&["--json", "--env", "SCHEDHOST_STEPS=80"], line).exits(0).job();
    assert_eq!(job["metrics"], json!({ "progress": 0.5, "throughput": 4.0 }));
}

#[test]
fn the_python_module_outranks_the_log() {
    schedhost_test_support::require!("progress from Python", "python3");
    let world = World::new();
    let script = "import schedhost\nfor step in range(30001): schedhost.progress(step, 40000)\n\
        print('schedhost: progress=0.1')";
    let job = world.run(&["run", "--json", "--", "python3", "-c", script]).exits(0).job();
    assert_eq!(job["metrics"]["progress"], 0.75);
    assert!(job["metrics"]["throughput"].as_f64().unwrap() > 0.0);
}
