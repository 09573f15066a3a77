//! Tests `plugin test` on the plugins that we ship and on plugins that are wrong on purpose.

mod clouds;
mod lambda;
mod recordings;
mod tls;

use std::{collections::BTreeSet, fs};

use serde_json::{Value, json};

use crate::world::{Outcome, World, assert_contains, checkout};

fn test_plugin(world: &World, plugin: &str, flags: &[&str]) -> Outcome {
    world.run(&[&["plugin", "test", plugin, "--json"], flags].concat())
}

fn in_checkout(path: &str) -> String {
    checkout().join(path).display().to_string()
}

fn fixture(name: &str) -> String {
    in_checkout(&format!("plugins/fixtures/{name}.wasm"))
}

fn rules(report: &Value) -> impl Iterator<Item = &Value> {
    report["rules"].as_array().unwrap().iter()
}

/// Returns the names of the rules with this verdict.
fn rules_with<'a>(verdict: &str, report: &'a Value) -> Vec<&'a str> {
    let found = rules(report).filter(|rule| rule["verdict"] == verdict);
    found.map(|rule| rule["name"].as_str().unwrap()).collect()
}

/// Checks a fixture whose `vice` setting selects a deliberate bug. Each row of `vices` has a value
/// of that setting, the one rule that it must break, and words that the report must contain.
/// Without the setting the fixture must pass every rule, and every rule must have a row.
#[track_caller]
fn each_vice_breaks_its_rule(
    vices: &[(&str, &str, &str)],
    test_fixture: impl Fn(&[&str]) -> Outcome,
) {
    let sound = test_fixture(&[]).exits(0).json();
    let all: BTreeSet<_> = rules(&sound).map(|rule| rule["name"].as_str().unwrap()).collect();
    assert_eq!(all, rules_with("passed", &sound).into_iter().collect(), "{sound:#}");
    assert_eq!(all, vices.iter().map(|(_, rule, _)| *rule).collect());
    for (vice, rule, words) in vices {
        let report = test_fixture(&["--set", &format!("vice={vice}")]).exits(1).json();
        assert_eq!(rules_with("failed", &report), [*rule], "{vice}: {report:#}");
        let Value::Object(failure) =
            &rules(&report).find(|entry| entry["name"] == *rule).unwrap()["failure"]
        else {
            panic!("{vice}: {report:#}")
        };
        assert_contains(failure["what"].as_str().unwrap(), &[words]);
        let lines = failure["case"].as_array().unwrap().len();
        assert!((1..=5).contains(&lines), "{vice} has no small case: {report:#}");
    }
}

#[test]
fn every_builtin_passes_offline_by_its_name_and_by_its_file() {
    let world = World::new();
    let list = world.run(&["plugin", "list", "--json"]).exits(0).json();
    let mut tested = 0;
    for folder in ["policies", "launchers", "clouds"] {
        for entry in fs::read_dir(checkout().join("plugins").join(folder)).unwrap() {
            let file = entry.unwrap().path();
            if file.extension().is_some_and(|extension| extension == "wasm") {
                let name = format!("{folder}/{}", file.file_name().unwrap().display());
                let report = test_plugin(&world, &name, &[]).exits(0).json();
                let expected_skips: &[&str] =
                    if report["name"] == "compose" { &["paging", "bad-key"] } else { &[] };
                assert_eq!(rules_with("skipped", &report), expected_skips, "{report:#}");
                // A copy has no recording beside it.
                fs::copy(&file, world.out("copy.wasm")).unwrap();
                assert_eq!(test_plugin(&world, "@OUT@/copy.wasm", &[]).exits(0).json(), report);
                tested += 1;
            }
        }
    }
    assert_eq!(tested, list["plugins"].as_array().unwrap().len());
    assert!(fs::read_dir(world.project()).unwrap().next().is_none());
}

#[test]
fn unusual_but_sound_choices_pass() {
    let world = World::new();
    for (plugin, setting) in [
        ("cheapest", "idle=20m"),
        ("torch-env", "local_rank_arg=--local-rank"),
        ("torch-env", "master_port=29500"),
        ("torchrun", "nproc_per_node=3"),
        ("mpi", "program=horovodrun"),
        ("slurm", "tasks_per_node=2"),
        ("arena", "kind=pytorchjob"),
        (&fixture("wrong-acquisition"), "linger=1h"),
    ] {
        test_plugin(&world, plugin, &["--set", setting, "--seed", "1"]).exits(0);
    }
    test_plugin(&world, &fixture("lifo"), &[]).exits(0);
    test_plugin(&world, "policies/tgs", &["--param", "class=low"]).exits(0);
}

#[test]
fn each_wrong_placement_policy_fails_for_its_own_reason() {
    let vices = [
        ("crashes-on-gangs", "answers", "one member is all that I know"),
        ("preempts-the-queued", "known-ids", "which is not running"),
        ("misspells-machines", "known-ids", "is not a reachable machine"),
        ("explains-strangers", "known-ids", "never existed"),
        ("drops-a-member", "whole-gangs", "slots [0] of job 1"),
        ("sees-devices-as-free", "capacity", "no such suitable device free"),
        ("ignores-reservations", "allowed-machines", "may not use"),
        ("starves-gangs", "progress", "job 1 still waits"),
        ("fidgets", "settles", "wake-ups"),
        ("tosses-coins", "repeatable", "one run said"),
        ("trusts-its-memory", "restart", "who is this?"),
    ];
    let world = World::new();
    each_vice_breaks_its_rule(&vices, |flags| {
        test_plugin(&world, &fixture("wrong-placement"), flags)
    });
}

#[test]
fn each_wrong_acquisition_policy_fails_for_its_own_reason() {
    let vices = [
        ("crashes-on-gangs", "answers", "one member is all that I know"),
        ("invents-offers", "known-ids", "-deluxe"),
        ("rents-twice", "vacant-slots", "slots [0] of job 1"),
        ("crams-gangs", "capacity", "too little room"),
        ("understates-prices", "budget", "the budget does not allow"),
        ("starves-gangs", "progress", "job 1 still waits"),
        ("gives-up", "progress", "the budget is in use"),
        ("hoards", "releases", "it still has cloud-1"),
        ("fidgets", "settles", "asked to be woken"),
        ("tosses-coins", "repeatable", "one run said"),
        ("trusts-its-memory", "restart", "it still has cloud-1"),
    ];
    let world = World::new();
    each_vice_breaks_its_rule(&vices, |flags| {
        test_plugin(&world, &fixture("wrong-acquisition"), flags)
    });
}

#[test]
fn each_wrong_launcher_fails_for_its_own_reason() {
    let vices = [
        ("crashes-without-addresses", "answers", "where to?"),
        ("refuses-all", "accepts", "not today"),
        ("numbers-all-alike", "usable-plan", "rank 0 twice"),
        ("forgets-the-last", "covers", "slot 1"),
        ("counts-from-one", "ranks", "WORLD_SIZE is 1"),
        ("meets-at-home", "ports", "disagree on MASTER_"),
        ("fixes-the-port", "ports", "29500"),
        ("joins-words", "arguments", "two words"),
        ("quotes-weakly", "arguments", "$HOME"),
        ("drops-empty-words", "arguments", "--as worker end"),
        ("overrides-variables", "variables", "OMP_NUM_THREADS set to \"1\""),
    ];
    let world = World::new();
    each_vice_breaks_its_rule(&vices, |flags| {
        test_plugin(&world, &fixture("wrong-launcher"), flags)
    });
}

#[test]
fn each_wrong_launcher_for_an_external_scheduler_fails_for_its_own_reason() {
    let vices = [
        ("crashes-on-silence", "answers", "speak up"),
        ("refuses-all", "accepts", "not today"),
        ("keeps-no-log", "usable-commands", "no logs command"),
        ("names-itself", "named", "does not have the name train-"),
        ("joins-words", "arguments", "are not preserved"),
        ("drops-variables", "variables", "nothing sets"),
        ("keeps-placeholders", "placeholders", "node-0."),
        ("spells-out-secrets", "secrets", "$HF_TOKEN"),
        ("trusts-killed-submits", "lost-reply", "Refused"),
        ("takes-errors-for-absence", "failed-status", "for Absent"),
        ("logs-complaints", "failed-logs", "connection refused"),
    ];
    let world = World::new();
    each_vice_breaks_its_rule(&vices, |flags| {
        test_plugin(&world, &fixture("wrong-delegator"), flags)
    });
}

#[test]
fn a_failure_is_shown_with_its_rule_and_its_smallest_case() {
    let flags = ["plugin", "test", &fixture("wrong-placement"), "--set", "vice=drops-a-member"];
    let shown = World::new().run(&flags).exits(1).stdout;
    assert_contains(
        &shown,
        &["FAILED   whole-gangs", "It starts a job with every slot", "1 failed"],
    );
    assert_contains(
        &shown,
        &["job 1 asks for 2 members, each with 1 CPU and 1 GPU for 10m\n", "cases skipped"],
    );
}

#[test]
fn a_policy_that_never_answers_is_stopped_once_and_passes_nothing() {
    let report =
        test_plugin(&World::new(), &fixture("unruly"), &["--set", "vice=spin"]).exits(1).json();
    assert_eq!(
        (rules_with("failed", &report), rules_with("passed", &report)),
        (vec!["answers"], vec![])
    );
    assert_eq!(report["rules"][0]["cases"]["failed"], 1);
}

#[test]
fn the_seed_decides_the_cases() {
    let world = World::new();
    let counts = |seed: u32| {
        let flags = ["--set", "vice=starves-gangs", "--seed", &seed.to_string()];
        let report = test_plugin(&world, &fixture("wrong-placement"), &flags).exits(1).json();
        json!(rules(&report).map(|rule| &rule["cases"]).collect::<Vec<_>>())
    };
    let first = counts(1);
    assert_eq!(first, counts(1));
    assert!((2..9).any(|seed| counts(seed) != first));
}

#[test]
fn usage_errors_are_distinguished_from_failed_rules() {
    let world = World::new();
    world.write("notes.wasm", "hello");
    for (plugin, flags, words) in [
        ("fifo", &["--set", "speed=9"][..], "speed"),
        ("torchrun", &["--set", "speed=9"], "speed"),
        ("vast", &["--set", "speed=9"], "speed"),
        ("fifo", &["--recording", "r.json"], "only a cloud adapter"),
        ("plain", &["--command", "'"], "--command"),
        ("notes.wasm", &[], "not WebAssembly"),
        ("fofo", &[], "fifo"),
    ] {
        assert_eq!(test_plugin(&world, plugin, flags).exits(2).says(&[words]).stdout, "");
    }
}
