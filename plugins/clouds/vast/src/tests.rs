mod onstart;
mod search;

use schedhost_sdk::cloud::{Script, Status, configure};
use serde_json::Value;

use super::*;

const SEARCH: &str = "POST /api/v0/bundles/";
const CREATE: &str = "PUT /api/v0/asks/5/";
const LIST: &str = "GET /api/v1/instances/";
const SHOW: &str = "GET /api/v0/instances/7/";
const ATTACH: &str = "POST /api/v0/instances/7/ssh/";
const DESTROY: &str = "DELETE /api/v0/instances/7/";
const KEY: &str = "ssh-ed25519 AAAA";

fn with(mut base: Value, changes: Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

fn ask(changes: Value) -> Value {
    let usual = json!({
        "id": 5, "verification": "verified", "gpu_name": "RTX 4090", "num_gpus": 1,
        "gpu_ram": 24564, "cpu_cores": 64, "cpu_cores_effective": 16.0, "cpu_ram": 64000,
        "dph_base": 0.4, "min_bid": 0.2, "storage_cost": 0.225, "geolocation": ", US",
    });
    with(usual, changes)
}

fn row(actual: Value, changes: Value) -> Value {
    let usual = json!({
        "id": 7, "label": "schedhost-test", "actual_status": actual, "intended_status": "running",
        "cur_state": "running", "next_state": "running", "is_bid": true, "dph_total": 0.23,
        "public_ipaddr": "192.0.2.1 \n", "ssh_host": "proxy.test", "ssh_port": 2200,
    });
    with(usual, changes)
}

fn page(rows: &[Value]) -> Value {
    json!({ "success": true, "instances": rows, "next_token": null })
}

fn refusal(code: &str, message: &str) -> String {
    json!({ "success": false, "error": code, "msg": message }).to_string()
}

fn handle(phase: Value, has_key: bool) -> String {
    json!({ "id": 7, "label": "schedhost-test", "phase": phase, "has_key": has_key }).to_string()
}

fn kind(fault: &Fault) -> String {
    format!("{fault:?}").split('(').next().unwrap().replace("Fault::", "")
}

/// Returns the on-demand offer, and then the spot offer.
fn offers() -> Vec<Offer> {
    let found = json!({ "offers": [ask(json!({}))] });
    let _script = Script::new().reply(SEARCH, 200, &found);
    Vast::default().offers(&Query { spot: true, ..Query::default() }).unwrap()
}

#[test]
fn prices_have_the_disk_in_them_and_a_bid_does_not() {
    let offers = offers();
    assert!((offers[0].price - 0.41).abs() < 1e-9 && (offers[1].price - 0.23).abs() < 1e-9);
    assert_eq!((offers[0].zone.as_str(), offers[0].memory_mib), ("US", 16000));
    assert!(offers[0].unit == offers[1].unit && offers[0].id != offers[1].id);

    for (offer, raise, bid) in [(0, 0.0, json!(null)), (1, 0.0, json!(0.22)), (1, 0.1, json!(0.32))]
    {
        let mut order = Order::sample(offers[offer].clone());
        order.price += raise;
        let script = Script::new().reply(CREATE, 200, r#"{"success":true,"new_contract":7}"#);
        let instance = Vast::default().create(&order).unwrap();
        assert_eq!((instance.id.as_str(), instance.status), ("7", Status::Starting));
        let body = script.request(0).body_json();
        assert_eq!((&body["price"], &body["cancel_unavail"]), (&bid, &json!(true)));
    }
}

#[test]
fn each_create_error_maps_to_its_fault() {
    let order = Order::sample(offers().remove(1));
    for (status, body, expected) in [
        (404, refusal("invalid_args", "error 404/3603: no_such_ask"), "Unavailable"),
        (410, refusal("no_such_ask", "error 410/3907"), "Unavailable"),
        (404, refusal("auth_error", "Invalid user key"), "Denied"),
        (400, r#"{"error":"insufficient_credit","msg":"Pay."}"#.into(), "Denied"),
        (400, r#"{"message":"No."}"#.into(), "Invalid"),
        (429, "API requests too frequent".into(), "Busy"),
        (404, r#"{"msg":"Session expired. Please log in again."}"#.into(), "Denied"),
        (404, "Not Found".into(), "Unknown"),
        (502, "<h1>Bad gateway</h1>".into(), "Unknown"),
        (200, "<h1>Maintenance</h1>".into(), "Unknown"),
        (200, r#"{"success":true}"#.into(), "Unknown"),
    ] {
        let _script = Script::new().reply(CREATE, status, &body);
        assert_eq!(kind(&Vast::default().create(&order).unwrap_err()), expected, "{body}");
    }
    for status in [200, 400, 500] {
        let _script = Script::new().reply(CREATE, status, r#"{"success":false,"new_contract":7}"#);
        let instance = Vast::default().create(&order).unwrap();
        assert!(matches!(instance.status, Status::Failed(Fault::Unavailable(_))));
    }
}

#[test]
fn the_longest_watchdog_fits_and_a_longer_one_rents_nothing() {
    let mut order = Order { watchdog: ":".repeat(2000), ..Order::sample(offers().remove(0)) };
    order.public_key = format!("ssh-ed25519 {} {}", "A".repeat(68), "c".repeat(60));
    let script = Script::new().reply(CREATE, 200, r#"{"success":true,"new_contract":7}"#);
    Vast::default().create(&order).unwrap();
    assert!(script.request(0).body_json()["onstart"].as_str().unwrap().contains(&order.watchdog));
    order.watchdog = ":".repeat(3500);
    assert_eq!(kind(&Vast::default().create(&order).unwrap_err()), "Invalid");
}

#[test]
fn a_status_depends_on_the_intent_and_on_whether_it_has_run() {
    let outbid = json!({ "intended_status": "stopped" });
    let oci = json!({ "status_msg": "Error: OCI runtime create failed: x" });
    let says = |message: &str| json!({ "status_msg": message });
    let stopped = |is_bid: bool, message: &str| {
        json!({
            "intended_status": "stopped", "is_bid": is_bid, "status_msg": message,
        })
    };
    for (actual, changes, phase, expected) in [
        (json!("loading"), says("Error response from daemon: x"), "booting", "Unavailable"),
        (json!("loading"), says("Failed to pull image x"), "booting", "Unavailable"),
        (json!("loading"), says("write: no space left on device"), "booting", "Unavailable"),
        (json!("loading"), says("read: unexpected EOF"), "booting", "unexpected EOF"),
        (json!("loading"), says("unauthorized: no"), "booting", "Unavailable"),
        (json!("loading"), says("Setting up libgpg-error0"), "booting", "Starting"),
        (json!("error"), json!({}), "booting", "Unavailable"),
        (json!("loading"), stopped(false, "Out of ports"), "booting", "Out of ports"),
        (json!("stopped"), stopped(true, "manifest unknown"), "booting", "Invalid"),
        (json!("loading"), stopped(true, "1a2b: Pull complete"), "booting", "Stopped"),
        (json!("exited"), stopped(false, "success, running x"), "booting", "Stopped"),
        // An instance that has run may hold results, whatever its last message says.
        (json!("exited"), stopped(false, "no space left on device"), "booted", "Stopped"),
        (json!(null), json!({}), "booting", "Starting"),
        (json!("created"), oci, "booting", "Failed(Fault::Unavailable"),
        (json!("loading"), json!({ "status_msg": "manifest unknown" }), "booting", "Invalid"),
        (json!("loading"), outbid.clone(), "booting", "Stopped"),
        (json!("running"), outbid.clone(), "booted", "Stopped"),
        (json!("exited"), outbid, "booted", "Stopped"),
        (json!("exited"), json!({}), "booting", "Failed"),
        (json!("exited"), json!({}), "booted", "Unreachable"),
        (json!("exited"), json!({ "cur_state": "stopped" }), "booted", "Starting"),
        (json!("offline"), json!({}), "booting", "Failed"),
        (json!("offline"), json!({}), "booted", "Unreachable"),
        (json!("frozen"), json!({}), "booted", "Unreachable"),
    ] {
        let row = row(actual, changes);
        let _script = Script::new().reply(LIST, 200, page(std::slice::from_ref(&row)));
        let status = Vast::default().poll(&handle(json!(phase), false), KEY).unwrap().status;
        assert!(format!("{status:?}").contains(expected), "{row} is {status:?} when {phase}");
    }
}

#[test]
fn a_loading_instance_shows_its_progress() {
    for (actual, message, expected) in [
        ("loading", json!("1a: Waiting\n2b: Pull complete\n"), Some("2b: Pull complete")),
        ("loading", json!(null), Some("pulling the image")),
        ("loading", json!("unexpected EOF"), None),
        ("created", json!(null), None),
    ] {
        let listed = page(&[row(json!(actual), json!({ "status_msg": message }))]);
        let _script = Script::new().reply(LIST, 200, listed);
        let instance = Vast::default().poll(&handle(json!("booting"), false), KEY).unwrap();
        let expected = expected.map(|text| ("loading".to_owned(), text.to_owned()));
        assert_eq!(instance.labels, Vec::from_iter(expected));
    }
}

#[test]
fn an_instance_runs_only_once_onstart_has_had_time_and_the_key_is_attached() {
    let ports = json!({ "ports": { "22/tcp": [{ "HostPort": "20000" }] } });
    let listed = page(&[row(json!("running"), ports)]);
    let _script = Script::new()
        .reply(LIST, 200, &listed)
        .reply(LIST, 200, &listed)
        .reply(ATTACH, 200, r#"{"success":false}"#)
        .reply(LIST, 200, &listed)
        .reply(ATTACH, 200, r#"{"success":false,"msg":"SSH key already associated."}"#)
        .reply(LIST, 200, &listed);
    let vast = Vast::default();
    let first = vast.poll(&handle(json!("booting"), false), KEY).unwrap();
    assert_eq!(first.status, Status::Starting);
    vast.poll(&first.handle, KEY).unwrap_err();
    let instance = vast.poll(&vast.poll(&first.handle, KEY).unwrap().handle, KEY).unwrap();
    let routes: Vec<_> = instance.routes.iter().map(|route| (&*route.host, route.port)).collect();
    assert_eq!(routes, [("192.0.2.1", 20000), ("proxy.test", 2200)]);
    assert_eq!((instance.price, instance.spot), (Some(0.23), Some(true)));
}

#[test]
fn the_key_is_attached_again_while_the_host_keeps_polling() {
    let listed = page(&[row(json!("running"), json!({}))]);
    let script = (0..6).fold(Script::new(), |script, _| script.reply(LIST, 200, &listed));
    let script = script.reply(ATTACH, 500, "");
    let mut handle = handle(json!("booted"), true);
    for _ in 0..6 {
        let instance = Vast::default().poll(&handle, KEY).unwrap();
        assert_eq!(instance.status, Status::Running);
        handle = instance.handle;
    }
    assert_eq!(script.request(6).body_json()["ssh_key"], KEY);
}

#[test]
fn an_expired_session_is_named_with_its_remedy() {
    for (status, body) in [
        (404, refusal("not_found", "Session expired. Please log in again.")),
        (401, refusal("auth_error", "Invalid user key")),
    ] {
        let _script = Script::new().reply(DESTROY, status, body);
        let outcome = Vast::default().destroy(&handle(json!("booted"), true));
        let Err(Fault::Denied(message)) = outcome else { panic!("{outcome:?}") };
        assert!(message.contains("vast_tfa_key") && message.contains("vastai tfa login"));
    }
}

#[test]
fn only_a_clear_denial_means_gone() {
    let poll = |status, body: &str| {
        let _script = Script::new().reply(LIST, 200, page(&[])).reply(SHOW, status, body);
        Vast::default().poll(&handle(json!("booted"), true), KEY).map(|instance| instance.status)
    };
    assert_eq!(poll(200, r#"{"instances":null}"#), Ok(Status::Gone));
    for (status, body) in [(404, &*refusal("auth_error", "No.")), (404, "Not Found"), (200, "{}")] {
        poll(status, body).unwrap_err();
    }

    let _script = Script::new().reply(LIST, 500, "").reply(SHOW, 200, r#"{"instances":null}"#);
    Vast::default().poll(&handle(json!("booting"), false), KEY).unwrap_err();
}

#[test]
fn an_unseen_instance_is_starting_until_attaching_a_key_fails_too() {
    let poll = |polls: u32, attach: Option<&str>| {
        let script = Script::new().reply(LIST, 200, page(&[]));
        let script = script.reply(SHOW, 200, r#"{"instances":null}"#);
        let _script = attach.into_iter().fold(script, |s, body| s.reply(ATTACH, 200, body));
        Vast::default().poll(&handle(json!({ "unseen": polls }), false), KEY).unwrap().status
    };
    assert_eq!(poll(0, None), Status::Starting);
    assert_eq!(poll(5, Some(r#"{"success":true}"#)), Status::Starting);
    assert_eq!(poll(5, Some(&refusal("no_such_instance", ""))), Status::Gone);
    assert_eq!(poll(150, None), Status::Gone);
}

#[test]
fn a_list_is_whole_or_an_error() {
    let stranger = row(json!("running"), json!({ "id": 6, "label": null }));
    let first = with(page(&[stranger]), json!({ "next_token": "a+&b" }));
    let last = page(&[row(json!("running"), json!({ "ports": [20000] }))]);
    let script = Script::new().reply(LIST, 200, &first).reply(LIST, 200, last);
    let instances = Vast::default().list().unwrap().instances;
    assert_eq!((instances.len(), instances[0].routes.len()), (1, 1));
    assert_eq!(script.request(1).parameter("after_token").unwrap(), "a+&b");
    drop(script);

    for (status, body) in [(410, &*refusal("deprecated_endpoint", "")), (200, "{}")] {
        let _script = Script::new().reply(LIST, 200, &first).reply(LIST, status, body);
        Vast::default().list().unwrap_err();
    }
}

#[test]
fn destroying_what_is_gone_is_a_success_but_a_bad_key_is_not() {
    for (status, body, is_done) in [
        (200, r#"{"success":true}"#.into(), true),
        (200, refusal("no_such_instance", ""), true),
        (404, refusal("not_found", ""), true),
        (404, refusal("auth_error", "Session expired."), false),
        (404, "Not Found".into(), false),
        (200, r#"{"success":false}"#.into(), false),
    ] {
        let _script = Script::new().reply(DESTROY, status, &body);
        let outcome = Vast::default().destroy(&handle(json!("booted"), true));
        assert_eq!(outcome.is_ok(), is_done, "{body}");
    }
}
