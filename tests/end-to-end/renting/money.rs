//! Tests budgets and expiries while the host is running.

use std::{fs, time::Duration};

use serde_json::json;

use super::{PRICE, Rig, TOTAL};
use crate::world::{GATE, assert_contains};

on_both_clouds!(near_the_total_the_job_saves_and_the_machine_is_released);

fn near_the_total_the_job_saves_and_the_machine_is_released(rig: Rig) {
    // GCE bills for at least a minute, so a smaller budget would rent nothing.
    let total = PRICE / 3600.0 * 64.0;
    rig.add_cloud("", Some(total));
    rig.write(
        "train.sh",
        "trap 'mkdir ckpt; echo last > ckpt/step; exit 0' TERM\nsleep 600 & wait",
    );
    rig.add_job("command = ['sh', 'train.sh']\ncheckpoint = 'ckpt'\nretries = 5");
    let job = rig.run(&["run", "--json"]).exits(1).job();
    assert_contains(job["reason"].as_str().unwrap(), &["budget of $0.64 ran out"]);
    let saved = fs::read_to_string(format!("{}/step", job["checkpoint"].as_str().unwrap()));
    assert_eq!(saved.unwrap(), "last\n");

    // Spending counts across runs and hosts. Money that was reserved but not spent may still pay
    // for a short run.
    let refused = (0..3).map(|_| rig.run(&["run"])).find(|run| run.code == Some(2));
    refused.unwrap().says(&["nothing was rented", "budget"]);
    let rented = rig.instances().len();
    rig.run(&["resume", "1"]).exits(1).says(&["budget"]);
    assert_eq!(rig.instances().len(), rented);
    rig.assert_cleaned_up(total);
}

#[test]
fn a_gang_beyond_the_hourly_or_machine_limit_rents_nothing() {
    for limit in [format!("per_hour = {}", PRICE * 2.5), "machines = 2".into()] {
        let rig = rig!(Vast);
        rig.add_cloud("", None);
        rig.configure(&format!("[budget]\n{limit}"));
        rig.add_job("command = 'true'\nnodes = 3\ngpus = 1");
        rig.run(&["run"]).exits(2).says(&["nothing was rented", "budget"]);
        assert_eq!(rig.request_count("create"), 0);
    }
}

#[test]
fn wait_applies_a_raised_total() {
    let rig = rig!(Vast);
    rig.add_cloud("", Some(0.64));
    rig.detach(&["--cloud", "sky"], &format!("touch @OUT@/up; {GATE}"));
    rig.await_file("up");
    let expiry = || {
        let listing = rig.run(&["rentals", "--json"]).exits(0).json();
        humantime::parse_rfc3339(listing["rentals"][0]["expiry"].as_str().unwrap()).unwrap()
    };
    let before = expiry();

    let config = fs::read_to_string(rig.project().join("schedhost.toml")).unwrap();
    rig.write("schedhost.toml", &config.replace("total = 0.64", &format!("total = {TOTAL}")));
    let waiting = rig.start(&["wait"]);
    // The expiry is extended only when the job would otherwise be stopped.
    let is_extended = || expiry() > before + Duration::from_mins(30);
    schedhost_test_support::wait::until("the expiry is later", is_extended);
    rig.open_gate();
    waiting.finish().exits(0);
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn the_plan_names_a_job_whose_price_it_does_not_limit() {
    let rig = rig!(Vast);
    rig.add_cloud("", None);
    rig.configure(
        "[budget]\nmachines = 1\n\
         [jobs.first]\ncommand = 'true'\ncloud = 'sky'\ngpus = 1\n\
         [jobs.second]\ncommand = 'true'\ncloud = 'sky'\ngpus = 1\ndisk = 40",
    );
    rig.run(&["run"]).exits(2).says(&["job second may rent later at any price"]);
    let limited = rig.run(&["run", "--max-price", "50"]).exits(2).says(&["add --yes"]);
    assert!(!limited.stderr.contains("any price"), "{}", limited.stderr);
}

#[test]
fn a_machine_that_costs_more_than_its_order_is_destroyed_unused() {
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
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn an_image_is_paid_for_and_one_beyond_the_total_is_never_ordered() {
    let rig = rig!(Vast);
    let offers = |price: f64| json!([{ "id": 1, "dph_base": 0.3, "inet_down_cost": price }]);
    rig.cloud.set(json!({ "offers": offers(0.9), "download_gb": 8 }));
    rig.add_cloud("", None);
    rig.configure("max_traffic_price = 1.0");
    rig.configure("[budget]\ntotal = 1");
    rig.add_job("command = 'true'");
    rig.run(&["run"]).exits(2).says(&["nothing was rented", "$7.20 for the traffic", "`total`"]);
    assert_eq!(rig.request_count("create"), 0);

    rig.cloud.set(json!({ "offers": offers(0.05) }));
    let job = rig.run(&["run", "--json"]).exits(0).says(&["A GB IN", "$0.05", "$0.40"]).job();
    let bill = rig.cloud.ledger()["bill"].as_f64().unwrap();
    assert!(bill >= 0.4 && job["cost_usd"].as_f64().unwrap() > bill * 0.99, "{job} for {bill}");
    rig.assert_cleaned_up(1.0);
}

#[test]
fn the_plan_fits_the_lease_to_the_job_and_says_when_it_cannot() {
    let rig = rig!(Vast);
    rig.add_cloud("", None);
    let plan = |flags: &[&str]| rig.sh(&[&["--cloud", "sky"], flags].concat(), "true").exits(2);
    plan(&["--max-run", "1m"]).says(&["  10m 40s", "reserved for 3d"]);
    plan(&["--estimate", "40h"]).says(&["  2d 2h"]);

    let config = fs::read_to_string(rig.project().join("schedhost.toml")).unwrap();
    let limited = config.replace("[clouds.sky]", "[clouds.sky]\nexpiry = '24h'");
    rig.write("schedhost.toml", &limited);
    let too_long = ["has `estimate` 1d 16h", "only 23h 55m", "raise `expiry` in [clouds.sky]"];
    plan(&["--estimate", "40h", "--yes"]).says(&too_long).says(&["nothing was rented"]);
    // A job that saves loses little at the expiry, so it is only warned.
    plan(&["--estimate", "40h", "--checkpoint", "ckpt"]).says(&too_long).says(&["add --yes"]);
    // A job that must wait for another's machine is checked too.
    let jobs = "[budget]\nmachines = 1\n\
                [jobs.first]\ncommand = 'true'\ncloud = 'sky'\ngpus = 1\n\
                [jobs.long]\ncommand = 'true'\ncloud = 'sky'\ngpus = 1\nestimate = '40h'";
    rig.write("schedhost.toml", &format!("{limited}{jobs}"));
    rig.run(&["run", "--yes"]).exits(2).says(&["job long has `estimate`", "raise `expiry`"]);

    rig.write("schedhost.toml", &format!("{config}[budget]\ntotal = {TOTAL}"));
    plan(&["--estimate", "40h"]).says(&["nothing was rented", "raise `total` in [budget]"]);
    assert_eq!(rig.request_count("create"), 0);
}
