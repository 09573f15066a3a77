//! Loading, and plugins that misbehave.

use std::{fs, path::Path, sync::LazyLock, time::Duration};

use schedhost_core::{Decision, Refusal, Timestamp};
use schedhost_sandbox::{
    Error, Kind, Launcher, Limits, MAX_PLUGIN_BYTES, Plugin, Policy, Problem, Sandbox, builtin,
};
use serde_json::{Map, json};

use crate::{BUILTINS, SANDBOX, fifo::Fleet, spec, table};

const LIMITS: Limits = Limits { call_time: Duration::from_secs(1), memory_bytes: 100 << 20 };
const EMPTY_COMPONENT: &[u8] = b"\0asm\x0d\0\x01\0";

static UNRULY: LazyLock<Plugin> = LazyLock::new(|| {
    let bytes = include_bytes!("../../../../plugins/fixtures/unruly.wasm");
    Sandbox::new(None, LIMITS).unwrap().load("unruly", bytes).unwrap()
});

/// A fleet with one job, and what the unruly plugin makes of it.
fn indulge(vice: &str) -> (Fleet, Result<Vec<Decision>, Error>) {
    let mut fleet = Fleet::default().with("lab", 1, &[]);
    fleet.submit([spec(1)]);
    let mut policy = Policy::start(&UNRULY, &table(json!({ "vice": vice }))).unwrap();
    let answer = policy.decide(Timestamp(0), &fleet.scheduler.take_changes().unwrap());
    (fleet, answer)
}

#[test]
fn a_plugin_that_spins_is_stopped() {
    let message = indulge("spin").1.unwrap_err().to_string();
    assert_eq!(message, "plugin unruly was stopped after 1s without an answer");
}

#[test]
fn a_plugin_that_hoards_is_stopped() {
    let message = indulge("hoard").1.unwrap_err().to_string();
    assert!(message.ends_with("more than 100 MiB of memory"), "{message}");
}

#[test]
fn a_panic_keeps_its_message() {
    let message = indulge("panic").1.unwrap_err().to_string();
    assert!(message.contains("crashed") && message.contains("what to do with job 1"), "{message}");
    assert!(!message.contains('\n'), "{message}");
}

#[test]
fn an_invented_machine_is_refused() {
    let (mut fleet, answer) = indulge("invent_machine");
    let refusal = fleet.scheduler.decide(answer.unwrap().remove(0)).unwrap_err();
    assert!(matches!(refusal, Refusal::DoesNotFit { machine, .. } if machine == "atlantis"));
}

#[test]
fn every_builtin_starts_as_its_own_kind_and_not_as_the_other() {
    for (name, plugin) in BUILTINS.iter() {
        let as_policy = Policy::start(plugin, &Map::new()).map(drop);
        let as_launcher = Launcher::start(plugin, &Map::new()).map(drop);
        let (right, wrong) = match plugin.kind() {
            Kind::Placement => (as_policy, as_launcher),
            _ => (as_launcher, as_policy),
        };
        right.unwrap();
        assert!(matches!(wrong.unwrap_err().problem, Problem::WrongKind { .. }), "{name}");
    }
}

#[test]
fn a_builtin_is_found_with_or_without_its_folder_and_extension() {
    for name in ["fifo", "fifo.wasm", "policies/fifo", "policies/fifo.wasm"] {
        assert!(builtin(name).is_some(), "{name}");
    }
    assert!(builtin("launchers/fifo.wasm").is_none());
}

#[test]
fn bad_settings_are_named() {
    for (key, value) in [("nproc", json!(2)), ("nproc_per_node", json!(0)), ("args", json!("-v"))] {
        let started = Launcher::start(&BUILTINS["torchrun"], &table(json!({ key: value })));
        let problem = started.map(drop).unwrap_err().problem;
        assert!(matches!(&problem, Problem::Settings(why) if why.contains(key)), "{problem}");
    }
}

#[test]
fn a_file_that_is_no_plugin_is_told_apart() {
    let problem = |bytes: &[u8]| SANDBOX.load("file", bytes).map(drop).unwrap_err().problem;
    assert!(matches!(problem(b""), Problem::NotWasm));
    assert!(matches!(problem(b"print('hello')"), Problem::NotWasm));
    assert!(matches!(problem(b"\0asm\x01\0\0\0"), Problem::CoreModule));
    assert!(matches!(problem(EMPTY_COMPONENT), Problem::NoInterface));
    assert!(matches!(problem(&builtin("fifo").unwrap()[..5000]), Problem::Invalid(_)));
    assert!(matches!(problem(&vec![0; MAX_PLUGIN_BYTES as usize + 1]), Problem::TooLarge));
}

#[test]
fn compiled_code_lands_in_the_cache_folder() {
    fn bytes_under(path: &Path) -> u64 {
        match fs::read_dir(path) {
            Ok(entries) => entries.flatten().map(|entry| bytes_under(&entry.path())).sum(),
            Err(_) => path.metadata().map_or(0, |file| file.len()),
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let sandbox = Sandbox::new(Some(&folder.path().join("cache")), LIMITS).unwrap();
    sandbox.load("plain", builtin("plain").unwrap()).unwrap();
    assert!(bytes_under(folder.path()) > 10_000);
}
