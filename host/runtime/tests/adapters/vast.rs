//! The vast.ai adapter.

use std::{fs, time::Duration};

use schedhost_core::{
    CloudCall, Fault,
    InstanceStatus::{Gone, Running, Starting, Stopped, Unreachable},
    Purchase, Query,
};
use schedhost_test_support::{cloud::FakeCloud, require, wait};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::site::{HOUR, SUITE, Site, failure, from_now, kind};

pub fn site(knobs: Value) -> Site {
    let fake = FakeCloud::vast();
    fake.set(knobs);
    let key = fake.key().to_owned();
    Site::new(fake, "vast", &[], ("VAST_API_KEY", &key))
}

fn model(name: &str) -> Query {
    let mut query = Query { min_reliability: 0.9, min_bandwidth: 50.0, ..Query::default() };
    (query.needs.gpus, query.needs.gpu_model) = (1, Some(name.into()));
    query
}

#[test]
fn a_machine_is_rented_at_its_offers_price_entered_by_both_routes_and_destroyed() {
    require!(SUITE, "sshd", "ssh");
    let site = site(json!({ "attach_twice": "error", "destroy_lag": 0.3 }));
    for (id, already_gone) in [("105", "no_such_instance"), ("105-spot", "not_found")] {
        site.fake.set(json!({ "already_gone": already_gone }));
        let purchase = site.purchase(id, id);
        let mut instance = site.boot(&purchase);
        assert_eq!(instance.spot, Some(id.ends_with("spot")));
        assert!((instance.price.unwrap() - purchase.price).abs() < 1e-9);
        assert_eq!(instance.routes.len(), 2);
        instance.routes.iter().for_each(|route| site.assert_admits(&instance, route));

        let mut listed = site.list().unwrap().instances.remove(0);
        assert_eq!(listed.id, instance.id);
        assert_eq!(site.poll(&mut listed), Ok(Running));
        site.release(&mut instance);
        site.release(&mut listed);
        site.destroy(&instance).unwrap();
    }
}

#[test]
fn a_machine_without_open_ports_is_entered_through_the_proxy() {
    require!(SUITE, "sshd", "ssh");
    let site = site(json!({ "show_ports": "array" }));
    let mut instance = site.boot(&site.purchase("107", "a"));
    for no_ports in ["null", "absent"] {
        site.fake.set(json!({ "no_ports": no_ports }));
        site.poll(&mut instance).unwrap();
        let [route] = &instance.routes[..] else { panic!("{instance:?}") };
        site.assert_admits(&instance, route);
    }
}

#[test]
fn the_right_offers_are_found_however_the_server_reads_the_filters() {
    let site = site(json!({}));
    // A server that ignores the filters still sends only one short reply.
    let market = site.fake.post("set", json!({}));
    site.fake.set(json!({ "offers": market["offers"].as_array().unwrap()[..15] }));
    let suitable = |query: &Query| {
        let offers = site.offers(query).unwrap().into_iter();
        Vec::from_iter(offers.filter(|offer| query.objection(offer).is_none()).map(|it| it.id))
    };
    let mut big = model("rtx4090");
    big.needs.vram_mib = 24_000_000_000 >> 20;
    for search in ["literal", "cautious", "sloppy"] {
        site.fake.set(json!({ "search": search }));
        assert_eq!(suitable(&model("RTX_3090")), ["101"]);
        assert_eq!(suitable(&big), ["105", "107", "108"]);
    }

    site.fake.set(json!({ "search": "literal", "search_cap": 2, "cpu_ram": "machine" }));
    assert_eq!(suitable(&model("a100")), ["111", "112"]);
    assert_eq!(site.offers(&model("a100")).unwrap()[0].memory_mib, 64000);
    assert!(suitable(&model("H10 SXM")).is_empty());
    site.fake.set(json!({ "search_cap": 64 }));
    assert!(site.offers(&model("H10 SXM")).unwrap().iter().any(|it| it.gpu_model == "H100 SXM"));

    site.fake.set(json!({ "search_quota": 0 }));
    let refusal = site.call_once(&CloudCall::Offers(big));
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
        let offers = site(json!({ "search": search })).offers(&any_gpu()).unwrap();
        let unusable = ["106", "109", "116", "117", "118"];
        assert!(offers.iter().all(|offer| !unusable.contains(&offer.id.as_str())), "{offers:?}");
    }
    let site = site(json!({ "offers": [
        { "id": 1, "cuda_max_good": 12.4 },
        { "id": 2, "inet_up_cost": 0.9 },
    ]}));
    let message = site.offers(&any_gpu()).unwrap_err().to_string();
    assert!(message.contains("max_traffic_price = 0.05, min_cuda = 13.0"), "{message}");
}

#[test]
fn a_large_market_costs_one_short_search_which_finds_the_few_offers_under_the_cap() {
    let offer = |id: u32| json!({ "id": id, "dph_base": 0.1 + f64::from(id) / 100.0 });
    let offers: Value = (1..=2000).map(offer).collect();
    let site = site(json!({ "offers": offers, "search_sample": 32 }));
    let mut query = any_gpu();
    query.requirements.spot = true;
    assert_eq!(site.offers(&query).unwrap().len(), 32);
    assert_eq!((site.requests("search"), &site.fake.ledger()["search_rows"]), (1, &json!(16)));

    assert_eq!(site.offers(&Query { machines: 20, ..any_gpu() }).unwrap().len(), 24);

    (query.requirements.spot, query.requirements.max_price) = (false, Some(0.13));
    assert_eq!(Vec::from_iter(site.offers(&query).unwrap().iter().map(|it| &*it.id)), ["1", "2"]);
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
    let site = site(json!({ "offers": offers }));
    let mut query = any_gpu();
    query.needs.memory_mib = 32_000;
    for reading in ["share", "machine"] {
        site.fake.set(json!({ "cpu_ram": reading }));
        let offers = site.offers(&query).unwrap().into_iter();
        let suitable = offers.filter(|offer| query.objection(offer).is_none());
        let found = Vec::from_iter(suitable.map(|offer| (offer.id, offer.memory_mib)));
        assert_eq!(found, [("20".into(), 64_000), ("120".into(), 128_000)], "{reading}");
    }
}

#[test]
fn either_way_of_giving_the_key_is_enough() {
    require!(SUITE, "sshd", "ssh");
    for keys in ["attached", "onstart"] {
        let site = site(json!({ "keys": keys }));
        let instance = site.boot(&site.purchase("101", "a"));
        site.assert_admits(&instance, &instance.routes[0]);
    }
}

#[test]
fn each_refusal_to_create_is_told_apart_and_never_repeated() {
    let site = site(json!({ "rate_scale": 0 }));
    let order = CloudCall::Create(Box::new(site.purchase("101-spot", "a")));
    let cases = [
        ("unavailable", "offer_gone cannot_start unavailable"),
        ("denied", "bad_key bad_key_404 session_expired no_permission no_credit"),
        ("invalid", "invalid_args invalid_price message_only"),
        ("busy", "rate_limit rate_limit_text rate_limit_detail"),
        ("unknown", "server_error bad_gateway not_json bare_404 unsuccessful"),
    ];
    for (expected, errors) in cases {
        for error in errors.split(' ') {
            let before = site.requests("create");
            site.refuse("create", error);
            assert_eq!(kind(site.call_once(&order)), expected, "{error}");
            assert_eq!(site.requests("create"), before + 1);
        }
    }
    site.fake.set(json!({ "busy_offers": [101] }));
    assert_eq!(kind(site.call(&order)), "unavailable");
    assert_eq!(site.fake.ledger()["instances"], json!([]));
}

#[test]
fn a_bid_that_is_too_low_leaves_nothing_behind() {
    let site = site(json!({}));
    for (index, way) in ["created_200", "created_400", "refused"].into_iter().enumerate() {
        site.fake.set(json!({ "low_bid": way }));
        match site
            .create(&Purchase { price: 0.02, ..site.purchase("101-spot", &index.to_string()) })
        {
            Ok(mut instance) => {
                assert_eq!(failure(instance.status.clone()), "unavailable");
                site.release(&mut instance);
            }
            refusal => assert_eq!((way, kind(refusal)), ("refused", "unavailable")),
        }
    }
    assert_eq!(site.fake.ledger()["live"], 0);
}

#[test]
fn an_unanswered_order_and_its_duplicate_turn_up_in_the_list_and_strangers_do_not() {
    require!(SUITE, "sshd");
    let site = site(json!({ "page_size": 2, "listing_lag": 0.3 }));
    for label in [json!("mine"), json!(null), json!("not-schedhost-a")] {
        site.fake.post("plant", json!({ "label": label }));
    }
    for (label, fault, expected) in
        [("a", "drop", "unknown"), ("b", "late", "unknown"), ("c", "twice", "ok")]
    {
        site.fake.fault(json!({ "call": "create", "kind": fault }));
        assert_eq!(kind(site.create(&site.purchase("101", label))), expected);
    }
    let mut found = wait::for_value("all four are listed", || {
        Some(site.list().unwrap().instances).filter(|instances| instances.len() == 4)
    });
    for error in ["deprecated", "invalid_token", "unsuccessful", "not_json", "bad_key_404"] {
        site.fake.fault(json!({ "call": "list", "kind": "error", "error": error, "skip": 1 }));
        site.list().unwrap_err();
    }
    found.iter_mut().rev().for_each(|instance| site.release(instance));
    assert_eq!(site.fake.ledger()["live"], 3);
}

#[test]
fn a_new_machine_is_not_gone_for_being_out_of_view() {
    require!(SUITE, "sshd");
    let site = site(json!({ "listing_lag": 3600, "show_lag": 3600 }));
    let mut seen_late = site.create(&site.purchase("101", "a")).unwrap();
    let mut never_seen = site.create(&site.purchase("101", "b")).unwrap();
    for _ in 0..10 {
        assert_eq!(site.poll(&mut seen_late), Ok(Starting));
    }
    site.release(&mut never_seen);
    site.fake.set(json!({ "show_lag": 0 }));
    assert_eq!(site.after(&Starting, &mut seen_late), Running);
}

#[test]
fn no_error_passes_for_gone_or_for_destroyed() {
    require!(SUITE, "sshd");
    let site = site(json!({}));
    let mut instance = site.boot(&site.purchase("101", "a"));
    site.fake.set(json!({ "listing_lag": 3600 }));
    for error in ["bad_key_404", "session_expired", "bare_404", "unsuccessful", "not_json"] {
        site.refuse("show", error);
        site.poll(&mut instance).unwrap_err();
        site.refuse("destroy", error);
        site.destroy(&instance).unwrap_err();
    }
    site.control("vanish", &instance);
    assert_eq!(site.poll(&mut instance), Ok(Gone));
}

#[test]
fn a_machine_that_cannot_boot_fails() {
    let site = site(json!({}));
    for status in ["created", "exited", "unknown", "offline"] {
        site.fake.fault(json!({ "call": "create", "kind": "never_boots", "status": status }));
        let mut instance = site.create(&site.purchase("101", status)).unwrap();
        assert_eq!(failure(site.after(&Starting, &mut instance)), "unavailable", "{status}");
        site.release(&mut instance);
    }
    for (flaw, reason) in [("failing_pull", "unexpected EOF"), ("stops_while_loading", "Secrets")] {
        site.fake.fault(json!({ "call": "create", "kind": flaw }));
        let mut instance = site.create(&site.purchase("101", &flaw.replace('_', "-"))).unwrap();
        let status = site.after(&Starting, &mut instance);
        assert!(format!("{status:?}").contains(reason), "{status:?}");
        assert_eq!(failure(status), "unavailable");
        site.release(&mut instance);
    }
}

#[test]
fn being_outbid_is_told_from_being_cut_off() {
    require!(SUITE, "sshd");
    let site = site(json!({ "destroy_offline": "deferred" }));
    let mut instance = site.boot(&site.purchase("101-spot", "a"));
    for status in ["frozen", "unknown", "rebooting", "exited"] {
        site.fake.post("status", json!({ "id": instance.label, "status": status }));
        assert_eq!(site.poll(&mut instance), Ok(Unreachable), "{status}");
    }
    site.control("revoke", &instance);
    for shown in ["exited", "stopped", "loading"] {
        site.fake.set(json!({ "outbid_shows": shown }));
        assert_eq!(site.poll(&mut instance), Ok(Stopped), "{shown}");
    }
    assert_eq!(kind(site.start(&instance, from_now(HOUR))), "unavailable");

    site.control("resume", &instance);
    site.until(&Running, &mut instance);
    site.control("offline", &instance);
    site.destroy(&instance).unwrap();
    assert_eq!(site.poll(&mut instance), Ok(Unreachable));
    site.control("resume", &instance);
    site.until(&Gone, &mut instance);
}

#[test]
fn the_watchdog_stops_an_unattended_machine_with_whichever_client_the_image_has() {
    require!(SUITE, "sshd", "curl", "python3", "wget");
    for client in ["curl", "python3", "wget"] {
        // Bash reads this before the script, which then finds this client alone.
        let folder = TempDir::new().unwrap();
        let (startup, used) = (folder.path().join("startup.sh"), folder.path().join("used"));
        let text = format!(
            "unset BASH_ENV
            command() {{ [ \"$2\" = {client} ]; }}
            {client}() {{ : >{used:?}; builtin command {client} \"$@\"; }}"
        );
        fs::write(&startup, text).unwrap();

        let site = site(json!({ "env": { "BASH_ENV": startup } }));
        site.refuse("self_stop", "unsuccessful");
        site.refuse("self_stop", "server_error");
        let unattended = Duration::from_secs(1);
        let purchase = Purchase { unattended, ..site.purchase("101", "a") };
        let mut instance = site.create(&purchase).unwrap();
        site.until(&Stopped, &mut instance);
        assert_eq!((site.requests("self_stop"), used.exists()), (3, true), "{client}");

        site.start(&instance, from_now(HOUR)).unwrap();
        wait::until("it has stopped itself again", || site.requests("self_stop") > 3);
    }
}

#[test]
fn the_watchdog_destroys_a_machine_that_has_expired() {
    require!(SUITE, "sshd", "curl");
    let site = site(json!({}));
    let (expiry, unattended) = (Some(from_now(Duration::ZERO)), Duration::from_secs(1));
    let mut instance =
        site.create(&Purchase { expiry, unattended, ..site.purchase("101", "a") }).unwrap();
    wait::until("it has destroyed itself", || site.fake.ledger()["live"] == 0);
    site.until(&Gone, &mut instance);
    assert_eq!(site.requests("destroy"), 0);
}

#[test]
fn a_bad_key_is_named_whatever_its_status() {
    let site = Site::new(FakeCloud::vast(), "vast", &[], ("VAST_API_KEY", "not-the-right-key"));
    for status in [401, 404] {
        site.fake.set(json!({ "bad_key_status": status }));
        assert!(site.list().unwrap_err().to_string().contains("VAST_API_KEY"));
        assert_eq!(kind(site.offers(&Query::default())), "denied");
    }
}
