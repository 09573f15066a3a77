//! Tests the committed policies through the real scheduler and sandbox.
#![allow(clippy::unwrap_used)]

mod fleets;
mod market;
mod oracle;
mod published;
mod replay;

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    sync::{LazyLock, Mutex},
    time::Duration,
};

use schedhost_core::Timestamp;
use schedhost_sandbox::{Limits, PlacementPlugin, Plugin, Sandbox, builtin};
use schedhost_sim::Arrival;
use serde_json::Value;

/// Loads a built-in, or a fixture by its file name. Compiling is slow, so each is compiled once.
fn plugin(name: &str) -> Plugin {
    static SANDBOX: LazyLock<Sandbox> = LazyLock::new(|| {
        let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("plugins");
        Sandbox::new(Some(&cache), Limits::default()).unwrap()
    });
    static COMPILED: Mutex<BTreeMap<String, Plugin>> = Mutex::new(BTreeMap::new());
    let compile = || {
        let fixture =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../plugins/fixtures").join(name);
        let bytes = builtin(name).map_or_else(|| fs::read(fixture).unwrap(), <[u8]>::to_vec);
        SANDBOX.load(name, &bytes).unwrap()
    };
    COMPILED.lock().unwrap().entry(name.into()).or_insert_with(compile).clone()
}

fn policy(name: &str, settings: Value) -> PlacementPlugin {
    PlacementPlugin::start(&plugin(name), settings.as_object().unwrap()).unwrap()
}

/// Returns a job whose estimate is exact. Times are in milliseconds.
fn arrival(at: u64, duration: u64, gpus: u32) -> Arrival {
    let duration = Duration::from_millis(duration);
    Arrival { at: Timestamp(at), duration, estimate: Some(duration), gpus, ..Arrival::default() }
}
