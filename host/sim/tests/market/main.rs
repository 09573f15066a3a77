//! The committed acquisition policies on spot markets, through the real scheduler and sandbox.
#![allow(clippy::unwrap_used)]

mod made_up;
mod recorded;

use std::{collections::BTreeMap, path::Path, sync::LazyLock};

use schedhost_sandbox::{Buyer, Limits, Plugin, Policy, Sandbox, builtin};
use schedhost_sim::market::{self, Bill, Scenario};
use serde_json::{Map, Value};

/// Compiling is slow, so it is done once for all tests.
static PLUGINS: LazyLock<BTreeMap<&str, Plugin>> = LazyLock::new(|| {
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("plugins");
    let sandbox = Sandbox::new(Some(&cache), Limits::default()).unwrap();
    let load = |name| (name, sandbox.load(name, builtin(name).unwrap()).unwrap());
    ["fifo", "cheapest", "spot-train", "deadline"].map(load).into()
});

fn run(scenario: &Scenario, plugin: &str, settings: Value) -> Bill {
    scenario.check().unwrap();
    let placement = Policy::start(&PLUGINS["fifo"], &Map::new()).unwrap();
    let buyer = Buyer::start(&PLUGINS[plugin], settings.as_object().unwrap()).unwrap();
    market::run(scenario, placement, buyer).unwrap()
}
