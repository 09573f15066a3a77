//! The Compute Engine adapter. The fake checks each request against Google's discovery document.

use std::{collections::BTreeSet, time::Duration};

use schedhost_core::{
    CloudCall,
    InstanceStatus::{Gone, Running, Starting, Stopped, Unreachable},
    Purchase, Query,
};
use schedhost_test_support::{cloud::FakeCloud, require, wait};
use serde_json::{Value, json};

use crate::site::{HOUR, SUITE, Site, failure, from_now, kind};

const L4: &str = "us-central1-a/g2-standard-4/spot";
const CPU: &str = "us-central1-b/e2-standard-2/on-demand";

fn site_with(knobs: Value, settings: Value) -> Site {
    let fake = FakeCloud::gce();
    fake.set(knobs);
    let usual = json!({ "ssh_port": fake.ssh_port(), "zones": ["us-central1-a", "us-central1-b"] });
    let file = fake.service_account_file().display().to_string();
    Site::new(fake, "gce", &[usual, settings], ("GOOGLE_APPLICATION_CREDENTIALS", &file))
}

fn site(knobs: Value) -> Site {
    site_with(knobs, json!({}))
}

#[test]
fn a_vm_is_made_entered_with_its_published_key_and_deleted() {
    require!(SUITE, "sshd", "ssh");
    let knobs = json!({ "os_login": "project", "host_keys": "untidy" });
    let site = site_with(knobs, json!({ "host_key_polls": 10_000 }));
    for (id, label) in [(L4, "a"), (CPU, "b")] {
        let purchase = site.purchase(id, label);
        let mut instance = site.boot(&purchase);
        let record = site.record(&instance);
        assert_eq!(instance.spot, Some(id == L4));
        assert_eq!(json!(instance.host_keys), json!([record["host_key"]]));
        assert_eq!(record["expires"], purchase.expiry.unwrap().0.div_ceil(1000) as f64);
        assert_ne!(instance.address.as_ref().unwrap(), &instance.routes[0].host);
        site.assert_admits(&instance, &instance.routes[0]);

        assert_eq!(site.list().unwrap().instances[0].id, instance.id);
        site.release(&mut instance);
        site.destroy(&instance).unwrap();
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
    let site = site_with(json!({ "boot_delay": 3600 }), settings);
    let first = site.purchase("us-west1-b/n1-standard-8+v100/spot", "a");
    let mut query = Query::default();
    query.requirements.spot = true;
    let offers = site.offers(&query).unwrap();
    assert_eq!(BTreeSet::from_iter(offers.iter().map(|it| it.id.split('/').nth(1))).len(), 34);
    for (index, offer) in offers.into_iter().enumerate() {
        let label = format!("schedhost-{index}");
        let expiry = [None, Some(from_now(Duration::ZERO)), Some(from_now(9999 * HOUR))][index % 3];
        site.create(&Purchase { offer, label, expiry, ..first.clone() }).unwrap();
    }
}

#[test]
fn zones_offer_only_what_they_have() {
    let missing = json!({ "us-central1-a": ["g2-standard-4", "nvidia-tesla-t4"] });
    let site = site(json!({ "missing": missing, "page_size": 20, "empty_first_page": true }));
    let zones = |shape: &str| {
        let offers = site.offers(&Query::default()).unwrap().into_iter();
        Vec::from_iter(offers.filter(|it| it.id.contains(&format!("/{shape}/"))).map(|it| it.zone))
    };
    assert_eq!(zones("g2-standard-4"), ["us-central1-b"]);
    assert_eq!(zones("n1-standard-4+t4"), ["us-central1-b"]);
    assert_eq!(zones("g2-standard-8"), ["us-central1-a", "us-central1-b"]);
    site.fake.set(json!({ "unreachable": ["us-central1-b"] }));
    assert_eq!(zones("g2-standard-8"), ["us-central1-a"]);
}

#[test]
fn each_refusal_to_insert_is_told_apart_and_never_repeated() {
    let site = site(json!({}));
    let order = CloudCall::Create(Box::new(site.purchase(L4, "a")));
    let cases = [
        ("unavailable", "no_capacity no_machine_type"),
        ("denied", "no_permission api_disabled no_billing forbidden_zone quota"),
        ("invalid", "no_image"),
        ("busy", "rate_limit user_rate_limit not_ready rate_limit_429"),
        ("unknown", "server_error unavailable bad_gateway not_json already_exists"),
    ];
    for (expected, errors) in cases {
        for error in errors.split(' ') {
            let before = site.requests("insert");
            site.refuse("insert", error);
            assert_eq!(kind(site.call_once(&order)), expected, "{error}");
            assert_eq!(site.requests("insert"), before + 1);
        }
    }
}

#[test]
fn a_failed_insert_says_why_and_then_is_gone() {
    let site = site(json!({}));
    let errors = "stockout stockout_details stockout_configuration stockout_pool stockout_region \
                  quota_region quota_global preempted vanished not_ready operation_rate \
                  conflict internal";
    let usual = site.purchase(L4, "a");
    for (index, error) in errors.split(' ').enumerate() {
        site.fake
            .set(json!({ "failed_insert": if index % 2 == 0 { "appears" } else { "hidden" } }));
        site.fake.fault(json!({ "call": "insert", "kind": "operation_error", "error": error }));
        let purchase = Purchase { label: format!("schedhost-{index}"), ..usual.clone() };
        let mut instance = site.create(&purchase).unwrap();
        let expected = if error == "quota_global" { "denied" } else { "unavailable" };
        assert_eq!(failure(site.after(&Starting, &mut instance)), expected, "{error}");
        site.release(&mut instance);
    }
}

#[test]
fn it_is_not_gone_while_its_insert_is_in_flight() {
    require!(SUITE, "sshd");
    let site =
        site(json!({ "stock": { "*": 0 }, "failed_insert": "hidden", "operation_delay": 3600 }));
    let mut hidden = site.create(&site.purchase(L4, "a")).unwrap();
    assert_eq!(kind(site.call_once(&CloudCall::Destroy { handle: hidden.handle.clone() })), "busy");
    assert_eq!(site.poll(&mut hidden), Ok(Starting));

    for (label, way) in [("b", "aborts"), ("c", "not_ready")] {
        site.fake.set(json!({ "stock": {}, "boot_delay": 1, "early_delete": way }));
        site.release(&mut site.create(&site.purchase(L4, label)).unwrap());
    }
}

#[test]
fn an_order_that_arrives_twice_makes_one_vm() {
    require!(SUITE, "sshd");
    let site = site(json!({ "operation_lifetime": 0, "host_keys": "never" }));
    for memory in ["zone", "project", "forgotten"] {
        site.fake.set(json!({ "request_ids": memory }));
        site.fake.fault(json!({ "call": "insert", "kind": "drop" }));
        let purchase = site.purchase(L4, memory);
        assert_eq!(kind(site.create(&purchase)), "unknown");
        let mut instance = site.boot(&purchase);
        assert_eq!(site.fake.ledger()["live"], 1);
        site.release(&mut instance);
    }
}

#[test]
fn a_list_spans_zones_and_pages_and_owns_up_to_its_gaps() {
    let site = site(json!({ "page_size": 1, "empty_first_page": true, "token_lifetime": 1 }));
    for (name, zone) in [("schedhost-a", "us-east1-c"), ("schedhost-b", "us-west1-b")] {
        let labels = json!({ "schedhost": name });
        site.fake
            .post("plant", json!({ "label": name, "zone": zone, "labels": labels, "ours": true }));
    }
    site.fake.post("plant", json!({ "label": "schedhost-server" }));
    let mut found = site.list().unwrap().instances;
    let ids = Vec::from_iter(found.iter().map(|instance| &instance.id));
    assert_eq!(ids, ["us-east1-c/schedhost-a", "us-west1-b/schedhost-b"]);
    for error in ["server_error", "not_json", "no_permission", "not_found"] {
        site.fake.fault(json!({ "call": "list", "kind": "error", "error": error, "skip": 1 }));
        site.list().unwrap_err();
    }

    site.fake.set(json!({ "unreachable": ["us-east1-c"], "warned": ["us-west1-b"] }));
    assert_eq!(site.list().unwrap().gaps, ["us-east1-c", "us-west1-b"]);
    assert_eq!(kind(site.poll(&mut found[0])), "unknown");
    site.release(&mut found[1]);
}

#[test]
fn a_preemption_shows_at_once_and_a_repair_is_no_stop() {
    require!(SUITE, "sshd");
    let site = site(json!({ "notice": 3600 }));
    let mut instance = site.boot(&site.purchase(L4, "a"));
    site.control("offline", &instance);
    assert_eq!(site.poll(&mut instance), Ok(Unreachable));
    site.control("resume", &instance);
    assert_eq!(site.poll(&mut instance), Ok(Running));
    site.control("revoke", &instance);
    assert_eq!(site.after(&Running, &mut instance), Stopped);
    assert_eq!(site.record(&instance)["state"], "running");
}

#[test]
fn an_unattended_vm_stops_and_starts_again_with_a_new_limit() {
    require!(SUITE, "sshd");
    let site = site(json!({}));
    for (id, label) in [(L4, "a"), (CPU, "b")] {
        let unattended = Duration::from_secs(1);
        let mut instance =
            site.create(&Purchase { unattended, ..site.purchase(id, label) }).unwrap();
        wait::until("it has halted", || {
            site.poll(&mut instance) == Ok(Stopped) && instance.stopped_at.is_some()
        });
        let expiry = from_now(2 * HOUR);
        site.fake.fault(json!({ "call": "start", "kind": "operation_error", "error": "stockout" }));
        assert_eq!(kind(site.start(&instance, expiry)), "unavailable");
        site.start(&instance, expiry).unwrap();
        let record = site.record(&instance);
        assert_eq!((&record["boots"], &record["spot"]), (&json!(2), &json!(id == L4)));
        assert_eq!(record["expires"], expiry.0.div_ceil(1000) as f64);
    }
}

#[test]
fn google_deletes_a_vm_at_its_expiry() {
    require!(SUITE, "sshd");
    // Long enough to outlast the way to the fake, and shorter than the watchdog's grace.
    let site = site_with(json!({ "shortest_run": 0 }), json!({ "shortest_run": 8 }));
    let purchase = Purchase { expiry: Some(from_now(Duration::ZERO)), ..site.purchase(CPU, "a") };
    site.until(&Gone, &mut site.create(&purchase).unwrap());
    assert_eq!(site.requests("delete"), 0);
}

#[test]
fn a_private_vm_in_a_custom_network_is_entered_at_its_own_address() {
    require!(SUITE, "sshd", "ssh");
    let knobs = json!({ "networks": { "lab": "custom" } });
    let unsaid = site_with(knobs.clone(), json!({ "network": "lab" }));
    assert_eq!(kind(unsaid.create(&unsaid.purchase(CPU, "a"))), "invalid");

    let site = site_with(knobs, json!({ "subnetwork": "gpus", "external_ip": false }));
    let instance = site.boot(&site.purchase(CPU, "a"));
    assert_eq!(instance.address.as_ref(), Some(&instance.routes[0].host));
    site.assert_admits(&instance, &instance.routes[0]);
}

#[test]
fn a_wrong_project_is_an_error_and_not_an_empty_one() {
    let site = site_with(json!({}), json!({ "project": "misspelt" }));
    assert!(site.list().unwrap_err().to_string().contains("projects/misspelt"));
    assert_eq!(kind(site.offers(&Query::default())), "invalid");
}
