use schedhost_sdk::cloud::{Script, configure};
use serde_json::Value;

use super::*;

const LAUNCH: &str = "POST /instance-operations/launch";
const TERMINATE: &str = "POST /instance-operations/terminate";

fn a10() -> Value {
    json!({
        "name": "gpu_1x_a10", "gpu_description": "A10 (24 GB PCIe)", "price_cents_per_hour": 75,
        "specs": { "vcpus": 30, "memory_gib": 200, "storage_gib": 1400, "gpus": 1 },
    })
}

fn vm(name: Value, status: &str) -> Value {
    json!({
        "id": "abc", "name": name, "status": status, "ip": "192.0.2.1", "instance_type": a10(),
    })
}

fn data(value: Value) -> Value {
    json!({ "data": value })
}

fn error(code: &str) -> Value {
    json!({ "error": { "code": code, "message": "No.", "suggestion": "Try later." } })
}

fn order() -> Order {
    Order::sample(Offer::new("us-east-1/gpu_1x_a10", 0.75))
}

fn with_our_key() -> Script {
    let keys = json!([{ "name": "known", "public_key": "ssh-ed25519 AAAA another comment" }]);
    Script::new().reply("GET /ssh-keys", 200, data(keys))
}

#[test]
fn there_is_an_offer_for_each_wanted_region_with_stock() {
    let regions = json!([{ "name": "us-east-1" }, { "name": "me-west-1" }]);
    let stock =
        json!({ "a": { "instance_type": a10(), "regions_with_capacity_available": regions } });
    let _script = Script::new().reply("GET /instance-types", 200, data(stock));
    let lambda: Lambda = configure(json!({ "regions": ["us-east-1"] })).unwrap();
    let [offer] = &lambda.offers(&Query::default()).unwrap()[..] else { panic!() };
    assert_eq!((&offer.id, offer.price, offer.vram_mib), (&order().offer.id, 0.75, 24576));
}

#[test]
fn a_machine_lives_from_launch_to_termination() {
    let missing = error("global/object-does-not-exist");
    let script = Script::new()
        .reply("GET /ssh-keys", 200, data(json!([])))
        .reply("POST /ssh-keys", 200, data(json!({ "name": "new", "public_key": "" })))
        .reply(LAUNCH, 200, data(json!({ "instance_ids": ["abc"] })))
        .reply("GET /instances/abc", 404, &missing)
        .reply("GET /instances/abc", 200, data(vm(json!("schedhost-test"), "active")))
        .reply(TERMINATE, 200, data(json!({ "terminated_instances": [] })))
        .reply(TERMINATE, 404, &missing)
        .reply("GET /instances/abc", 401, error("global/invalid-api-key"))
        .reply("GET /instances/abc", 404, &missing);
    let lambda = Lambda::default();
    let unseen = lambda.poll(&lambda.create(&order()).unwrap().handle, "").unwrap();
    assert_eq!(script.request(2).body_json()["ssh_key_names"], json!(["new"]));
    assert_eq!(unseen.status, Status::Starting);

    let Instance { handle, routes, .. } = lambda.poll(&unseen.handle, "").unwrap();
    assert_eq!(routes[0].host, "192.0.2.1");
    lambda.destroy(&handle).unwrap();
    lambda.destroy(&handle).unwrap();
    assert!(matches!(lambda.poll(&handle, ""), Err(Fault::Denied(_))));
    assert_eq!(lambda.poll(&handle, "").unwrap().status, Status::Gone);
}

#[test]
fn only_a_launch_can_have_an_unknown_outcome() {
    let launch = |status, body: Value| {
        let _script = with_our_key().reply(LAUNCH, status, body);
        Lambda::default().create(&order()).unwrap_err()
    };
    let sold_out = launch(400, error("instance-operations/launch/insufficient-capacity"));
    assert_eq!(sold_out, Fault::Unavailable("Lambda says: No. Try later.".into()));
    assert!(matches!(launch(400, error("global/quota-exceeded")), Fault::Denied(_)));
    assert!(matches!(launch(429, json!("slow down")), Fault::Busy(_)));
    assert!(matches!(launch(400, error("provider/internal-unavailable")), Fault::Unknown(_)));
    assert!(matches!(launch(502, json!("bad gateway")), Fault::Unknown(_)));

    let _script = Script::new().reply("GET /ssh-keys", 502, "");
    assert!(matches!(Lambda::default().create(&order()), Err(Fault::Busy(_))));
}

#[test]
fn the_list_has_our_live_machines_from_every_page() {
    let others = [vm(json!(null), "active"), vm(json!("schedhost-old"), "terminated")];
    let _script = Script::new()
        .reply("GET /instances", 200, json!({ "data": others, "page_token": "next" }))
        .reply("GET /instances", 200, data(json!([vm(json!("schedhost-a"), "booting")])))
        .reply("GET /instances", 200, "{}");
    let [instance] = &Lambda::default().list().unwrap().instances[..] else { panic!() };
    assert_eq!(instance.label, "schedhost-a");
    Lambda::default().list().unwrap_err();
}

#[test]
fn arm_machines_are_offered_only_to_a_job_that_names_a_gpu() {
    let stock = |field: &str, value: &str| {
        let mut kind = a10();
        kind[field] = json!(value);
        json!({ "instance_type": kind, "regions_with_capacity_available": [{ "name": "us-east-3" }] })
    };
    let stock = json!({ "a": stock("name", "gpu_1x_gh200"), "b": stock("architecture", "arm64") });
    for (gpu_model, count) in [(None, 0), (Some("GH200".into()), 2)] {
        let _script = Script::new().reply("GET /instance-types", 200, data(stock.clone()));
        let offers = Lambda::default().offers(&Query { gpu_model, ..Query::default() }).unwrap();
        assert_eq!(offers.len(), count);
    }
}

#[test]
fn a_machine_without_an_address_is_still_starting() {
    let mut row = vm(json!("schedhost-a"), "active");
    row["ip"] = Value::Null;
    let page = json!({ "data": [row], "page_token": "" });
    let _script = Script::new().reply("GET /instances", 200, page);
    assert_eq!(Lambda::default().list().unwrap().instances[0].status, Status::Starting);
}

#[test]
fn all_of_lambdas_origins_are_asked_for_unless_the_endpoint_is_elsewhere() {
    assert_eq!(Lambda::default().terms().access.origins, ORIGINS);
    let local: Lambda = configure(json!({ "endpoint": "http://127.0.0.1:1" })).unwrap();
    assert_eq!(local.terms().access.origins, ["http://127.0.0.1:1"]);
}
