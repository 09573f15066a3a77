//! Tests the Compute Engine adapter. The fake checks each request against Google's discovery
//! document.

use std::{collections::BTreeSet, time::Duration};

use schedhost_core::{
    CloudCall,
    InstanceStatus::{Gone, Running, Starting, Stopped, Unreachable},
    Purchase, Query,
};
use schedhost_test_support::{cloud::FakeCloud, require, wait};
use serde_json::{Value, json};

use crate::harness::{HOUR, Harness, SUITE, failure_kind, fault_kind, from_now};

const L4: &str = "us-central1-a/g2-standard-4/spot";
const CPU: &str = "us-central1-b/e2-standard-2/on-demand";

fn harness_with(fake_settings: Value, settings: Value) -> Harness {
    let fake = FakeCloud::gce();
    fake.set(fake_settings);
    let usual = json!({ "ssh_port": fake.ssh_port(), "zones": ["us-central1-a", "us-central1-b"] });
    let file = fake.service_account_file().display().to_string();
    Harness::new(fake, "gce", &[usual, settings], ("GOOGLE_APPLICATION_CREDENTIALS", &file))
}

fn harness(fake_settings: Value) -> Harness {
    harness_with(fake_settings, json!({}))
}

#[test]
fn a_vm_is_created_logged_in_to_with_its_published_key_and_deleted() {
    require!(SUITE, "sshd", "ssh");
    let fake_settings = json!({ "os_login": "project", "host_keys": "untidy" });
    let harness = harness_with(fake_settings, json!({ "host_key_polls": 10_000 }));
    for (id, label) in [(L4, "a"), (CPU, "b")] {
        let purchase = harness.purchase(id, label);
        let mut instance = harness.boot(&purchase);
        let record = harness.record(&instance);
        assert_eq!(instance.spot, Some(id == L4));
        assert_eq!(json!(instance.host_keys), json!([record["host_key"]]));
        assert_eq!(record["expires"], purchase.expiry.unwrap().0.div_ceil(1000) as f64);
        assert_ne!(instance.address.as_ref().unwrap(), &instance.routes[0].host);
        harness.assert_login_works(&instance, &instance.routes[0]);

        assert_eq!(harness.list().unwrap().instances[0].id, instance.id);
        harness.release(&mut instance);
        harness.destroy(&instance).unwrap();
    }
}

#[test]
fn google_takes_an_order_for_every_shape() {
    let v100 = json!({
        "spot": 1.0, "cpus": 8, "memory": 30, "gpus": 1, "gpu": "V100", "vram": 16,
        "accelerator": "nvidia-tesla-v100",
    });
    let prices = json!({ "n1-standard-8+v100": v100 });
    let settings = json!({ "prices": prices, "zones": ["us-west1-b"], "tags": ["ssh"] });
    let harness = harness_with(json!({ "boot_delay": 3600 }), settings);
    let first = harness.purchase("us-west1-b/n1-standard-8+v100/spot", "a");
    let mut query = Query::default();
    query.requirements.spot = true;
    let offers = harness.offers(&query).unwrap();
    assert_eq!(
        BTreeSet::from_iter(offers.iter().map(|offer| offer.id.split('/').nth(1))).len(),
        34
    );
    for (index, offer) in offers.into_iter().enumerate() {
        let label = format!("schedhost-{index}");
        let expiry = [None, Some(from_now(Duration::ZERO)), Some(from_now(9999 * HOUR))][index % 3];
        harness.create(&Purchase { offer, label, expiry, ..first.clone() }).unwrap();
    }
}

#[test]
fn zones_offer_only_what_they_have() {
    let missing = json!({ "us-central1-a": ["g2-standard-4", "nvidia-tesla-t4"] });
    let harness = harness(json!({ "missing": missing, "page_size": 20, "empty_first_page": true }));
    let zones = |shape: &str| {
        let offers = harness.offers(&Query::default()).unwrap().into_iter();
        Vec::from_iter(
            offers.filter(|offer| offer.id.contains(&format!("/{shape}/"))).map(|offer| offer.zone),
        )
    };
    assert_eq!(zones("g2-standard-4"), ["us-central1-b"]);
    assert_eq!(zones("n1-standard-4+t4"), ["us-central1-b"]);
    assert_eq!(zones("g2-standard-8"), ["us-central1-a", "us-central1-b"]);
    harness.fake.set(json!({ "unreachable": ["us-central1-b"] }));
    assert_eq!(zones("g2-standard-8"), ["us-central1-a"]);
}

#[test]
fn each_refusal_to_insert_is_told_apart_and_never_repeated() {
    let harness = harness(json!({}));
    let order = CloudCall::Create(Box::new(harness.purchase(L4, "a")));
    let cases = [
        ("unavailable", "no_capacity no_machine_type"),
        ("denied", "no_permission api_disabled no_billing forbidden_zone quota"),
        ("invalid", "no_image"),
        ("busy", "rate_limit user_rate_limit not_ready rate_limit_429"),
        ("unknown", "server_error unavailable bad_gateway not_json already_exists"),
    ];
    for (expected, errors) in cases {
        for error in errors.split(' ') {
            let before = harness.requests("insert");
            harness.refuse("insert", error);
            assert_eq!(fault_kind(harness.call_once(&order)), expected, "{error}");
            assert_eq!(harness.requests("insert"), before + 1);
        }
    }
}

#[test]
fn a_failed_insert_says_why_and_then_is_gone() {
    let harness = harness(json!({}));
    let errors = "stockout stockout_details stockout_configuration stockout_pool stockout_region \
                  quota_region quota_global preempted vanished not_ready operation_rate \
                  conflict internal";
    let usual = harness.purchase(L4, "a");
    for (index, error) in errors.split(' ').enumerate() {
        harness
            .fake
            .set(json!({ "failed_insert": if index % 2 == 0 { "appears" } else { "hidden" } }));
        harness.fake.fault(json!({ "call": "insert", "kind": "operation_error", "error": error }));
        let purchase = Purchase { label: format!("schedhost-{index}"), ..usual.clone() };
        let mut instance = harness.create(&purchase).unwrap();
        let expected = if error == "quota_global" { "denied" } else { "unavailable" };
        assert_eq!(
            failure_kind(harness.wait_for_change(&Starting, &mut instance)),
            expected,
            "{error}"
        );
        harness.release(&mut instance);
    }
}

#[test]
fn a_vm_is_not_gone_while_its_insert_is_in_flight() {
    require!(SUITE, "sshd");
    let harness =
        harness(json!({ "stock": { "*": 0 }, "failed_insert": "hidden", "operation_delay": 3600 }));
    let mut hidden = harness.create(&harness.purchase(L4, "a")).unwrap();
    assert_eq!(
        fault_kind(harness.call_once(&CloudCall::Destroy { handle: hidden.handle.clone() })),
        "busy"
    );
    assert_eq!(harness.poll(&mut hidden), Ok(Starting));

    for (label, way) in [("b", "aborts"), ("c", "not_ready")] {
        harness.fake.set(json!({ "stock": {}, "boot_delay": 1, "early_delete": way }));
        harness.release(&mut harness.create(&harness.purchase(L4, label)).unwrap());
    }
}

#[test]
fn an_order_that_arrives_twice_makes_one_vm() {
    require!(SUITE, "sshd");
    let harness = harness(json!({ "operation_lifetime": 0, "host_keys": "never" }));
    for memory in ["zone", "project", "forgotten"] {
        harness.fake.set(json!({ "request_ids": memory }));
        harness.fake.fault(json!({ "call": "insert", "kind": "drop" }));
        let purchase = harness.purchase(L4, memory);
        assert_eq!(fault_kind(harness.create(&purchase)), "unknown");
        let mut instance = harness.boot(&purchase);
        assert_eq!(harness.fake.ledger()["live"], 1);
        harness.release(&mut instance);
    }
}

#[test]
fn a_list_spans_zones_and_pages_and_reports_its_gaps() {
    let harness = harness(json!({ "page_size": 1, "empty_first_page": true, "token_lifetime": 1 }));
    for (name, zone) in [("schedhost-a", "us-east1-c"), ("schedhost-b", "us-west1-b")] {
        let labels = json!({ "schedhost": name });
        harness
            .fake
            .post("plant", json!({ "label": name, "zone": zone, "labels": labels, "ours": true }));
    }
    harness.fake.post("plant", json!({ "label": "schedhost-server" }));
    let mut found = harness.list().unwrap().instances;
    let ids = Vec::from_iter(found.iter().map(|instance| &instance.id));
    assert_eq!(ids, ["us-east1-c/schedhost-a", "us-west1-b/schedhost-b"]);
    for error in ["server_error", "not_json", "no_permission", "not_found"] {
        harness.fake.fault(json!({ "call": "list", "kind": "error", "error": error, "skip": 1 }));
        harness.list().unwrap_err();
    }

    harness.fake.set(json!({ "unreachable": ["us-east1-c"], "warned": ["us-west1-b"] }));
    assert_eq!(harness.list().unwrap().gaps, ["us-east1-c", "us-west1-b"]);
    assert_eq!(fault_kind(harness.poll(&mut found[0])), "unknown");
    harness.release(&mut found[1]);
}

#[test]
fn a_preemption_shows_at_once_and_a_repair_is_no_stop() {
    require!(SUITE, "sshd");
    let harness = harness(json!({ "notice": 3600 }));
    let mut instance = harness.boot(&harness.purchase(L4, "a"));
    harness.control("offline", &instance);
    assert_eq!(harness.poll(&mut instance), Ok(Unreachable));
    harness.control("resume", &instance);
    assert_eq!(harness.poll(&mut instance), Ok(Running));
    harness.control("revoke", &instance);
    assert_eq!(harness.wait_for_change(&Running, &mut instance), Stopped);
    assert_eq!(harness.record(&instance)["state"], "running");
}

#[test]
fn an_unattended_vm_stops_and_starts_again_with_a_new_limit() {
    require!(SUITE, "sshd");
    let harness = harness(json!({}));
    for (id, label) in [(L4, "a"), (CPU, "b")] {
        let unattended = Duration::from_secs(1);
        let mut instance =
            harness.create(&Purchase { unattended, ..harness.purchase(id, label) }).unwrap();
        wait::until("it has halted", || {
            harness.poll(&mut instance) == Ok(Stopped) && instance.stopped_at.is_some()
        });
        let expiry = from_now(2 * HOUR);
        harness
            .fake
            .fault(json!({ "call": "start", "kind": "operation_error", "error": "stockout" }));
        assert_eq!(fault_kind(harness.start(&instance, expiry)), "unavailable");
        harness.start(&instance, expiry).unwrap();
        let record = harness.record(&instance);
        assert_eq!((&record["boots"], &record["spot"]), (&json!(2), &json!(id == L4)));
        assert_eq!(record["expires"], expiry.0.div_ceil(1000) as f64);
    }
}

#[test]
fn google_deletes_a_vm_at_its_expiry() {
    require!(SUITE, "sshd");
    // The run is long enough for the order to reach the fake, and shorter than the watchdog's
    // grace.
    let harness = harness_with(json!({ "shortest_run": 0 }), json!({ "shortest_run": 8 }));
    let purchase =
        Purchase { expiry: Some(from_now(Duration::ZERO)), ..harness.purchase(CPU, "a") };
    harness.wait_for_status(&Gone, &mut harness.create(&purchase).unwrap());
    assert_eq!(harness.requests("delete"), 0);
}

#[test]
fn a_private_vm_in_a_custom_network_is_reached_at_its_own_address() {
    require!(SUITE, "sshd", "ssh");
    let fake_settings = json!({ "networks": { "lab": "custom" } });
    let without_subnetwork = harness_with(fake_settings.clone(), json!({ "network": "lab" }));
    assert_eq!(
        fault_kind(without_subnetwork.create(&without_subnetwork.purchase(CPU, "a"))),
        "invalid"
    );

    let harness =
        harness_with(fake_settings, json!({ "subnetwork": "gpus", "external_ip": false }));
    let instance = harness.boot(&harness.purchase(CPU, "a"));
    assert_eq!(instance.address.as_ref(), Some(&instance.routes[0].host));
    harness.assert_login_works(&instance, &instance.routes[0]);
}

#[test]
fn a_wrong_project_is_an_error_and_not_an_empty_one() {
    let harness = harness_with(json!({}), json!({ "project": "misspelt" }));
    assert!(harness.list().unwrap_err().to_string().contains("projects/misspelt"));
    assert_eq!(fault_kind(harness.offers(&Query::default())), "invalid");
}
