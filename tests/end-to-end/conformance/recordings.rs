//! Tests each adapter that we ship against its fake cloud or real Docker. With
//! `SCHEDHOST_TEST_RECORD` set, these tests also replace the committed recordings.

use std::{env, fs};

use schedhost_test_support::{
    cloud::FakeCloud,
    docker::{self, Project},
    suite,
};
use serde_json::{Value, json};

use super::{
    in_checkout,
    lambda::{KEY, Lambda, TOKEN},
    rules_with, test_plugin,
};
use crate::world::World;

/// Tests the adapter live, checks that a replay has the same verdicts, and returns the recording.
#[track_caller]
fn record(world: &World, plugin: &str, flags: &[&str], skipped: &[&str]) -> String {
    let plugin = in_checkout(&format!("{plugin}.wasm"));
    let live = test_plugin(world, &plugin, &[flags, &["--record", "@OUT@/r.json"]].concat())
        .exits(0)
        .json();
    assert_eq!(rules_with("skipped", &live), skipped, "{live:#}");
    assert_eq!(test_plugin(world, &plugin, &["--recording", "@OUT@/r.json"]).exits(0).json(), live);
    world.read("r.json")
}

/// Asserts that the recording has no secret or temporary path, and saves it if that was requested.
#[track_caller]
fn check_and_save(plugin: &str, recording: &str, secrets: &[&str]) {
    let temporary = env::temp_dir().join("").display().to_string();
    for secret in secrets.iter().chain([&temporary.as_str()]) {
        assert!(!recording.contains(secret), "{secret} is in:\n{recording}");
    }
    if env::var_os("SCHEDHOST_TEST_RECORD").is_some() {
        fs::write(in_checkout(&format!("{plugin}.recording.json")), recording).unwrap();
    }
}

/// Returns whether the fake clouds can run. If they cannot, this records the suite as skipped.
fn require_fakes() -> bool {
    let are_available =
        env::var_os("SCHEDHOST_TEST_PYTHON").is_some() && suite::program("sshd").is_some();
    if !are_available {
        suite::skip(
            "recording the fake clouds",
            "sshd, and `cargo xtask test` for Python packages",
        );
    }
    are_available
}

#[track_caller]
fn assert_clean(cloud: &FakeCloud) {
    let ledger = cloud.ledger();
    assert_eq!((&ledger["live"], &ledger["violations"]), (&json!(0), &json!([])));
    assert_eq!(ledger["instances"].as_array().unwrap().len(), 2);
}

#[test]
fn vast() {
    if require_fakes() {
        let cloud = FakeCloud::vast();
        let offers = json!([{ "id": 1, "dph_base": 0.3 }, { "id": 2, "dph_base": 0.4 }]);
        cloud.set(
            json!({ "page_size": 1, "rate_scale": 0, "bad_key_status": 404, "offers": offers }),
        );
        let world = World::new().with_variable("KEY", cloud.key());
        let flags = ["--endpoint", cloud.endpoint(), "--key-env", "KEY", "--set", "pace=0"];
        let recording = record(&world, "plugins/clouds/vast", &flags, &[]);
        assert_clean(&cloud);
        check_and_save("plugins/clouds/vast", &recording, &[cloud.key(), cloud.endpoint()]);
    }
}

#[test]
fn gce() {
    if require_fakes() {
        let cloud = FakeCloud::gce();
        cloud.set(json!({ "page_size": 1, "rate_scale": 0 }));
        let file = cloud.service_account_file().to_str().unwrap();
        let settings = ["--set", "pace=0", "--set", r#"zones=["us-central1-a"]"#];
        let flags = [&["--endpoint", cloud.endpoint(), "--key-file", file], &settings[..]].concat();
        let recording = record(&World::new(), "plugins/clouds/gce", &flags, &[]);
        assert_clean(&cloud);
        let ledger = cloud.ledger();
        let tokens = ledger["tokens"].as_array().unwrap().iter().filter_map(Value::as_str);
        let secrets: Vec<_> = tokens.chain(["PRIVATE KEY", cloud.endpoint()]).collect();
        check_and_save("plugins/clouds/gce", &recording, &secrets);
    }
}

#[test]
fn compose() {
    let Some(image) = docker::base_image("recording Docker") else { return };
    let world = World::new();
    let plugin = "plugins/clouds/compose";
    let flags = ["--live", "--set", &format!("image={image}")];
    let recording = record(&world, plugin, &flags, &["paging", "bad-key"]);
    let mut recording: Value = serde_json::from_str(&recording).unwrap();
    let project = format!("schedhost-test-{}", recording["tag"].as_str().unwrap());
    Project(project.clone()).assert_nothing_left();

    // Docker's replies also have its version and other tests' containers, which are removed here.
    for call in recording["calls"].as_array_mut().unwrap() {
        let exchanges = call["exchanges"].as_array_mut().unwrap();
        exchanges.retain(|exchange| {
            exchange["ask"]["values"]["label"]
                .as_str()
                .is_none_or(|label| label.starts_with(&project))
        });
        for exchange in exchanges {
            let lines = exchange["reply"]["stdout"].as_str().unwrap_or_default().lines();
            let ours = lines.filter(|line| line.starts_with(&project));
            exchange["reply"]["stdout"] = match exchange["ask"]["run"].as_str().unwrap() {
                "list" => ours.flat_map(|line| [line, "\n"]).collect::<String>().into(),
                command if command.ends_with("version") => "".into(),
                _ => continue,
            };
        }
    }
    let recording = schedhost_sim::conformance::clouds::Recording::read(&recording.to_string());
    check_and_save(plugin, &recording.unwrap().write().unwrap(), &[]);
}

#[test]
fn the_lambda_example() {
    let lambda = Lambda::start();
    let plugin = "examples/plugins/lambda";
    let world = World::new().with_variable("KEY", KEY);
    let endpoint = lambda.server.origin();
    let flags = ["--endpoint", &endpoint, "--key-env", "KEY", "--set", "pace=0"];
    check_and_save(plugin, &record(&world, plugin, &flags, &[]), &[KEY, TOKEN, &endpoint]);
    assert!(lambda.account().instances.is_empty());

    let report = test_plugin(&world, &in_checkout(&format!("{plugin}.wasm")), &[]).exits(0).json();
    assert_eq!(rules_with("skipped", &report), [""; 0], "its recording is found beside it");
}
