//! Tests `plugin test` on cloud adapters, against a stand-in provider on loopback.

use rustix::process::Signal;
use schedhost_test_support::wait;

use super::{
    each_vice_breaks_its_rule, fixture,
    lambda::{KEY, Lambda},
    rules_with, test_plugin,
};
use crate::world::{Outcome, Running, World};

fn world() -> World {
    World::new().with_variable("KEY", KEY)
}

fn start(world: &World, lambda: &Lambda, flags: &[&str]) -> Running {
    let plugin = fixture("wrong-cloud");
    let endpoint = lambda.server.origin();
    let usual = ["plugin", "test", &plugin, "--json", "--endpoint", &endpoint, "--key-env", "KEY"];
    world.start(&[&usual, flags].concat())
}

#[test]
fn each_wrong_adapter_fails_for_its_own_reason_and_leaves_nothing_unannounced() {
    let vices = [
        ("crashes-on-pages", "answers", "not JSON"),
        ("repeats-offers", "offers", "two offers have the id"),
        ("loses-the-label", "create", "the machine's is \"\""),
        ("gives-no-route", "poll", "no route"),
        ("lists-nothing", "list", "it has 0 of 2"),
        ("reads-one-page", "paging", "it has 1 of 2"),
        ("destroys-nothing", "destroy", "it is running"),
        ("minds-the-missing", "destroy-twice", "`invalid`"),
        ("swallows-list-errors", "failed-list", "a list of 0"),
        ("takes-silence-for-gone", "outage", "it is gone"),
        ("waits-out-bad-keys", "bad-key", "`busy`"),
        ("orders-again", "lost-reply", "launch again"),
        ("takes-silence-for-no", "lost-reply", "`unavailable`"),
    ];
    let world = world();
    each_vice_breaks_its_rule(&vices, |flags| {
        let lambda = Lambda::start();
        let outcome = start(&world, &lambda, &[flags, &["--patience", "0s"]].concat()).finish();
        let account = lambda.account();
        assert!(account.launches <= 2, "{flags:?}");
        let is_announced = outcome.stderr.contains("machines may be left");
        assert_eq!(!account.instances.is_empty(), is_announced, "{flags:?}: {}", outcome.stderr);
        assert_eq!(is_announced, flags.contains(&"vice=destroys-nothing"));
        outcome
    });
}

#[test]
fn a_machine_whose_order_got_no_reply_is_found_and_destroyed() {
    let lambda = Lambda::start();
    lambda.account().drops_launch_replies = true;
    let outcome = start(&world(), &lambda, &["--record", "r.json"]).finish().exits(2);
    let report = outcome.says(&["failed at `create 1`", "nothing is recorded"]).json();
    assert!(rules_with("skipped", &report).contains(&"create") && report["ok"] == false);
    let account = lambda.account();
    assert_eq!((account.launches, account.instances.len()), (1, 0));
}

#[test]
fn an_interrupted_test_destroys_what_it_made() {
    let world = world();
    let lambda = Lambda::start();
    lambda.account().never_boots = true;
    let running = start(&world, &lambda, &["--patience", "1h"]);
    wait::until("both are ordered", || lambda.account().launches == 2);
    running.signal(Signal::INT);
    running.finish().exits(2).says(&["interrupted"]);
    assert!(lambda.account().instances.is_empty());
}

#[test]
fn with_no_provider_most_rules_are_skipped_and_nothing_is_sent() {
    let lambda = Lambda::start();
    let setting = format!("endpoint={}", lambda.server.origin());
    let report =
        test_plugin(&world(), &fixture("wrong-cloud"), &["--set", &setting]).exits(0).json();
    assert_eq!(rules_with("passed", &report), ["answers", "failed-list", "outage", "bad-key"]);
    assert_eq!(rules_with("skipped", &report).len(), 8);
    assert!(lambda.server.received().is_empty());
}

/// Even if a guard failed, these commands would reach nothing but the test's own server.
#[test]
fn going_beyond_loopback_takes_a_flag_and_a_third_party_adapter_gets_only_the_named_key() {
    let world = world().with_variable("WRONG_CLOUD_KEY", KEY);
    let lambda = Lambda::start();
    let endpoint = lambda.server.origin();
    let wrong = fixture("wrong-cloud");
    let refused = |outcome: Outcome, words: &[&str]| {
        assert_eq!(outcome.exits(2).says(words).stdout, "");
        assert!(lambda.server.received().is_empty());
    };
    // 0.0.0.0 is not a loopback address, although a connection to it reaches this machine.
    let elsewhere = endpoint.replace("127.0.0.1", "0.0.0.0");
    refused(
        test_plugin(&world, &wrong, &["--endpoint", &elsewhere]),
        &["--live", "may cost money"],
    );
    refused(test_plugin(&world, "gce", &["--endpoint", &endpoint]), &["--key-file"]);
    world.write("google.json", "{}");
    let flags = ["--endpoint", &endpoint, "--key-file", "google.json"];
    refused(test_plugin(&world, "gce", &flags), &["token_uri", "--live"]);
    refused(
        test_plugin(&world, &wrong, &["--live", "--set", &format!("endpoint={endpoint}")]),
        &["--allow"],
    );
    refused(test_plugin(&world, &wrong, &["--live", "--endpoint", &endpoint]), &["--key-env"]);
    refused(start(&world, &lambda, &["--record", "no/such/folder"]).finish(), &["cannot write"]);

    test_plugin(&world, &wrong, &["--endpoint", &endpoint])
        .exits(2)
        .says(&["API key is not valid"]);
    assert!(
        lambda
            .server
            .received()
            .iter()
            .all(|received| !received.headers["authorization"].contains(KEY))
    );
    start(&world, &lambda, &["--live"]).finish().exits(0).says(&["may cost money"]);
}

#[test]
fn a_recording_shows_faults_and_one_that_does_not_fit_is_no_pass() {
    let world = world();
    let wrong = fixture("wrong-cloud");
    start(&world, &Lambda::start(), &["--record", "r.json"]).finish().exits(0);
    let replay = |file, flags: &[&str]| {
        test_plugin(&world, &wrong, &[&["--recording", file], flags].concat())
    };
    for (vice, rule) in [("vice=reads-one-page", "paging"), ("vice=orders-again", "lost-reply")] {
        assert_eq!(
            rules_with("failed", &replay("r.json", &["--set", vice]).exits(1).json()),
            [rule]
        );
    }

    let text = std::fs::read_to_string(world.project().join("r.json")).unwrap();
    world.write("saved.json", &format!("\u{feff}{}", text.replace('\n', "\r\n")));
    replay("saved.json", &[]).exits(0);
    world.write("stale.json", &text.replace("/launch", "/order"));
    let report = replay("stale.json", &[]).exits(2).says(&["does not fit", "launch"]).json();
    assert!(rules_with("skipped", &report).contains(&"create"));
    world.write("cut.json", &text[..text.len() / 2]);
    replay("cut.json", &[]).exits(2).says(&["cut.json is no recording"]);
    replay("absent.json", &[]).exits(2).says(&["cannot read absent.json"]);
}
