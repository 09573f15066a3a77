//! The committed plugins, through the real sandbox.
#![allow(clippy::unwrap_used)]

mod fifo;
mod launchers;
mod limits;

use std::{collections::BTreeMap, sync::LazyLock};

use schedhost_core::{JobSpec, Needs, Role, WHOLE};
use schedhost_sandbox::{Limits, Plugin, Sandbox, builtin, builtin_names};
use serde_json::{Map, Value};

static SANDBOX: LazyLock<Sandbox> =
    LazyLock::new(|| Sandbox::new(None, Limits::default()).unwrap());

/// Compiling is slow, so it is done once for all tests.
static BUILTINS: LazyLock<BTreeMap<&str, Plugin>> = LazyLock::new(|| {
    let load = |name| (name, SANDBOX.load(name, builtin(name).unwrap()).unwrap());
    builtin_names().map(load).collect()
});

fn table(value: Value) -> Map<String, Value> {
    serde_json::from_value(value).unwrap()
}

/// A job whose members need one CPU each.
fn spec(slots: u32) -> JobSpec {
    let command = vec!["python".into(), "train.py".into()];
    let needs = Needs { cpus: WHOLE, gpu_share: WHOLE, ..Needs::default() };
    JobSpec {
        roles: vec![Role { name: "main".into(), command, slots, needs, ..Role::default() }],
        ..JobSpec::default()
    }
}
