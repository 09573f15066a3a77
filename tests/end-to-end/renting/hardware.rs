//! Tests rented machines that do not have what their offers promised.

use serde_json::{Value, json};

use super::{Rig, TOTAL};
use crate::world::{GATE, assert_contains};

on_both_clouds!(
    a_machine_that_differs_from_its_offer_is_replaced_before_the_job_runs,
    a_driver_gets_time_to_load,
    a_job_without_gpus_keeps_a_machine_whose_driver_is_broken,
);

const NOTE_MACHINE: &str = "echo $SCHEDHOST_MACHINE >> @OUT@/ran";

/// Returns a fault that makes the fake cloud create its next instance with this flaw.
fn flaw(rig: &Rig, kind: &str) -> Value {
    json!({ "call": rig.create_call(), "kind": kind })
}

fn a_machine_that_differs_from_its_offer_is_replaced_before_the_job_runs(rig: Rig) {
    rig.add_cloud("poll = '100ms'", Some(TOTAL));
    rig.add_job(&format!("command = '{NOTE_MACHINE}'\ngpus = 1"));
    let pairs = [
        [("broken_driver", "nvidia-smi failed: NVIDIA-SMI has"), ("wrong_gpu", "GTX 1060, not")],
        [("old_driver", "runs CUDA 11.4, not"), ("small_disk", "its disk holds")],
        [("missing_gpu", "No devices were found"), ("no_driver", "nvidia-smi is not installed")],
    ];
    for (pair, job) in pairs.into_iter().zip(["1", "2", "3"]) {
        rig.cloud.fault(pair.iter().map(|(kind, _)| flaw(&rig, kind)).collect());
        let reasons = pair.map(|(_, reason)| reason);
        rig.run(&["run"]).exits(0).says(&["failed its check"]).says(&reasons);
        assert_contains(&rig.ok(&["show", job]), &reasons);
    }
    assert_eq!(rig.read("ran"), "sky-3\nsky-6\nsky-9\n");
    rig.assert_cleaned_up(TOTAL);
}

fn a_driver_gets_time_to_load(rig: Rig) {
    rig.add_cloud("poll = '2s'", Some(TOTAL));
    rig.add_job(&format!("command = 'nvidia-smi -L && {NOTE_MACHINE}'\ngpus = 1"));
    rig.cloud.fault(json!({ "call": rig.create_call(), "kind": "slow_driver", "delay": 6 }));
    rig.run(&["run"]).exits(0);
    assert_eq!((rig.instances().len(), rig.read("ran").as_str()), (1, "sky-1\n"));
    rig.assert_cleaned_up(TOTAL);
}

fn a_job_without_gpus_keeps_a_machine_whose_driver_is_broken(rig: Rig) {
    let rig = rig.with_job(&format!("command = '{NOTE_MACHINE}'"));
    rig.cloud.fault(flaw(&rig, "broken_driver"));
    rig.run(&["run"]).exits(0);
    assert_eq!(rig.read("ran"), "sky-1\n");
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn a_later_job_gets_no_gpu_that_failed_the_check() {
    let rig = rig!(Vast);
    rig.add_cloud("", None);
    rig.configure(&format!("[budget]\ntotal = {TOTAL}\nmachines = 1"));
    rig.cloud.fault(flaw(&rig, "broken_driver"));
    rig.detach(&["--cloud", "sky"], &format!("touch @OUT@/up; {GATE}"));
    rig.await_file("up");
    let second = rig.detach(&["--cloud", "sky", "--gpus", "1"], NOTE_MACHINE);
    rig.open_gate();
    rig.ok(&["wait", &second]);
    assert_eq!(rig.read("ran"), "sky-2\n");
    rig.ok(&["down", "--yes"]);
}

#[test]
fn a_bad_offer_is_not_taken_again_and_a_run_of_them_fails_the_job() {
    let rig = rig!(Vast).with_job(&format!("command = '{NOTE_MACHINE}'\ngpus = 1"));
    let offer = |id: u32| json!({ "id": id, "dph_base": id, "flaw": "wrong_gpu" });
    rig.cloud.set(json!({ "offers": (1..=7).map(offer).collect::<Value>() }));
    rig.run(&["run"]).exits(1).says(&["too many machines failed in a row", "GTX 1060"]);
    let prices: Vec<_> =
        rig.instances().iter().map(|instance| instance["price"].as_f64().unwrap()).collect();
    assert!(prices.len() == 5 && prices.is_sorted_by(|one, next| one < next), "{prices:?}");
    assert_eq!(rig.read("ran"), "");
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn a_machine_that_has_run_a_job_is_not_checked_again() {
    let rig = rig!(Vast);
    rig.add_cloud("poll = '100ms'", Some(TOTAL));
    rig.add_job(&format!("command = '{NOTE_MACHINE}; {GATE}'\ngpus = 1"));
    let run = rig.start(&["run"]);
    rig.await_file("ran");
    run.kill();

    // The machine's GPU changes while the host is away.
    let home = rig.await_instance("running")["home"].as_str().unwrap().to_owned();
    let file = format!("{home}/../hardware.json");
    let mut hardware: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    hardware["name"] = "NVIDIA GeForce GTX 1060".into();
    std::fs::write(file, hardware.to_string()).unwrap();
    rig.open_gate();
    rig.ok(&["wait", "1"]);
    assert_eq!((rig.instances().len(), rig.read("ran").as_str()), (1, "sky-1\n"));
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn an_image_that_loads_nowhere_is_paid_for_and_not_tried_without_end() {
    let rig = rig!(Vast).with_job("command = 'true'");
    let offer = |id: u32| json!({ "id": id, "dph_base": id, "flaw": "failing_pull" });
    rig.cloud.set(json!({ "offers": (1..=7).map(offer).collect::<Value>(), "download_gb": 8 }));
    let run = rig.run(&["run", "--json"]).exits(1);
    let job = run.says(&["too many machines failed in a row", "unexpected EOF"]).job();
    assert_eq!(rig.instances().len(), 5);
    let bill = rig.cloud.ledger()["bill"].as_f64().unwrap();
    assert!(bill > 0.1 && job["cost_usd"].as_f64().unwrap() >= bill, "{job} for {bill}");
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn a_machine_that_is_loading_its_image_gets_longer_than_boot() {
    let rig = rig!(Vast);
    rig.add_cloud("boot = '12s'", Some(TOTAL));
    rig.cloud.set(json!({ "boot_delay": 14 }));
    rig.add_job("command = 'true'");
    rig.run(&["run"]).exits(0);
    assert_eq!(rig.instances().len(), 1);
    rig.assert_cleaned_up(TOTAL);
}
