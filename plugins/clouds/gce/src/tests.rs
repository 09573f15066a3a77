use schedhost_sdk::cloud::{Script, Status, configure};
use serde_json::{Value, json};

use super::*;

const INSERT: &str = "POST /projects/lab/zones/us-east1-c/instances";
const GET: &str = "GET /instances/schedhost-test";
const DELETE: &str = "DELETE /instances/schedhost-test";
const OPERATION: &str = "GET /operations/op";
const WAIT: &str = "POST /operations/op/wait";
const KEYS: &str = "GET /getGuestAttributes";
const LIST: &str = "GET /projects/lab/aggregated/instances";

fn gce_with(mut settings: Value) -> Gce {
    let usual = json!({ "project": "lab", "zones": ["us-east1-c"], "host_key_polls": 2 });
    for (name, value) in usual.as_object().unwrap() {
        settings.as_object_mut().unwrap().entry(name).or_insert(value.clone());
    }
    configure(settings).unwrap()
}

fn gce() -> Gce {
    gce_with(json!({}))
}

fn named(names: &[&str]) -> Value {
    json!({ "items": Vec::from_iter(names.iter().map(|name| json!({ "name": name }))) })
}

/// Returns the offer whose id has this ending, in a zone that has these machine types and T4s.
fn offer(gce: &Gce, end: &str) -> Option<Offer> {
    let types = ["e2-standard-2", "n1-standard-4", "g4-standard-48", "a3-highgpu-1g", "c2-a"];
    let _script = Script::new().reply("GET /machineTypes", 200, named(&types)).reply(
        "GET /acceleratorTypes",
        200,
        named(&["nvidia-tesla-t4"]),
    );
    let offers = gce.offers(&Query { spot: true, ..Query::default() }).unwrap();
    offers.into_iter().find(|offer| offer.id.ends_with(end))
}

fn order(end: &str) -> Order {
    Order::sample(offer(&gce(), end).unwrap())
}

fn error(reason: &str, message: &str) -> Value {
    json!({ "error": { "message": message, "errors": [{ "reason": reason }] } })
}

fn not_found(path: &str) -> Value {
    error("notFound", &format!("The resource 'projects/{path}' was not found"))
}

fn no_vm() -> Value {
    not_found("lab/zones/us-east1-c/instances/schedhost-test")
}

fn operation(status: &str) -> Value {
    json!({ "name": "op", "status": status })
}

fn failure(code: &str, message: &str) -> Value {
    let error = json!({ "errors": [{ "code": code, "message": message }] });
    json!({ "name": "op", "status": "DONE", "error": error })
}

fn vm(status: &str) -> Value {
    json!({
        "name": "schedhost-test", "status": status, "labels": { "schedhost": "schedhost-test" },
        "scheduling": { "provisioningModel": "SPOT", "preemptible": true },
        "networkInterfaces": [
            { "networkIP": "10.0.0.2", "accessConfigs": [{ "natIP": "192.0.2.1" }] },
        ],
        "lastStopTimestamp": "1969-12-31T16:00:01.500-08:00",
    })
}

fn handle(insert: Option<&str>) -> String {
    let mut handle = instance::Handle::new("lab", "us-east1-c", "schedhost-test");
    handle.insert = insert.map(Into::into);
    handle.instance(Status::Starting).handle
}

fn kind(fault: &Fault) -> String {
    format!("{fault:?}").split('(').next().unwrap().replace("Fault::", "")
}

fn inserted(gce: &Gce, order: &Order) -> Value {
    let script = Script::new().reply(INSERT, 200, operation("PENDING"));
    assert_eq!(gce.create(order).unwrap().id, "us-east1-c/schedhost-test");
    assert_eq!(script.request(0).parameter("requestId").unwrap(), order.request_id);
    script.request(0).body_json()
}

#[test]
fn offers_are_what_a_zone_has_at_prices_that_the_user_can_change() {
    assert!(offer(&gce(), "g2-standard-4/spot").is_none());
    assert!(offer(&gce(), "a3-highgpu-1g/on-demand").is_none());

    let prices = json!({
        "n1-standard-4+t4": { "spot": 0.2 },
        "c2-a": { "on_demand": 1, "cpus": 4, "memory": 16 },
    });
    let gce = gce_with(json!({ "prices": prices, "disk": 73, "zones": ["europe-west4-a"] }));
    let extras = 0.013 + 0.005;
    for (end, price) in [("+t4/spot", 0.2), ("+t4/on-demand", 0.54 * 1.3), ("c2-a/on-demand", 1.0)]
    {
        assert!((offer(&gce, end).unwrap().price - price - extras).abs() < 1e-9, "{end}");
    }
    assert!(offer(&gce, "c2-a/spot").is_none());
}

#[test]
fn bad_settings_are_named() {
    for (settings, words) in [
        (json!({ "prices": { "g2-standrad-4": { "spot": 1 } } }), "is not built in"),
        (json!({ "prices": { "g2-standard-4": { "spot": 0 } } }), "above 0"),
        (json!({ "prices": { "e2-standard-2": { "gpus": 1 } } }), "`vram`"),
        (json!({ "user": "a b" }), "user: `a b` is not a name"),
        (json!({ "zones": ["zones/a"] }), "zones[0]"),
    ] {
        let message = configure::<Gce>(settings).err().unwrap();
        assert!(message.contains(words), "{message}");
    }
    let _script = Script::new();
    assert!(Gce::default().list().unwrap_err().message().contains("set `project`"));
}

#[test]
fn a_zone_that_cannot_be_read_is_left_out_unless_all_are() {
    let gce = gce_with(json!({ "zones": ["us-east1-b", "us-east1-c"] }));
    let query = Query { gpus: 8, ..Query::default() };
    let _script = Script::new()
        .reply("GET -b/machineTypes", 503, "")
        .reply("GET -c/machineTypes", 200, named(&["g2-standard-96"]))
        .reply("GET -b/machineTypes", 403, error("forbidden", "No."))
        .reply("GET -c/machineTypes", 403, error("forbidden", "No."));
    assert_eq!(gce.offers(&query).unwrap().len(), 1);
    assert_eq!(kind(&gce.offers(&query).unwrap_err()), "Denied");
}

#[test]
fn each_kind_of_machine_is_described_as_google_wants_it() {
    let t4 = inserted(&gce(), &order("+t4/spot"));
    let scheduling = json!({
        "provisioningModel": "SPOT", "onHostMaintenance": "TERMINATE", "automaticRestart": false,
        "instanceTerminationAction": "DELETE", "terminationTime": "1970-01-01T01:00:00Z",
    });
    assert_eq!(t4["scheduling"], scheduling);
    assert_eq!(t4["guestAccelerators"][0]["acceleratorCount"], 1);

    let g4 = inserted(&gce(), &Order { expiry: Some(1), ..order("g4-standard-48/on-demand") });
    assert_eq!(g4["scheduling"]["terminationTime"], "1970-01-01T00:02:00Z");
    assert_eq!(g4["guestAccelerators"], Value::Null);
    let disk = &g4["disks"][0]["initializeParams"];
    assert_eq!(disk["diskType"], "zones/us-east1-c/diskTypes/hyperdisk-balanced");

    let private = gce_with(json!({ "subnetwork": "lab", "external_ip": false }));
    let e2 = inserted(&private, &Order { expiry: None, ..order("e2-standard-2/on-demand") });
    assert_eq!(e2["scheduling"]["onHostMaintenance"], "MIGRATE");
    assert_eq!(e2["scheduling"]["instanceTerminationAction"], Value::Null);
    let interface = json!({ "subnetwork": "regions/us-east1/subnetworks/lab" });
    assert_eq!(e2["networkInterfaces"][0], interface);

    let container = Order { image: Some("pytorch/pytorch".into()), ..order("+t4/spot") };
    assert_eq!(kind(&gce().create(&container).unwrap_err()), "Invalid");
}

#[test]
fn only_the_default_images_get_what_venv_and_torch_compile_need() {
    let user_data = |image: Option<&str>| {
        let body = inserted(&gce(), &Order { image: image.map(Into::into), ..order("+t4/spot") });
        let mut items = body["metadata"]["items"].as_array().unwrap().iter();
        items.find(|item| item["key"] == "user-data").map(|item| item["value"].to_string())
    };
    assert!(user_data(None).unwrap().contains("recommends python3-venv python3-dev g++"));
    assert_eq!(user_data(Some("projects/lab/global/images/mine")), None);
}

#[test]
fn each_insert_error_maps_to_its_fault() {
    let order = order("+t4/spot");
    for (status, body, expected) in [
        (403, error("rateLimitExceeded", "Quota exceeded for quota metric"), "Busy"),
        (403, error("quotaExceeded", "Quota 'CPUS' exceeded in region us-east1."), "Unavailable"),
        (403, error("quotaExceeded", "Limit: 0.0 globally."), "Denied"),
        (403, error("accessNotConfigured", "Enable billing."), "Denied"),
        (400, error("invalid", "Machine type does not exist in zone"), "Unavailable"),
        (404, not_found("lab/zones/us-east1-c/acceleratorTypes/t4"), "Unavailable"),
        (404, not_found("debian-cloud/global/images/family/debian-9"), "Invalid"),
        (503, error("insufficientCapacity", "Sold out."), "Unavailable"),
        (503, error("backendError", "Later."), "Unknown"),
        (200, json!("maintenance"), "Unknown"),
    ] {
        let _script = Script::new().reply(INSERT, status, &body);
        assert_eq!(kind(&gce().create(&order).unwrap_err()), expected, "{body}");
    }
}

#[test]
fn a_taken_name_is_adopted_only_with_our_label() {
    let order = order("+t4/spot");
    let conflict = error("alreadyExists", "It already exists");
    let _script = Script::new()
        .reply(INSERT, 409, &conflict)
        .reply(GET, 200, vm("STAGING"))
        .reply(INSERT, 409, &conflict)
        .reply(GET, 200, json!({ "name": "schedhost-test", "status": "RUNNING" }))
        .reply(INSERT, 409, &conflict)
        .reply(GET, 429, "{}");
    assert_eq!(gce().create(&order).unwrap().status, Status::Starting);
    assert_eq!(kind(&gce().create(&order).unwrap_err()), "Unavailable");
    assert_eq!(kind(&gce().create(&order).unwrap_err()), "Unknown");
}

#[test]
fn a_failed_insert_is_reported_once_and_then_the_vm_is_gone() {
    for (code, message, expected) in [
        ("ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS", "", "Unavailable"),
        ("RESOURCE_OPERATION_RATE_EXCEEDED", "", "Unavailable"),
        ("QUOTA_EXCEEDED", "Limit: 24.0 in region us-east1.", "Unavailable"),
        ("QUOTA_EXCEEDED", "Quota 'GPUS_ALL_REGIONS' exceeded.", "Denied"),
    ] {
        let _script =
            Script::new().reply(OPERATION, 200, failure(code, message)).reply(GET, 404, no_vm());
        let failed = gce().poll(&handle(Some("op")), "").unwrap();
        assert!(matches!(&failed.status, Status::Failed(fault) if kind(fault) == expected));
        assert_eq!(gce().poll(&failed.handle, "").unwrap().status, Status::Gone);
    }
}

#[test]
fn a_vm_is_not_gone_while_its_insert_is_in_flight_or_its_project_is_missing() {
    let _script = Script::new()
        .reply(OPERATION, 200, operation("RUNNING"))
        .reply(DELETE, 404, no_vm())
        .reply(OPERATION, 200, operation("RUNNING"))
        .reply(GET, 404, not_found("lab"))
        .reply(GET, 404, "Not Found")
        .reply(OPERATION, 404, not_found("lab/zones/us-east1-c/operations/op"))
        .reply(GET, 404, no_vm());
    assert_eq!(gce().poll(&handle(Some("op")), "").unwrap().status, Status::Starting);
    assert_eq!(kind(&gce().destroy(&handle(Some("op"))).unwrap_err()), "Busy");
    gce().poll(&handle(None), "").unwrap_err();
    gce().poll(&handle(None), "").unwrap_err();
    assert_eq!(gce().poll(&handle(Some("op")), "").unwrap().status, Status::Gone);
}

#[test]
fn a_stopping_vm_counts_as_stopped_but_has_no_stop_time_yet() {
    for (word, status, stopped_at) in [
        ("STOPPING", Status::Stopped, None),
        ("TERMINATED", Status::Stopped, Some(1500)),
        ("REPAIRING", Status::Unreachable, None),
        ("STAGING", Status::Starting, None),
    ] {
        let _script = Script::new().reply(GET, 200, vm(word));
        let instance = gce().poll(&handle(None), "").unwrap();
        assert_eq!((instance.status, instance.stopped_at), (status, stopped_at));
        assert!(instance.routes.is_empty());
    }
}

#[test]
fn host_keys_are_tidied_and_waited_for_but_not_for_ever() {
    let poll = |handle: &str, status, keys: &Value| {
        let _script = Script::new().reply(GET, 200, vm("RUNNING")).reply(KEYS, status, keys);
        gce().poll(handle, "").unwrap()
    };
    let none = error("notFound", "'hostkeys/' was not found");
    let second = poll(&poll(&handle(None), 404, &none).handle, 404, &none);
    assert_eq!(second.status, Status::Starting);
    assert_eq!(poll(&second.handle, 404, &none).status, Status::Running);

    let items = json!([
        { "key": "ssh-odd", "value": "BBBB" },
        { "key": "ssh-ed25519", "value": "AAAA root\n* ssh-rsa CCCC" },
    ]);
    let running = poll(&handle(None), 200, &json!({ "queryValue": { "items": items } }));
    assert_eq!(running.host_keys, ["ssh-ed25519 AAAA"]);
    assert_eq!(
        (&*running.routes[0].host, running.address.unwrap()),
        ("192.0.2.1", "10.0.0.2".into())
    );
    assert_eq!(poll(&running.handle, 500, &none).status, Status::Running);
}

#[test]
fn a_list_has_every_page_and_names_what_it_could_not_read() {
    let empty = json!({ "warning": { "code": "NO_RESULTS_ON_PAGE" } });
    let mut copy = vm("RUNNING");
    copy["name"] = json!("schedhost-copy");
    let last = json!({
        "items": {
            "zones/us-west1-b": { "instances": [vm("RUNNING"), copy] },
            "zones/b": { "warning": { "code": "UNREACHABLE" } },
        },
        "unreachables": ["zones/c"],
    });
    let script = Script::new()
        .account("project", "lab")
        .reply(LIST, 200, json!({ "items": { "zones/a": empty }, "nextPageToken": "a+&" }))
        .reply(LIST, 200, last);
    let Listing { instances, gaps } = Gce::default().list().unwrap();
    assert_eq!(Vec::from_iter(instances.iter().map(|it| &it.id)), ["us-west1-b/schedhost-test"]);
    assert_eq!(gaps, ["b", "c"]);
    assert_eq!(script.request(1).parameter("pageToken").unwrap(), "a+&");
}

#[test]
fn starting_sets_the_new_limit_first_and_reports_a_stock_out() {
    let script = Script::new()
        .reply(GET, 200, vm("STOPPING"))
        .reply(GET, 200, vm("TERMINATED"))
        .reply("POST /setScheduling", 200, operation("RUNNING"))
        .reply(WAIT, 200, operation("DONE"))
        .reply("POST /start", 200, operation("RUNNING"))
        .reply(WAIT, 200, failure("ZONE_RESOURCE_POOL_EXHAUSTED", ""))
        .reply(GET, 200, vm("RUNNING"));
    let start = || gce().start(&handle(None), 0, Some(7_200_000));
    assert_eq!(kind(&start().unwrap_err()), "Busy");
    assert_eq!(kind(&start().unwrap_err()), "Unavailable");
    let scheduling = script.request(2).body_json();
    assert_eq!(scheduling["terminationTime"], "1970-01-01T02:00:00Z");
    assert_eq!(scheduling["provisioningModel"], "SPOT");
    start().unwrap();
}
