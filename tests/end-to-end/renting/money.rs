//! Budgets and expiries, with the host present.

use std::fs;

use serde_json::json;

use super::{PRICE, Rig, TOTAL};
use crate::world::assert_contains;

on_both_clouds!(near_the_total_the_job_saves_and_the_machine_goes);

fn near_the_total_the_job_saves_and_the_machine_goes(rig: Rig) {
    // GCE bills a minute at least, so less would rent nothing.
    let total = PRICE / 3600.0 * 64.0;
    rig.open("", Some(total));
    rig.write(
        "train.sh",
        "trap 'mkdir ckpt; echo last > ckpt/step; exit 0' TERM\nsleep 600 & wait",
    );
    rig.add_job("command = ['sh', 'train.sh']\ncheckpoint = 'ckpt'\nretries = 5");
    let job = rig.run(&["run", "--json"]).exits(1).job();
    assert_contains(job["reason"].as_str().unwrap(), &["budget of $0.64 ran out"]);
    let saved = fs::read_to_string(format!("{}/step", job["checkpoint"].as_str().unwrap()));
    assert_eq!(saved.unwrap(), "last\n");

    // What was spent counts across runs and hosts.
    rig.run(&["run"]).exits(2).says(&["nothing was rented", "budget"]);
    rig.run(&["resume"]).exits(1).says(&["budget"]);
    assert_eq!(rig.instances().len(), 1);
    rig.assert_settled(total);
}

#[test]
fn a_gang_beyond_the_hourly_or_machine_limit_rents_nothing() {
    for limit in [format!("per_hour = {}", PRICE * 2.5), "machines = 2".into()] {
        let rig = rig!(Vast);
        rig.open("", None);
        rig.configure(&format!("[budget]\n{limit}"));
        rig.add_job("command = 'true'\nnodes = 3\ngpus = 1");
        rig.run(&["run"]).exits(2).says(&["nothing was rented", "budget"]);
        assert_eq!(rig.requests("create"), 0);
    }
}

#[test]
fn a_machine_that_is_dearer_than_its_order_is_destroyed_unused() {
    let rig = rig!(Vast).with_job("command = 'echo $SCHEDHOST_MACHINE > @OUT@/ran'");
    rig.cloud.fault(json!({ "call": "create", "kind": "hold_before" }));
    let run = rig.start(&["run"]);
    schedhost_test_support::wait::until("it orders", || rig.cloud.ledger()["held"] != json!([]));
    let offers =
        [(1, PRICE * 2.0), (2, PRICE)].map(|(id, price)| json!({ "id": id, "dph_base": price }));
    rig.cloud.set(json!({ "offers": offers }));
    rig.cloud.post("release", json!({}));
    run.finish().exits(0).says(&["sky-1 costs $72.0", "agreed"]);
    assert_eq!(rig.read("ran"), "sky-2\n");
    rig.assert_settled(TOTAL);
}
