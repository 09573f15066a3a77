//! The acquisition policies on spot markets.

mod made_up;
mod recorded;

use schedhost_sandbox::AcquisitionPlugin;
use schedhost_sim::market::{self, Bill, Scenario};
use serde_json::{Value, json};

use crate::{plugin, policy};

fn run(scenario: &Scenario, name: &str, settings: Value) -> Bill {
    scenario.check().unwrap();
    let buyer = AcquisitionPlugin::start(&plugin(name), settings.as_object().unwrap()).unwrap();
    market::run(scenario, policy("fifo", json!({})), buyer).unwrap()
}
