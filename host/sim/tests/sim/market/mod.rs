//! Tests the acquisition policies on spot markets.

mod recorded;
mod synthetic;

use schedhost_sandbox::AcquisitionPlugin;
use schedhost_sim::market::{self, Bill, Scenario};
use serde_json::{Value, json};

use crate::{plugin, policy};

fn run(scenario: &Scenario, name: &str, settings: Value) -> Bill {
    scenario.check().unwrap();
    let acquisition =
        AcquisitionPlugin::start(&plugin(name), settings.as_object().unwrap()).unwrap();
    market::run(scenario, policy("fifo", json!({})), acquisition).unwrap()
}
