//! Tests what a search asks the server for, and how it reads the reply.

use schedhost_sdk::cloud::http::Response;

use super::*;

const NAMES: &str = "GET /gpu_names/unique/";

fn found(changes: impl IntoIterator<Item = Value>) -> Value {
    json!({ "offers": Vec::from_iter(changes.into_iter().map(ask)) })
}

fn one_gpu() -> Query {
    Query { gpus: 1, ..Query::default() }
}

fn named(model: &str) -> Query {
    Query { gpu_model: Some(model.into()), ..one_gpu() }
}

/// Returns the body of the only search request that the query causes.
fn filters(vast: &Vast, query: &Query) -> Value {
    let names = [
        "A100 PCIE",
        "A100 SXM4",
        "RTX 3090",
        "RTX 3090 Ti",
        "RTX 4090",
        "RTX 4090D",
        "RTX 4080",
        "RTX 4080S",
        "Q RTX 8000",
        "Tesla V100",
        "L40",
        "L40S",
        "RX 7900 XTX",
    ];
    let mut script = Script::new();
    if query.gpu_model.is_some() {
        script = script.reply(NAMES, 200, json!({ "gpu_names": names }));
    }
    let script = script.reply(SEARCH, 200, found([json!({})]));
    vast.offers(query).unwrap();
    script.request(query.gpu_model.is_some().into()).body_json()
}

#[test]
fn offers_that_the_server_should_have_left_out_or_that_have_no_price_are_dropped() {
    let asks = [
        json!({ "id": 1, "verification": "deverified" }),
        json!({ "id": 2, "rented": true }),
        json!({ "id": 3, "disk_space": 31.5 }),
        json!({ "id": 4, "dph_base": null }),
        json!({ "id": 5, "storage_cost": null }),
        json!({ "id": 6, "geolocation": "Quebec, CA" }),
        json!({ "id": 7, "cpu_cores": null, "num_gpus": 2.0, "novelty": [] }),
    ];
    let _script = Script::new().reply(SEARCH, 200, json!({ "offers": asks.map(ask) }));
    let vast: Vast = configure(json!({ "countries": ["us"] })).unwrap();
    let offers = vast.offers(&Query::default()).unwrap();
    assert_eq!(offers.iter().map(|offer| (&*offer.id, offer.gpus)).collect::<Vec<_>>(), [("7", 2)]);
}

#[test]
fn a_model_is_searched_for_by_its_own_names_or_else_the_nearest() {
    for (wanted, sent) in [
        ("GeForce rtx_3090", json!(["RTX 3090"])),
        ("a100", json!(["A100 PCIE", "A100 SXM4"])),
        ("RTX 4090", json!(["RTX 4090"])),
        ("RTX 4080 Super", json!(["RTX 4080S"])),
        ("Quadro RTX 8000", json!(["Q RTX 8000"])),
        ("L40", json!(["L40"])),
        ("RTX 4091", json!(["RTX 4090", "RTX 3090", "RTX 4090D"])),
    ] {
        assert_eq!(filters(&Vast::default(), &named(wanted))["gpu_name"]["in"], sent);
    }
    let memory = &filters(&Vast::default(), &named("A100 40GB"))["gpu_ram"];
    let range = memory["gte"].as_u64().unwrap()..=memory["lte"].as_u64().unwrap();
    assert!(range.contains(&40960) && !range.contains(&81920));
}

#[test]
fn abbreviations_are_spelt_out() {
    for (short, long) in [
        ("RTX 4070S Ti", "RTX 4070 Ti Super"),
        ("RTX 2060S", "RTX 2060 Super"),
        ("GTX 1660 S", "GTX 1660 Super"),
        ("Q RTX 6000", "Quadro RTX 6000"),
        ("RTX 6000Ada", "RTX 6000 Ada"),
        ("RTX PRO 6000 S", "RTX PRO 6000 Server"),
        ("RTX 4090D", "RTX 4090D"),
        ("L40S", "L40S"),
    ] {
        let _script = Script::new().reply(SEARCH, 200, found([json!({ "gpu_name": short })]));
        assert_eq!(Vast::default().offers(&one_gpu()).unwrap()[0].gpu_model, long);
        assert!(schedhost_sdk::cloud::is_model(long, short), "{short}");
    }
}

#[test]
fn only_gpus_that_pytorch_supports_are_asked_for_unless_the_user_says_otherwise() {
    for (settings, query, expected) in [
        (json!({}), one_gpu(), json!(["nvidia", 750, 13])),
        (json!({}), Query::default(), json!([null, null, null])),
        (json!({}), Query { cuda: Some(12.4), ..one_gpu() }, json!(["nvidia", 750, 12.4])),
        (json!({}), named("V100"), json!([null, null, 13])),
        (json!({}), named("7900 XTX"), json!([null, null, null])),
        (json!({ "gpu_arch": "amd" }), one_gpu(), json!(["amd", null, null])),
        (
            json!({ "min_compute_capability": 8.6, "min_cuda": 0 }),
            one_gpu(),
            json!(["nvidia", 860, null]),
        ),
    ] {
        let sent = filters(&configure(settings).unwrap(), &query);
        let limits =
            [&sent["gpu_arch"]["eq"], &sent["compute_cap"]["gte"], &sent["cuda_max_good"]["gte"]];
        assert_eq!(json!(limits), expected, "{query:?}");
    }
}

#[test]
fn the_price_cap_and_the_order_follow_the_price_that_would_be_paid() {
    for (spot, field, other) in [(false, "dph_total", "min_bid"), (true, "min_bid", "dph_total")] {
        let sent = filters(&Vast::default(), &Query { spot, max_price: Some(0.3), ..one_gpu() });
        assert_eq!((&sent[field], &sent[other]), (&json!({ "lte": 0.3 }), &json!(null)));
        assert_eq!((&sent["order"][0][0], &sent["limit"]), (&json!(field), &json!(16)));
    }
}

#[test]
fn a_spent_quota_is_a_pause_until_its_reset() {
    for (reset, expected) in [("1798848000", "midnight UTC"), ("1798853400", "01:30 UTC")] {
        let response = Response {
            status: 429,
            headers: vec![("x-ratelimit-reset".into(), reset.into())],
            body: refusal("search_quota_exceeded", "No more.").into(),
        };
        let _script = Script::new().respond(SEARCH, response);
        let outcome = Vast::default().offers(&one_gpu());
        assert!(matches!(&outcome, Err(Fault::Busy(why)) if why.contains(expected)), "{outcome:?}");
    }
}

#[test]
fn heavy_traffic_brings_a_search_for_cheaper_traffic() {
    let costly = found((1..=16).map(|id| json!({ "id": id, "inet_down_cost": 0.04 })));
    let cheap = found([json!({ "id": 17, "inet_down_cost": 0.001 })]);
    let query = |gigabytes: &str| Query {
        labels: vec![("inbound-gb".into(), gigabytes.into())],
        ..one_gpu()
    };
    let script = Script::new().reply(SEARCH, 200, &costly);
    let script = script.reply(SEARCH, 200, &costly).reply(SEARCH, 200, cheap);
    assert_eq!(Vast::default().offers(&query("10")).unwrap().len(), 16);
    let offers = Vast::default().offers(&query("500.0")).unwrap();
    assert_eq!(offers[16].id, "17");
    let sent = script.request(2).body_json();
    let ceilings = json!([sent["inet_down_cost"]["lte"], sent["inet_up_cost"]["lte"]]);
    assert_eq!(ceilings, json!([0.01, 0.05]));
}
