//! Tests `doctor --rent`, and the replay of its recordings.

use std::{fs, process::Stdio};

use rustix::process::Signal;
use schedhost_test_support::{docker, wait};
use serde_json::{Value, json};

use super::{PRICE, Provider, Rig, TOTAL};
use crate::world::{Outcome, Running, World, assert_contains};

on_both_clouds!(
    every_step_passes_and_the_recording_replays_without_secrets,
    a_broken_driver_fails_its_step_and_the_rest_go_on,
    a_machine_that_refuses_logins_is_released,
    an_order_whose_reply_is_lost_is_found_and_destroyed,
    a_start_that_is_refused_fails_its_step,
    signals_do_not_cut_the_release_short,
    after_a_kill_the_expiry_ends_the_machine,
);

const RENT: [&str; 4] = ["doctor", "--rent", "sky", "--yes"];
const RECORDING: &str = "doctor-sky.recording.json";

fn rent(rig: &Rig) -> Outcome {
    rig.run(&[&RENT[..], &["--json"]].concat())
}

/// Returns the names and the details of the steps that ended in `state`, each joined by spaces.
fn steps(outcome: &Outcome, state: &str) -> (String, String) {
    let document = outcome.json();
    let checks =
        document["checks"].as_array().unwrap().iter().filter(|step| step["state"] == state);
    let join = |field: &str| {
        checks.clone().map(|step| step[field].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    (join("name"), join("detail"))
}

#[track_caller]
fn assert_fails(outcome: Outcome, step: &str, texts: &[&str]) -> Outcome {
    let outcome = outcome.exits(1);
    let (names, details) = steps(&outcome, "failed");
    assert_eq!(names, step, "{}", outcome.stdout);
    assert_contains(&details, texts);
    outcome
}

fn replay(rig: &Rig) -> Outcome {
    let requests = || rig.cloud.ledger()["requests"].as_array().unwrap().len();
    let before = requests();
    let outcome =
        rig.run(&["plugin", "test", rig.call_name("vast", "gce"), "--recording", RECORDING]);
    assert_eq!(requests(), before);
    outcome
}

fn every_step_passes_and_the_recording_replays_without_secrets(rig: Rig) {
    rig.add_cloud("", Some(TOTAL));
    rig.cloud.post("plant", json!({ "label": "my-private-project" }));
    let outcome = rent(&rig).exits(0).says(&["an hour", "expires after 30m", RECORDING]);
    let (passed, found) = steps(&outcome, "ok");
    let all = "offers order login python driver gpu disk upload download watchdog stop start \
               destruction";
    assert_eq!(passed, all, "{}", outcome.stdout);
    assert_contains(&found, &["MiB)", "Mbit/s", "files have survived"]);
    let [instance] = rig.instances().try_into().unwrap();
    assert_eq!(instance["boots"], 2);
    rig.assert_cleaned_up(TOTAL);
    assert!(!rig.project().join(".schedhost").exists());

    let recording = fs::read_to_string(rig.project().join(RECORDING)).unwrap();
    let mut secrets = vec!["my-private-project".to_owned(), "PRIVATE KEY".into()];
    if rig.provider == Provider::Vast {
        secrets.push(rig.cloud.key().into());
        assert_contains(&recording, &[r#""jupyter_token":"[hidden]""#]);
    } else {
        let account = fs::read(rig.cloud.service_account_file()).unwrap();
        let account: Value = serde_json::from_slice(&account).unwrap();
        let tokens = rig.cloud.ledger()["tokens"].as_array().unwrap().clone();
        let texts = tokens.iter().chain([&account["client_email"], &account["project_id"]]);
        secrets.extend(texts.map(|text| text.as_str().unwrap().to_owned()));
    }
    for secret in secrets {
        assert!(!recording.contains(&secret), "the recording has {secret}");
    }
    assert_contains(&recording, &["rental watchdog: it runs"]);
    replay(&rig).exits(0);

    // This shows that a replay can fail: here the adapter cannot read the provider's lists.
    let garbled = recording.replace(r#""status":200"#, r#""status":418"#);
    fs::write(rig.project().join(RECORDING), garbled).unwrap();
    assert_ne!(replay(&rig).code, Some(0));
}

fn a_broken_driver_fails_its_step_and_the_rest_go_on(rig: Rig) {
    rig.add_cloud("poll = '150ms'", None);
    rig.cloud.fault(json!({ "call": rig.create_call(), "kind": "broken_driver" }));
    let outcome = assert_fails(rent(&rig), "driver", &["NVIDIA-SMI has failed", "`image`"]);
    assert_eq!(steps(&outcome, "skipped").0, "gpu");
    rig.assert_cleaned_up(TOTAL);
    replay(&rig).exits(0);
}

fn a_machine_that_refuses_logins_is_released(rig: Rig) {
    rig.add_cloud("boot = '8s'", None);
    rig.cloud.fault(json!({ "call": rig.create_call(), "kind": "never_admits" }));
    let outcome = assert_fails(rent(&rig), "login", &["no login within 8s", "firewall"]);
    assert_eq!(steps(&outcome, "ok").0, "offers order destruction");
    rig.assert_cleaned_up(TOTAL);
    replay(&rig).exits(0);
}

fn an_order_whose_reply_is_lost_is_found_and_destroyed(rig: Rig) {
    rig.add_cloud("settle = '30s'", None);
    rig.cloud.set(json!({ "listing_lag": 1 }));
    rig.cloud.fault(json!({ "call": rig.create_call(), "kind": "drop" }));
    assert_fails(rent(&rig), "order", &[]);
    assert_eq!(rig.instances().len(), 1);
    rig.assert_cleaned_up(TOTAL);
    let replayed = replay(&rig).exits(2);
    assert_contains(&(replayed.stdout + &replayed.stderr), &["the provider failed at `create 1`"]);
}

fn a_start_that_is_refused_fails_its_step(rig: Rig) {
    rig.add_cloud("", None);
    rig.cloud.fault(json!({ "call": "start", "kind": "error", "error": "no_permission" }));
    assert_fails(rent(&rig), "start", &["would not start it"]);
    rig.assert_cleaned_up(TOTAL);
}

/// Starts `doctor --rent` on a machine that boots but never accepts a login.
fn stuck_at_login(rig: &Rig) -> Running {
    rig.cloud.fault(json!({ "call": rig.create_call(), "kind": "never_admits" }));
    let doctor = rig.start(&RENT);
    wait::until("the machine runs", || doctor.stdout().contains("rental order"));
    doctor
}

fn signals_do_not_cut_the_release_short(rig: Rig) {
    rig.add_cloud("", None);
    for (signal, code) in [(Signal::INT, 130), (Signal::TERM, 143), (Signal::HUP, 143)] {
        rig.cloud.fault(json!({ "call": rig.destroy_call(), "kind": "hold_before" }));
        let doctor = stuck_at_login(&rig);
        doctor.signal(signal);
        wait::until("it is being destroyed", || rig.cloud.ledger()["held"] != json!([]));
        doctor.signal(signal);
        wait::until("both signals came", || doctor.stderr().matches("stopping").count() == 2);
        // The first request is lost, so only a second try destroys the machine.
        rig.cloud.post("release", json!({ "drop": true }));
        let stdout = doctor.finish().exits(code).stdout;
        assert_contains(&stdout, &["skipped  rental login", "ok       rental destruction"]);
        rig.assert_cleaned_up(TOTAL);
    }
    replay(&rig).exits(0);
}

fn after_a_kill_the_expiry_ends_the_machine(rig: Rig) {
    rig.add_cloud("expiry = '20s'", None);
    stuck_at_login(&rig).kill();
    rig.await_instance("gone");
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn after_a_kill_down_all_finds_the_machine() {
    let rig = rig!(Vast);
    rig.add_cloud("", None);
    stuck_at_login(&rig).kill();
    rig.run(&["down", "--all", "--yes"]).exits(0).says(&["Destroyed schedhost-", "-doctor-"]);
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn an_interruption_while_the_machine_boots_is_replayed_as_no_fault() {
    let rig = rig!(Vast);
    rig.add_cloud("", None);
    rig.cloud.fault(json!({ "call": "create", "kind": "never_boots" }));
    let doctor = rig.start(&RENT);
    rig.await_instance("starting");
    doctor.signal(Signal::INT);
    doctor.finish().exits(130);
    rig.assert_cleaned_up(TOTAL);
    replay(&rig).exits(0);
}

#[test]
fn a_closed_stdout_releases_the_machine() {
    let rig = rig!(Vast);
    rig.add_cloud("", None);
    rig.cloud.fault(json!({ "call": "create", "kind": "hold_after" }));
    let mut command = rig.command(&RENT);
    let mut doctor = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    wait::until("the order is made", || rig.instances().len() == 1);
    drop(doctor.stdout.take());
    rig.cloud.post("release", json!({}));
    let status = wait::for_value("it ends", || doctor.try_wait().unwrap());
    assert_eq!(status.code(), Some(1));
    rig.assert_cleaned_up(TOTAL);
    assert!(rig.project().join(RECORDING).exists());
}

#[test]
fn a_machine_that_may_not_stop_itself_fails_the_watchdogs_step() {
    let rig = rig!(Vast);
    rig.add_cloud("", None);
    rig.cloud.fault(json!({ "call": "self_stop", "kind": "error", "error": "no_permission" }));
    let outcome = assert_fails(rent(&rig), "watchdog", &["`stop_machine` failed", "billed"]);
    assert_eq!(steps(&outcome, "skipped").0, "stop start");
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn an_offer_that_is_out_of_stock_gives_way_to_the_next() {
    let rig = rig!(Gce);
    rig.add_cloud("", None);
    rig.cloud.fault(json!({ "call": "insert", "kind": "operation_error", "error": "stockout" }));
    rent(&rig).exits(0);
    assert_eq!(rig.request_count("insert"), 2);
    rig.assert_cleaned_up(TOTAL);
    replay(&rig).exits(0);
}

#[test]
fn a_duplicate_of_the_order_is_destroyed_too() {
    let rig = rig!(Vast);
    rig.add_cloud("", None);
    rig.cloud.fault(json!({ "call": "create", "kind": "twice" }));
    rent(&rig).exits(0);
    assert_eq!(rig.instances().len(), 2);
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn a_machine_that_cannot_be_destroyed_is_named_with_the_remedy() {
    let rig = rig!(Vast);
    rig.add_cloud("boot = '5s'", None);
    rig.cloud.fault(json!([
        { "call": "create", "kind": "never_admits" },
        { "call": "destroy", "kind": "error", "error": "server_error", "times": null },
    ]));
    assert_fails(rent(&rig), "login destruction", &["may still cost money", "down --all"]);
}

#[test]
fn nothing_is_rented_without_consent_or_beyond_the_budget() {
    let rig = rig!(Vast);
    rig.add_cloud("", None);
    rig.run(&RENT[..3]).exits(2).says(&["$36.0", "add --yes"]);
    rig.run(&["doctor", "--rent", "skye", "--yes"]).exits(2).says(&["`sky`"]);
    rig.write("notes.txt", "mine");
    rig.run(&[&RENT[..], &["--record", "notes.txt"]].concat()).exits(2).says(&["--force"]);

    let config = fs::read_to_string(rig.project().join("schedhost.toml")).unwrap();
    for (key, limit) in [("total", PRICE / 10.0), ("per_hour", PRICE / 2.0)] {
        rig.write("schedhost.toml", &format!("{config}[budget]\n{key} = {limit}"));
        rig.run(&RENT).exits(2).says(&["nothing was rented", &format!("`{key}` in [budget]")]);
    }
    assert_eq!(rig.request_count("create"), 0);
    assert!(!rig.project().join(RECORDING).exists());

    // What the project's jobs have rented counts too.
    rig.write("schedhost.toml", &format!("{config}[budget]\ntotal = 1000\nmachines = 1"));
    rig.detach(&["--cloud", "sky"], "sleep 600");
    rig.await_instance("running");
    rig.run(&RENT).exits(2).says(&["`machines` in [budget]"]);
    rig.ok(&["kill", "1"]);
    rig.ok(&["down", "--yes"]);
    assert_eq!(rig.request_count("create"), 1);
}

#[test]
fn a_wrong_key_is_recorded_and_rents_nothing() {
    let rig = rig!(Vast);
    rig.add_cloud("", None);
    let mut command = rig.command(&[&RENT[..], &["--json"]].concat());
    let outcome = Running::start(command.env("VAST_API_KEY", "a-wrong-key")).finish();
    assert_fails(outcome, "offers", &[]);
    let recording = fs::read_to_string(rig.project().join(RECORDING)).unwrap();
    assert!(!recording.contains("a-wrong-key") && rig.instances().is_empty());
}

#[test]
fn a_cloud_without_gpus_or_a_stop_has_those_steps_skipped() {
    let Some(image) = docker::base_image("jobs in containers") else { return };
    let world = World::new();
    world.configure(&format!("[clouds.compose]\nsettings = {{ image = '{image}' }}"));
    let outcome = world.run(&["doctor", "--rent", "compose", "--yes", "--json"]).exits(0);
    let (skipped, why) = steps(&outcome, "skipped");
    assert_eq!(skipped, "driver gpu watchdog stop start");
    assert_contains(&why, &["no NVIDIA GPU", "cannot stop"]);
    let recording = "doctor-compose.recording.json";
    world.ok(&["plugin", "test", "compose", "--recording", recording]);
}

#[test]
fn a_built_in_cloud_needs_no_project() {
    let Some(_) = docker::base_image("jobs in containers") else { return };
    // Compose's default image would come from a registry, so this test stops at the consent prompt.
    let world = World::new();
    world.run(&["doctor", "--rent", "compose"]).exits(2).says(&["This rents 1 CPU", "add --yes"]);
    assert_eq!(fs::read_dir(world.project()).unwrap().count(), 0);
}
