//! Tests real TensorFlow with a parameter server, on spot machines that `spot-train` rents.

use std::fs;

use schedhost_test_support::wait;
use serde_json::{Value, json};

use super::{Rig, TOTAL};
use crate::world::{assert_contains, checkout, each, require_env};

const BUDGET: f64 = 10.0 * TOTAL;
const JOB: &str = "
command = ['python', 'paced.py', '@OUT@', '--steps', '400', '--save-every', '0']
launcher = 'tf-config'
spot = true
on_loss = 'replace'
checkpoint = 'ckpt'
checkpoint_every = '500ms'
matrix = { zone = ['us-central1-a'] }
params.zones = ['us-central1-c']
params.roles.worker.zones = ['{zone}', 'us-central1-b']
params.roles.evaluator.zones = ['us-central1-f']
roles.chief = { leads = true }
roles.ps = { spot = false, on_loss = 'restart' }
roles.worker = { nodes = { min = 1, max = 2 } }
roles.evaluator = { follows_checkpoint = true, spot = false }
[acquisition]
plugin = 'policies/spot-train.wasm'
";

/// Waits until `count` members have trained and paused, and returns the instances of the latest
/// chief and of the latest worker 0.
fn await_held(rig: &Rig, count: usize) -> [Value; 2] {
    wait::until("the trainers are held", || rig.read("held").lines().count() == count);
    ["chief 0 ", "worker 0 "].map(|name| {
        let held = rig.read("held");
        let home = held.lines().rev().find_map(|line| line.strip_prefix(name)).unwrap();
        rig.instances().into_iter().find(|instance| instance["home"] == home).unwrap()
    })
}

#[test]
fn tensorflow_trains_through_a_stock_out_a_revoked_worker_and_a_revoked_chief() {
    let python = require_env!("jobs with TensorFlow", "SCHEDHOST_TEST_TENSORFLOW", "TensorFlow");
    let rig = rig!(Gce);
    let example = checkout().join("examples/parameter-server/train.py");
    rig.write("train.py", &fs::read_to_string(example).unwrap());
    rig.write("paced.py", include_str!("../scripts/paced_tensorflow.py"));
    rig.add_cloud("", Some(BUDGET));
    rig.add_job(JOB);
    rig.cloud.set(json!({ "path_prefix": python, "stock": { "us-central1-a": 0 } }));

    let run = rig.start(&["run", "--json"]);
    let victims = await_held(&rig, 3);
    wait::until("a checkpoint is home", || rig.job("1")["checkpoint"].is_string());
    for victim in victims {
        rig.cloud.post("revoke", json!({ "id": victim["id"] }));
    }
    let replacements = await_held(&rig, 5);
    rig.open_gate();

    let job = run.finish().exits(0).job();
    assert_eq!(job["attempts"], 1);
    assert!(job["metrics"]["step"].as_f64().unwrap() >= 400.0, "the last checkpoint is scored");
    assert!(job["metrics"]["accuracy"].as_f64().unwrap() > 0.85, "{}", job["metrics"]);
    assert_contains(&rig.ok(&["logs", "1"]), &["[chief 0] resumed at step", "[worker 1] joined"]);
    assert_eq!(each(&replacements, "zone"), json!(["us-central1-c", "us-central1-b"]));
    let tried = |request: &Value| {
        request["call"] == "insert" && request["path"].as_str().unwrap().contains("us-central1-a")
    };
    assert!(rig.cloud.ledger()["requests"].as_array().unwrap().iter().any(tried));
    let on_demand = rig.instances().into_iter().filter(|instance| instance["spot"] == false);
    assert_eq!(on_demand.count(), 2);
    rig.assert_cleaned_up(BUDGET);
}
