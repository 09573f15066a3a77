//! Tests of which files load as plugins, and of how plugins describe themselves.

use std::{fs, path::Path};

use schedhost_sandbox::{
    Launcher, MAX_PLUGIN_BYTES, PlacementPlugin, PluginKind, Problem, Sandbox, WIT_VERSION, builtin,
};
use serde_json::{Map, json};

use crate::{BUILTINS, LIMITS, SANDBOX, fixture, table};

const EMPTY_COMPONENT: &[u8] = b"\0asm\x0d\0\x01\0";

#[test]
fn another_version_of_the_interfaces_is_refused_with_both_named() {
    let message = fixture("future").map(drop).unwrap_err().to_string();
    assert!(message.starts_with("plugin future was built for version 0.2.0 "), "{message}");
    assert!(message.contains(&format!("this schedhost has {WIT_VERSION};")), "{message}");
}

#[test]
fn an_import_of_another_kind_is_refused_by_name() {
    assert_eq!(
        fixture("trespasser").map(drop).unwrap_err().to_string(),
        "plugin trespasser imports schedhost:plugin/http@0.1.0, which no placement policy may use"
    );
}

#[test]
fn compiling_times_out() {
    let limits = schedhost_sandbox::Limits { compile_time: Default::default(), ..LIMITS };
    let loaded = Sandbox::new(None, limits).unwrap().load("fifo", builtin("fifo").unwrap());
    assert!(matches!(loaded.map(drop).unwrap_err().problem, Problem::SlowToCompile(_)));
}

#[test]
fn every_builtin_describes_itself() {
    for (name, plugin) in BUILTINS.iter() {
        let description = plugin.describe().unwrap();
        let short = name.rsplit('/').next().unwrap();
        assert_eq!((&*description.name, plugin.wit_version()), (short, WIT_VERSION));
        assert!(!description.summary.is_empty(), "{name}");
    }
}

#[test]
fn every_builtin_starts_as_its_own_kind_and_not_as_the_other() {
    for (name, plugin) in BUILTINS.iter() {
        let as_policy = PlacementPlugin::start(plugin, &Map::new()).map(drop);
        let as_launcher = Launcher::check(plugin, &Map::new());
        let (right, wrong) = match plugin.kind() {
            PluginKind::Placement => (as_policy, as_launcher),
            PluginKind::Launcher => (as_launcher, as_policy),
            PluginKind::Acquisition | PluginKind::Cloud => (Ok(()), as_policy),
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
fn each_kind_of_invalid_file_has_its_own_error() {
    let problem = |bytes: &[u8]| SANDBOX.load("file", bytes).map(drop).unwrap_err().problem;
    assert!(matches!(problem(b""), Problem::NotWasm));
    assert!(matches!(problem(b"print('hello')"), Problem::NotWasm));
    assert!(matches!(problem(b"\0asm\x01\0\0\0"), Problem::CoreModule));
    assert!(matches!(problem(EMPTY_COMPONENT), Problem::NoInterface));
    assert!(matches!(problem(&builtin("fifo").unwrap()[..5000]), Problem::Invalid(_)));
    assert!(matches!(problem(&vec![0; MAX_PLUGIN_BYTES as usize + 1]), Problem::TooLarge));
}

#[test]
fn compiled_code_is_written_to_the_cache_folder() {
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
