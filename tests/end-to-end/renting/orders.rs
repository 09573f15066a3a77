//! Tests cloud orders that go wrong, and machines that belong to somebody else.

use std::fs;

use serde_json::json;

use super::{Rig, TOTAL};
use crate::world::{GATE, assert_contains, each};

on_both_clouds!(
    a_lost_reply_makes_no_second_machine,
    an_order_that_arrives_after_it_was_given_up_is_destroyed_unused,
    failed_listings_and_destroys_lose_track_of_nothing,
    a_machine_that_never_accepts_the_login_is_replaced,
    down_all_needs_no_state_and_leaves_other_peoples_machines_alone,
);

const NOTE_MACHINE: &str = "command = 'echo $SCHEDHOST_MACHINE >> @OUT@/ran'";

fn a_lost_reply_makes_no_second_machine(rig: Rig) {
    let rig = rig.with_job(NOTE_MACHINE);
    rig.cloud.set(json!({ "listing_lag": 1 }));
    for (kind, error) in [("drop", None), ("error_after", Some("bad_gateway"))] {
        let mut fault = json!({ "call": rig.create_call(), "kind": kind });
        if let Some(error) = error {
            fault["error"] = error.into();
        }
        rig.cloud.fault(fault);
        rig.run(&["run"]).exits(0);
    }
    assert_eq!((rig.instances().len(), rig.read("ran").as_str()), (2, "sky-1\nsky-2\n"));
    rig.assert_cleaned_up(TOTAL);
}

fn an_order_that_arrives_after_it_was_given_up_is_destroyed_unused(rig: Rig) {
    let rig = rig.with_job(&format!("command = 'echo $HOME >> @OUT@/ran; {GATE}'"));
    rig.cloud.fault(json!({ "call": rig.create_call(), "kind": "late", "delay": 8 }));
    let run = rig.start(&["run"]);
    run.await_stderr("is an untracked machine");
    let stray = rig.await_instance("gone");
    rig.open_gate();
    run.finish().exits(0).says(&["may or may not exist", "was never created"]);
    let ran = rig.read("ran");
    assert!(ran.lines().count() == 1 && ran.trim() != stray["home"], "{ran}");
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn a_duplicate_is_destroyed_unused() {
    let rig = rig!(Vast).with_job(NOTE_MACHINE);
    rig.cloud.fault(json!({ "call": "create", "kind": "twice" }));
    rig.run(&["run"]).exits(0);
    assert_eq!((rig.instances().len(), rig.read("ran").as_str()), (2, "sky-1\n"));
    rig.assert_cleaned_up(TOTAL);
}

fn failed_listings_and_destroys_lose_track_of_nothing(rig: Rig) {
    let rig = rig.with_job(&format!("command = 'touch @OUT@/up; {GATE}'"));
    let failing =
        |call| json!({ "call": call, "kind": "error", "error": "server_error", "times": 3 });
    let run = rig.start(&["run", "--json"]);
    rig.await_file("up");
    rig.cloud.fault(json!([failing("list"), failing(rig.destroy_call())]));
    schedhost_test_support::wait::until("the listings have failed", || {
        rig.cloud.ledger()["faults"].as_array().unwrap().len() == 1
    });
    rig.open_gate();
    assert_eq!(run.finish().exits(0).job()["attempts"], 1);
    assert_eq!(rig.instances().len(), 1);
    assert!(rig.request_count(rig.destroy_call()) > 3);
    rig.assert_cleaned_up(TOTAL);
}

fn a_machine_that_never_accepts_the_login_is_replaced(rig: Rig) {
    rig.add_cloud("boot = '12s'", Some(TOTAL));
    rig.add_job(NOTE_MACHINE);
    rig.cloud.fault(json!({ "call": rig.create_call(), "kind": "never_admits" }));
    rig.run(&["run"]).exits(0).says(&[
        "sky-1 timed out after",
        "waiting for an SSH login",
        "rejects our key",
    ]);
    assert!(!rig.read("ran").contains("sky-1"));
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn an_offer_that_is_gone_or_fails_gives_way_to_the_next() {
    let rig = rig!(Vast).with_job(NOTE_MACHINE);
    rig.cloud.fault(json!([
        { "call": "create", "kind": "error", "error": "rate_limit" },
        { "call": "create", "kind": "error", "error": "offer_gone" },
        { "call": "create", "kind": "failed_yet_created" },
    ]));
    rig.run(&["run"]).exits(0);
    assert_eq!(each(&rig.instances(), "offer"), json!([2, 3]));
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn a_zone_that_is_out_of_stock_gives_way_to_the_next() {
    let rig = rig!(Gce).with_job(NOTE_MACHINE);
    rig.cloud.set(json!({ "stock": { "*": 0, "us-central1-c": 1 } }));
    let job = rig.run(&["run", "--json"]).exits(0).job();
    let last = job["rentals"].as_array().unwrap().last().unwrap().clone();
    assert_eq!(last["zone"], "us-central1-c");
    // A job's share of a machine's cost is a quotient, so its last digit may differ.
    let [total, rental] = [&job, &last].map(|item| item["cost_usd"].as_f64().unwrap());
    assert!((total - rental).abs() < 1e-9, "the job cost {total}, and its one machine {rental}");
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn a_bad_key_or_no_credit_stops_renting_and_says_so() {
    let rig = rig!(Vast).with_job(NOTE_MACHINE);
    let mut run = rig.command(&["run"]);
    let run = crate::world::Running::start(run.env("VAST_API_KEY", "wrong"));
    run.finish().exits(2).says(&["Invalid user key"]);

    rig.cloud.fault(json!({ "call": "create", "kind": "error", "error": "no_credit" }));
    rig.run(&["run"]).exits(1).says(&["renting on sky has stopped", "lacks credit"]);
    assert_eq!(rig.request_count("create"), 1);
    rig.run(&["resume"]).exits(0);
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn a_changed_host_key_is_refused_and_the_machine_given_up() {
    let rig = rig!(Vast);
    rig.add_cloud("lost_after = '2s'", Some(TOTAL));
    rig.add_job(&format!("command = 'touch @OUT@/up; {GATE}'"));
    let run = rig.start(&["run"]);
    rig.await_file("up");
    let id = rig.await_instance("running")["id"].clone();
    for control in ["offline", "rekey", "resume"] {
        rig.cloud.post(control, json!({ "id": id }));
    }
    run.await_stderr("sky-2 is ready");
    rig.open_gate();
    run.finish().exits(0).says(&["not this rental's"]);
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn down_cancels_and_releases_and_names_what_it_could_not() {
    let rig = rig!(Vast).with_job(&format!("command = 'touch @OUT@/up; {GATE}'"));
    rig.ok(&["run", "--detach"]);
    rig.await_file("up");
    rig.cloud
        .fault(json!({ "call": "destroy", "kind": "error", "error": "bad_key", "times": null }));
    let label = rig.await_instance("running")["label"].as_str().unwrap().to_owned();
    rig.run(&["down"]).exits(1).says(&["Cancelling job 1", "may still cost", "by hand", &label]);
    rig.cloud.post("clear", json!({}));
    rig.run(&["down"]).exits(0).says(&["Nothing is rented"]);
    assert_eq!(rig.job("1")["state"], "cancelled");
    rig.assert_cleaned_up(TOTAL);
}

fn down_all_needs_no_state_and_leaves_other_peoples_machines_alone(rig: Rig) {
    let rig = rig.with_job(&format!("command = 'touch @OUT@/up; {GATE}'"));
    let colleagues = "schedhost-0badcafe-12345678-1-0";
    rig.cloud.post("plant", json!({ "label": "by-hand" }));
    let mut plant = json!({ "label": colleagues });
    if rig.provider == super::Provider::Gce {
        plant["labels"] = json!({ "schedhost": colleagues });
    }
    rig.cloud.post("plant", plant);
    let state = rig.project().join(".schedhost");
    for is_deleted in [false, true] {
        let run = rig.start(&["run"]);
        rig.await_file("up");
        run.kill();
        fs::remove_file(rig.out("up")).unwrap();
        // On another computer there would be no backup either.
        fs::remove_dir_all(rig.home().join(".local/state")).unwrap();
        if is_deleted {
            fs::remove_dir_all(&state).unwrap();
        } else {
            fs::write(state.join("db/db"), "damaged").unwrap();
            rig.run(&["down"]).exits(2).says(&["down --all"]);
        }
        let down = rig.run(&["down", "--all", "--yes"]).exits(0);
        assert_contains(&down.stderr, &["Destroyed schedhost-", "--owner 0badcafe"]);
        rig.assert_cleaned_up(TOTAL);
        if is_deleted {
            assert!(!state.exists(), "`down --all` made a state folder");
        } else {
            fs::remove_dir_all(&state).unwrap();
        }
    }
    assert_eq!(rig.cloud.ledger()["live"], 2);
}
