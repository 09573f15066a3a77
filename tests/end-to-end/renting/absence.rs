//! Tests what happens to rentals when the host is away for longer than `unattended`.

use std::fs;

use schedhost_test_support::wait;
use serde_json::json;

use super::{Rig, TOTAL};
use crate::world::{GATE, assert_contains, each, output};

on_both_clouds!(
    a_finished_machine_stops_itself_and_is_started_for_its_results,
    workers_that_only_wait_stop_their_machines_and_carry_on_later,
    an_expired_machine_keeps_the_only_checkpoint_for_the_host,
    results_are_downloaded_although_the_total_has_been_passed,
);

const SHORT_UNATTENDED: &str = "unattended = '4s'";

/// Starts a job and kills the host, then waits until the job has finished and its machine stopped.
fn leave_a_finished_job(rig: &Rig) {
    rig.add_cloud(SHORT_UNATTENDED, Some(TOTAL));
    rig.add_job(&format!(
        "command = 'echo x >> @OUT@/up; {GATE}; echo done > result'\noutputs = ['result']"
    ));
    let run = rig.start(&["run"]);
    rig.await_file("up");
    run.kill();
    rig.open_gate();
    rig.await_instance("stopped");
}

fn a_finished_machine_stops_itself_and_is_started_for_its_results(rig: Rig) {
    leave_a_finished_job(&rig);
    // The results must also survive a host that is killed while it starts the machine again.
    rig.cloud.fault(json!({ "call": "start", "kind": "hold_after" }));
    let first = rig.start(&["wait"]);
    wait::until("it is started", || rig.cloud.ledger()["held"] != json!([]));
    first.kill();
    rig.cloud.post("release", json!({ "drop": true }));

    let job = rig.run(&["wait", "--json"]).exits(0).job();
    assert_eq!(fs::read_to_string(output(&job, "result")).unwrap(), "done\n");
    assert_eq!((rig.instances().len(), rig.read("up").as_str()), (1, "x\n"));
    let cost = job["cost_usd"].as_f64().unwrap();
    let bill = rig.cloud.ledger()["bill"].as_f64().unwrap();
    assert!(cost > bill - 1e-9, "{cost} for a bill of {bill}");
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn a_stopped_machine_that_cannot_start_is_replaced() {
    let rig = rig!(Vast);
    leave_a_finished_job(&rig);
    rig.cloud.set(json!({ "busy_offers": [1] }));
    let job = rig.run(&["wait", "--json"]).exits(0).says(&["cannot be started again"]).job();
    assert_eq!(fs::read_to_string(output(&job, "result")).unwrap(), "done\n");
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn a_host_that_was_only_asleep_does_the_same() {
    let rig = rig!(Vast);
    rig.add_cloud(SHORT_UNATTENDED, Some(TOTAL));
    rig.add_job(&format!(
        "command = 'touch @OUT@/up; {GATE}; date > result'\noutputs = ['result']"
    ));
    let run = rig.start(&["run", "--json"]);
    rig.await_file("up");
    run.signal(rustix::process::Signal::STOP);
    rig.open_gate();
    rig.await_instance("stopped");
    run.signal(rustix::process::Signal::CONT);
    let job = run.finish().exits(0).says(&["stopped itself"]).job();
    assert!(output(&job, "result").exists() && rig.instances().len() == 1);
    rig.assert_cleaned_up(TOTAL);
}

fn workers_that_only_wait_stop_their_machines_and_carry_on_later(rig: Rig) {
    rig.add_cloud(SHORT_UNATTENDED, Some(TOTAL));
    rig.write("counter.py", include_str!("../scripts/counter.py"));
    rig.add_job(
        "command = ['python', 'counter.py', '@OUT@', 'rnd.number == 2 and gate()']\nrounds = 3",
    );
    let run = rig.start(&["run"]);
    rig.await_file("waiting-0");
    run.kill();
    rig.open_gate();
    rig.await_instance("stopped");
    assert_eq!(rig.run(&["wait", "--json"]).exits(0).job()["metrics"]["w"], 3.0);
    rig.assert_cleaned_up(TOTAL);
}

fn an_expired_machine_keeps_the_only_checkpoint_for_the_host(rig: Rig) {
    rig.add_cloud(&format!("{SHORT_UNATTENDED}\nexpiry = '25s'"), Some(TOTAL));
    rig.add_job(&format!(
        "command = 'touch @OUT@/up; {GATE}; mkdir ckpt; echo 7 > ckpt/step; sleep 600'\n\
         checkpoint = 'ckpt'\nretries = 5"
    ));
    let run = rig.start(&["run"]);
    rig.await_file("up");
    run.kill();
    rig.open_gate();
    rig.await_instance("stopped");

    let job = rig.run(&["wait", "--json"]).exits(1).job();
    assert_contains(job["reason"].as_str().unwrap(), &["sky-1 expired after 25s", "`expiry`"]);
    let saved = fs::read_to_string(format!("{}/step", job["checkpoint"].as_str().unwrap()));
    assert_eq!(saved.unwrap(), "7\n");
    assert_eq!(each(&rig.instances(), "boots"), json!([2]));
    rig.assert_cleaned_up(TOTAL);
}

fn results_are_downloaded_although_the_total_has_been_passed(rig: Rig) {
    leave_a_finished_job(&rig);
    let config = fs::read_to_string(rig.project().join("schedhost.toml")).unwrap();
    rig.write("schedhost.toml", &config.replace(&format!("total = {TOTAL}"), "total = 0.01"));
    let job = rig.run(&["wait", "--json"]).exits(0).job();
    assert_eq!(fs::read_to_string(output(&job, "result")).unwrap(), "done\n");
    assert_eq!(rig.instances().len(), 1);
    rig.assert_cleaned_up(TOTAL);
}
