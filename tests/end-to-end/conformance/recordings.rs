//! Each adapter that we ship, against its fake or real Docker. With `SCHEDHOST_TEST_RECORD` set,
//! these also replace the committed recordings.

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
    test, that,
};
use crate::world::World;

/// Tests the adapter live, and sees that the recording gives the same verdicts.
#[track_caller]
fn record(world: &World, plugin: &str, flags: &[&str], skipped: &[&str]) -> String {
    let plugin = in_checkout(&format!("{plugin}.wasm"));
    let live =
        test(world, &plugin, &[flags, &["--record", "@OUT@/r.json"]].concat()).exits(0).json();
    assert_eq!(that("skipped", &live), skipped, "{live:#}");
    assert_eq!(test(world, &plugin, &["--recording", "@OUT@/r.json"]).exits(0).json(), live);
    world.read("r.json")
}

#[track_caller]
fn keep(plugin: &str, recording: &str, secrets: &[&str]) {
    let temporary = env::temp_dir().join("").display().to_string();
    for secret in secrets.iter().chain([&temporary.as_str()]) {
        assert!(!recording.contains(secret), "{secret} is in:\n{recording}");
    }
    if env::var_os("SCHEDHOST_TEST_RECORD").is_some() {
        fs::write(in_checkout(&format!("{plugin}.recording.json")), recording).unwrap();
    }
}

fn has_fakes() -> bool {
    let has_them =
        env::var_os("SCHEDHOST_TEST_PYTHON").is_some() && suite::program("sshd").is_some();
    if !has_them {
        suite::skip(
            "recording the fake clouds",
            "sshd, and `cargo xtask test` for Python packages",
        );
    }
    has_them
}

#[track_caller]
fn assert_clean(cloud: &FakeCloud) {
    let ledger = cloud.ledger();
    assert_eq!((&ledger["live"], &ledger["violations"]), (&json!(0), &json!([])));
    assert_eq!(ledger["instances"].as_array().unwrap().len(), 2);
}

#[test]
fn vast() {
    if has_fakes() {
        let cloud = FakeCloud::vast();
        let offers = json!([{ "id": 1, "dph_base": 0.3 }, { "id": 2, "dph_base": 0.4 }]);
        cloud.set(
            json!({ "page_size": 1, "rate_scale": 0, "bad_key_status": 404, "offers": offers }),
        );
        let world = World::new().with_variable("KEY", cloud.key());
        let flags = ["--endpoint", cloud.endpoint(), "--key-env", "KEY", "--set", "pace=0"];
        let recording = record(&world, "plugins/clouds/vast", &flags, &[]);
        assert_clean(&cloud);
        keep("plugins/clouds/vast", &recording, &[cloud.key(), cloud.endpoint()]);
    }
}

#[test]
fn gce() {
    if has_fakes() {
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
        keep("plugins/clouds/gce", &recording, &secrets);
    }
}

#[test]
fn compose() {
    let Some(image) = docker::base_image("recording Docker") else { return };
    let (world, plugin) = (World::new(), "plugins/clouds/compose");
    let flags = ["--live", "--set", &format!("image={image}")];
    let recording = record(&world, plugin, &flags, &["paging", "bad-key"]);
    let mut recording: Value = serde_json::from_str(&recording).unwrap();
    let project = format!("schedhost-test-{}", recording["tag"].as_str().unwrap());
    Project(project.clone()).assert_nothing_left();

    // Docker also tells of itself, and of the containers of other tests.
    for call in recording["calls"].as_array_mut().unwrap() {
        let exchanges = call["exchanges"].as_array_mut().unwrap();
        exchanges.retain(|exchange| {
            exchange["ask"]["values"]["label"].as_str().is_none_or(|it| it.starts_with(&project))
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
    keep(plugin, &recording.unwrap().write().unwrap(), &[]);
}

#[test]
fn the_lambda_example() {
    let (lambda, plugin) = (Lambda::start(), "examples/plugins/lambda");
    let (world, endpoint) = (World::new().with_variable("KEY", KEY), lambda.server.origin());
    let flags = ["--endpoint", &endpoint, "--key-env", "KEY", "--set", "pace=0"];
    keep(plugin, &record(&world, plugin, &flags, &[]), &[KEY, TOKEN, &endpoint]);
    assert!(lambda.account().instances.is_empty());

    let report = test(&world, &in_checkout(&format!("{plugin}.wasm")), &[]).exits(0).json();
    assert_eq!(that("skipped", &report), [""; 0], "its recording is found beside it");
}
