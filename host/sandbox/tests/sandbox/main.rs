//! Tests that run the committed plugins in the real sandbox.
#![allow(clippy::unwrap_used)]

mod acquisition;
mod clouds;
mod fifo;
mod launchers;
mod limits;
mod loading;
mod logs;
mod wasi;
mod wit;

use std::{collections::BTreeMap, fs, path::Path, sync::LazyLock, time::Duration};

use schedhost_core::{JobSpec, Needs, Role, WHOLE};
use schedhost_sandbox::{Error, Limits, Plugin, Sandbox, builtin, builtin_names};
use serde_json::{Map, Value};

static SANDBOX: LazyLock<Sandbox> = LazyLock::new(|| sandbox(Limits::default()));

/// Compiling is slow, so it is done once for all tests.
static BUILTINS: LazyLock<BTreeMap<&str, Plugin>> = LazyLock::new(|| {
    let load = |name| (name, SANDBOX.load(name, builtin(name).unwrap()).unwrap());
    builtin_names().map(load).collect()
});

const LIMITS: Limits = Limits {
    compile_time: Duration::MAX,
    call_time: Duration::from_secs(2),
    memory_bytes: 200 << 20,
};

/// Creates a sandbox that shares its cache with the end-to-end tests.
fn sandbox(limits: Limits) -> Sandbox {
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("schedhost/compiled");
    Sandbox::new(Some(&cache), limits).unwrap()
}

/// Loads a plugin from `plugins/fixtures`, with tighter limits than the defaults.
fn fixture(name: &str) -> Result<Plugin, Error> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../plugins/fixtures");
    let bytes = fs::read(folder.join(name).with_extension("wasm")).unwrap();
    sandbox(LIMITS).load(name, &bytes)
}

fn table(value: Value) -> Map<String, Value> {
    serde_json::from_value(value).unwrap()
}

/// Returns a job whose members need one CPU each.
fn spec(slots: u32) -> JobSpec {
    let command = vec!["python".into(), "train.py".into()];
    let needs = Needs { cpus: WHOLE, gpu_share: WHOLE, ..Needs::default() };
    JobSpec {
        roles: vec![Role { name: "main".into(), command, slots, needs, ..Role::default() }],
        ..JobSpec::default()
    }
}
