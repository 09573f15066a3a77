//! Tests the vast.ai adapter.

use std::{fs, time::Duration};

use schedhost_core::{
    CloudCall, Fault,
    InstanceStatus::{Gone, Running, Starting, Stopped, Unreachable},
    Purchase, Query,
};
use schedhost_test_support::{cloud::FakeCloud, require, wait};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{HOUR, Harness, SUITE, failure_kind, fault_kind, from_now};

pub fn harness(fake_settings: Value) -> Harness {
    let fake = FakeCloud::vast();
    fake.set(fake_settings);
    let key = fake.key().to_owned();
    Harness::new(fake, "vast", &[], ("VAST_API_KEY", &key))
}

fn model(name: &str) -> Query {
    let mut query = Query { min_reliability: 0.9, min_bandwidth: 50.0, ..Query::default() };
    query.needs.gpus = 1;
    query.needs.gpu_model = Some(name.into());
    query
}

#[test]
fn a_machine_is_rented_at_its_offers_price_reached_by_both_routes_and_destroyed() {
    require!(SUITE, "sshd", "ssh");
    let harness = harness(json!({ "attach_twice": "error", "destroy_lag": 0.3 }));
    for (id, already_gone) in [("105", "no_such_instance"), ("105-spot", "not_found")] {
        harness.fake.set(json!({ "already_gone": already_gone }));
        let purchase = harness.purchase(id, id);
        let mut instance = harness.boot(&purchase);
        assert_eq!(instance.spot, Some(id.ends_with("spot")));
        assert!((instance.price.unwrap() - purchase.price).abs() < 1e-9);
        assert_eq!(instance.routes.len(), 2);
        instance.routes.iter().for_each(|route| harness.assert_login_works(&instance, route));

        let mut listed = harness.list().unwrap().instances.remove(0);
        assert_eq!(listed.id, instance.id);
        assert_eq!(harness.poll(&mut listed), Ok(Running));
        harness.release(&mut instance);
        harness.release(&mut listed);
        harness.destroy(&instance).unwrap();
    }
}

#[test]
fn a_machine_without_open_ports_is_reached_through_the_proxy() {
    require!(SUITE, "sshd", "ssh");
    let harness = harness(json!({ "show_ports": "array" }));
    let mut instance = harness.boot(&harness.purchase("107", "a"));
    for no_ports in ["null", "absent"] {
        harness.fake.set(json!({ "no_ports": no_ports }));
        harness.poll(&mut instance).unwrap();
        let [route] = &instance.routes[..] else { panic!("{instance:?}") };
        harness.assert_login_works(&instance, route);
    }
}

#[test]
fn the_right_offers_are_found_however_the_server_reads_the_filters() {
    let harness = harness(json!({}));
    // A server that ignores the filters still sends only one short reply.
    let market = harness.fake.post("set", json!({}));
    harness.fake.set(json!({ "offers": market["offers"].as_array().unwrap()[..15] }));
    let suitable = |query: &Query| {
        let offers = harness.offers(query).unwrap().into_iter();
        Vec::from_iter(
            offers.filter(|offer| query.objection(offer).is_none()).map(|offer| offer.id),
        )
    };
    let mut big = model("rtx4090");
    big.needs.vram_mib = 24_000_000_000 >> 20;
    for search in ["literal", "cautious", "sloppy"] {
        harness.fake.set(json!({ "search": search }));
        assert_eq!(suitable(&model("RTX_3090")), ["101"]);
        assert_eq!(suitable(&big), ["105", "107", "108"]);
    }

    harness.fake.set(json!({ "search": "literal", "search_cap": 2, "cpu_ram": "machine" }));
    assert_eq!(suitable(&model("a100")), ["111", "112"]);
    assert_eq!(harness.offers(&model("a100")).unwrap()[0].memory_mib, 64000);
    assert!(suitable(&model("H10 SXM")).is_empty());
    harness.fake.set(json!({ "search_cap": 64 }));
    assert!(
        harness
            .offers(&model("H10 SXM"))
            .unwrap()
            .iter()
            .any(|offer| offer.gpu_model == "H100 SXM")
    );

    harness.fake.set(json!({ "search_quota": 0 }));
    let refusal = harness.call_once(&CloudCall::Offers(big));
    assert!(matches!(&refusal, Err(Fault::Busy(why)) if why.contains("midnight")), "{refusal:?}");
}

fn any_gpu() -> Query {
    let mut query = Query::default();
    query.needs.gpus = 1;
    query
}

#[test]
fn old_cards_old_drivers_and_costly_traffic_are_left_out_and_the_setting_is_named() {
    for search in ["literal", "sloppy"] {
        let offers = harness(json!({ "search": search })).offers(&any_gpu()).unwrap();
        let unusable = ["106", "109", "116", "117", "118"];
        assert!(offers.iter().all(|offer| !unusable.contains(&offer.id.as_str())), "{offers:?}");
    }
    let harness = harness(json!({ "offers": [
        { "id": 1, "cuda_max_good": 12.4 },
        { "id": 2, "inet_up_cost": 0.9 },
    ]}));
    let message = harness.offers(&any_gpu()).unwrap_err().to_string();
    assert!(message.contains("max_traffic_price = 0.05, min_cuda = 13.0"), "{message}");
}

#[test]
fn a_large_market_costs_one_short_search_which_finds_the_few_offers_under_the_cap() {
    let offer = |id: u32| json!({ "id": id, "dph_base": 0.1 + f64::from(id) / 100.0 });
    let offers: Value = (1..=2000).map(offer).collect();
    let harness = harness(json!({ "offers": offers, "search_sample": 32 }));
    let mut query = any_gpu();
    query.requirements.spot = true;
    assert_eq!(harness.offers(&query).unwrap().len(), 32);
    assert_eq!(
        (harness.requests("search"), &harness.fake.ledger()["search_rows"]),
        (1, &json!(16))
    );

    assert_eq!(harness.offers(&Query { machines: 20, ..any_gpu() }).unwrap().len(), 24);

    query.requirements.spot = false;
    query.requirements.max_price = Some(0.13);
    assert_eq!(
        Vec::from_iter(harness.offers(&query).unwrap().iter().map(|offer| &*offer.id)),
        ["1", "2"]
    );
}

#[test]
fn memory_is_right_whether_the_server_states_a_share_or_the_whole_machine() {
    let quarter = |id: u32, megabytes: u32| json!({ "id": id, "machine_id": id, "dph_base": id, "cpu_ram": megabytes });
    let half = |id: u32, megabytes: u32| {
        json!({
            "id": id + 100, "machine_id": id, "dph_base": id + 100, "num_gpus": 2,
            "cpu_cores_effective": 32, "cpu_ram": 2 * megabytes,
        })
    };
    let machines = (1..=20).map(|id| (id, if id < 20 { 12_000 } else { 64_000 }));
    let offers: Value =
        machines.flat_map(|(id, size)| [quarter(id, size), half(id, size)]).collect();
    let harness = harness(json!({ "offers": offers }));
    let mut query = any_gpu();
    query.needs.memory_mib = 32_000;
    for reading in ["share", "machine"] {
        harness.fake.set(json!({ "cpu_ram": reading }));
        let offers = harness.offers(&query).unwrap().into_iter();
        let suitable = offers.filter(|offer| query.objection(offer).is_none());
        let found = Vec::from_iter(suitable.map(|offer| (offer.id, offer.memory_mib)));
        assert_eq!(found, [("20".into(), 64_000), ("120".into(), 128_000)], "{reading}");
    }
}

#[test]
fn either_way_of_giving_the_key_is_enough() {
    require!(SUITE, "sshd", "ssh");
    for keys in ["attached", "onstart"] {
        let harness = harness(json!({ "keys": keys }));
        let instance = harness.boot(&harness.purchase("101", "a"));
        harness.assert_login_works(&instance, &instance.routes[0]);
    }
}

#[test]
fn each_refusal_to_create_is_told_apart_and_never_repeated() {
    let harness = harness(json!({ "rate_scale": 0 }));
    let order = CloudCall::Create(Box::new(harness.purchase("101-spot", "a")));
    let cases = [
        ("unavailable", "offer_gone cannot_start unavailable"),
        ("denied", "bad_key bad_key_404 session_expired no_permission no_credit"),
        ("invalid", "invalid_args invalid_price message_only"),
        ("busy", "rate_limit rate_limit_text rate_limit_detail"),
        ("unknown", "server_error bad_gateway not_json bare_404 unsuccessful"),
    ];
    for (expected, errors) in cases {
        for error in errors.split(' ') {
            let before = harness.requests("create");
            harness.refuse("create", error);
            assert_eq!(fault_kind(harness.call_once(&order)), expected, "{error}");
            assert_eq!(harness.requests("create"), before + 1);
        }
    }
    harness.fake.set(json!({ "busy_offers": [101] }));
    assert_eq!(fault_kind(harness.call(&order)), "unavailable");
    assert_eq!(harness.fake.ledger()["instances"], json!([]));
}

#[test]
fn a_bid_that_is_too_low_leaves_nothing_behind() {
    let harness = harness(json!({}));
    for (index, way) in ["created_200", "created_400", "refused"].into_iter().enumerate() {
        harness.fake.set(json!({ "low_bid": way }));
        match harness
            .create(&Purchase { price: 0.02, ..harness.purchase("101-spot", &index.to_string()) })
        {
            Ok(mut instance) => {
                assert_eq!(failure_kind(instance.status.clone()), "unavailable");
                harness.release(&mut instance);
            }
            refusal => assert_eq!((way, fault_kind(refusal)), ("refused", "unavailable")),
        }
    }
    assert_eq!(harness.fake.ledger()["live"], 0);
}

#[test]
fn an_unanswered_order_and_its_duplicate_are_listed_and_unrelated_machines_are_not() {
    require!(SUITE, "sshd");
    let harness = harness(json!({ "page_size": 2, "listing_lag": 0.3 }));
    for label in [json!("mine"), json!(null), json!("not-schedhost-a")] {
        harness.fake.post("plant", json!({ "label": label }));
    }
    for (label, fault, expected) in
        [("a", "drop", "unknown"), ("b", "late", "unknown"), ("c", "twice", "ok")]
    {
        harness.fake.fault(json!({ "call": "create", "kind": fault }));
        assert_eq!(fault_kind(harness.create(&harness.purchase("101", label))), expected);
    }
    let mut found = wait::for_value("all four are listed", || {
        Some(harness.list().unwrap().instances).filter(|instances| instances.len() == 4)
    });
    for error in ["deprecated", "invalid_token", "unsuccessful", "not_json", "bad_key_404"] {
        harness.fake.fault(json!({ "call": "list", "kind": "error", "error": error, "skip": 1 }));
        harness.list().unwrap_err();
    }
    found.iter_mut().rev().for_each(|instance| harness.release(instance));
    assert_eq!(harness.fake.ledger()["live"], 3);
}

#[test]
fn a_new_machine_that_is_not_listed_yet_is_not_gone() {
    require!(SUITE, "sshd");
    let harness = harness(json!({ "listing_lag": 3600, "show_lag": 3600 }));
    let mut seen_late = harness.create(&harness.purchase("101", "a")).unwrap();
    let mut never_seen = harness.create(&harness.purchase("101", "b")).unwrap();
    for _ in 0..10 {
        assert_eq!(harness.poll(&mut seen_late), Ok(Starting));
    }
    harness.release(&mut never_seen);
    harness.fake.set(json!({ "show_lag": 0 }));
    assert_eq!(harness.wait_for_change(&Starting, &mut seen_late), Running);
}

#[test]
fn no_error_is_mistaken_for_gone_or_destroyed() {
    require!(SUITE, "sshd");
    let harness = harness(json!({}));
    let mut instance = harness.boot(&harness.purchase("101", "a"));
    harness.fake.set(json!({ "listing_lag": 3600 }));
    for error in ["bad_key_404", "session_expired", "bare_404", "unsuccessful", "not_json"] {
        harness.refuse("show", error);
        harness.poll(&mut instance).unwrap_err();
        harness.refuse("destroy", error);
        harness.destroy(&instance).unwrap_err();
    }
    harness.control("vanish", &instance);
    assert_eq!(harness.poll(&mut instance), Ok(Gone));
}

#[test]
fn a_machine_that_cannot_boot_fails() {
    let harness = harness(json!({}));
    for status in ["created", "exited", "unknown", "offline"] {
        harness.fake.fault(json!({ "call": "create", "kind": "never_boots", "status": status }));
        let mut instance = harness.create(&harness.purchase("101", status)).unwrap();
        assert_eq!(
            failure_kind(harness.wait_for_change(&Starting, &mut instance)),
            "unavailable",
            "{status}"
        );
        harness.release(&mut instance);
    }
    for (flaw, reason) in [("failing_pull", "unexpected EOF"), ("stops_while_loading", "Secrets")] {
        harness.fake.fault(json!({ "call": "create", "kind": flaw }));
        let mut instance =
            harness.create(&harness.purchase("101", &flaw.replace('_', "-"))).unwrap();
        let status = harness.wait_for_change(&Starting, &mut instance);
        assert!(format!("{status:?}").contains(reason), "{status:?}");
        assert_eq!(failure_kind(status), "unavailable");
        harness.release(&mut instance);
    }
}

#[test]
fn being_outbid_is_distinguished_from_being_unreachable() {
    require!(SUITE, "sshd");
    let harness = harness(json!({ "destroy_offline": "deferred" }));
    let mut instance = harness.boot(&harness.purchase("101-spot", "a"));
    for status in ["frozen", "unknown", "rebooting", "exited"] {
        harness.fake.post("status", json!({ "id": instance.label, "status": status }));
        assert_eq!(harness.poll(&mut instance), Ok(Unreachable), "{status}");
    }
    harness.control("revoke", &instance);
    for shown in ["exited", "stopped", "loading"] {
        harness.fake.set(json!({ "outbid_shows": shown }));
        assert_eq!(harness.poll(&mut instance), Ok(Stopped), "{shown}");
    }
    assert_eq!(fault_kind(harness.start(&instance, from_now(HOUR))), "unavailable");

    harness.control("resume", &instance);
    harness.wait_for_status(&Running, &mut instance);
    harness.control("offline", &instance);
    harness.destroy(&instance).unwrap();
    assert_eq!(harness.poll(&mut instance), Ok(Unreachable));
    harness.control("resume", &instance);
    harness.wait_for_status(&Gone, &mut instance);
}

#[test]
fn the_watchdog_stops_an_unattended_machine_with_whichever_client_the_image_has() {
    require!(SUITE, "sshd", "curl", "python3", "wget");
    for client in ["curl", "python3", "wget"] {
        // Bash reads this file before the watchdog script, which then finds only this client.
        let folder = TempDir::new().unwrap();
        let startup = folder.path().join("startup.sh");
        let used = folder.path().join("used");
        let text = format!(
            "unset BASH_ENV
            command() {{ [ \"$2\" = {client} ]; }}
            {client}() {{ : >{used:?}; builtin command {client} \"$@\"; }}"
        );
        fs::write(&startup, text).unwrap();

        let harness = harness(json!({ "env": { "BASH_ENV": startup } }));
        harness.refuse("self_stop", "unsuccessful");
        harness.refuse("self_stop", "server_error");
        let unattended = Duration::from_secs(1);
        let purchase = Purchase { unattended, ..harness.purchase("101", "a") };
        let mut instance = harness.create(&purchase).unwrap();
        harness.wait_for_status(&Stopped, &mut instance);
        assert_eq!((harness.requests("self_stop"), used.exists()), (3, true), "{client}");

        harness.start(&instance, from_now(HOUR)).unwrap();
        wait::until("it has stopped itself again", || harness.requests("self_stop") > 3);
    }
}

#[test]
fn the_watchdog_destroys_a_machine_that_has_expired() {
    require!(SUITE, "sshd", "curl");
    let harness = harness(json!({}));
    let expiry = Some(from_now(Duration::ZERO));
    let unattended = Duration::from_secs(1);
    let mut instance =
        harness.create(&Purchase { expiry, unattended, ..harness.purchase("101", "a") }).unwrap();
    wait::until("it has destroyed itself", || harness.fake.ledger()["live"] == 0);
    harness.wait_for_status(&Gone, &mut instance);
    assert_eq!(harness.requests("destroy"), 0);
}

#[test]
fn a_bad_key_is_named_whatever_its_status() {
    let harness =
        Harness::new(FakeCloud::vast(), "vast", &[], ("VAST_API_KEY", "not-the-right-key"));
    for status in [401, 404] {
        harness.fake.set(json!({ "bad_key_status": status }));
        assert!(harness.list().unwrap_err().to_string().contains("VAST_API_KEY"));
        assert_eq!(fault_kind(harness.offers(&Query::default())), "denied");
    }
}
