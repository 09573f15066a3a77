//! The bindings that are generated from `wit/`, and conversions that several kinds of plugin share.

/// The version of the package in `wit/`.
pub const WIT_VERSION: &str = "0.1.0";

pub mod placement {
    wasmtime::component::bindgen!({ path: "../../wit", world: "placement-plugin" });
    pub use exports::schedhost::plugin::placement::*;
}

pub mod launcher {
    wasmtime::component::bindgen!({
        path: "../../wit",
        world: "launcher-plugin",
        with: {
            "schedhost:plugin/log": super::log,
            "schedhost:plugin/types": super::types,
        },
    });
    pub use schedhost::plugin::plans::{self, Launch, Member, Mount, Plan, Process};
}

pub mod delegation {
    wasmtime::component::bindgen!({
        path: "../../wit",
        world: "delegation-plugin",
        with: {
            "schedhost:plugin/log": super::log,
            "schedhost:plugin/types": super::types,
            "schedhost:plugin/plans": super::launcher::plans,
        },
    });
    pub use exports::schedhost::plugin::delegation::*;
}

pub mod acquisition {
    wasmtime::component::bindgen!({
        path: "../../wit",
        world: "acquisition-plugin",
        with: {
            "schedhost:plugin/log": super::log,
            "schedhost:plugin/types": super::types,
        },
    });
    pub use exports::schedhost::plugin::acquisition::*;
}

pub mod cloud {
    wasmtime::component::bindgen!({
        path: "../../wit",
        world: "cloud-plugin",
        with: {
            "schedhost:plugin/log": super::log,
            "schedhost:plugin/types": super::types,
            "schedhost:plugin/market": super::market,
        },
    });
    pub use exports::schedhost::plugin::cloud::*;
}

pub use acquisition::schedhost::plugin::market;
pub use placement::schedhost::plugin::{log, types};

impl From<&schedhost_core::Placement> for types::Placement {
    fn from(placement: &schedhost_core::Placement) -> Self {
        Self {
            slot: placement.slot,
            machine: placement.machine.clone(),
            devices: placement.devices.clone(),
        }
    }
}

impl From<types::Placement> for schedhost_core::Placement {
    fn from(types::Placement { slot, machine, devices }: types::Placement) -> Self {
        Self { slot, machine, devices }
    }
}

impl From<schedhost_core::Progress> for types::Progress {
    fn from(progress: schedhost_core::Progress) -> Self {
        Self {
            estimate: progress.estimate.map(millis),
            deadline: progress.deadline.map(|time| time.0),
            ran: millis(progress.ran),
            kept: millis(progress.kept),
            running_since: progress.running_since.map(|time| time.0),
            saved_at: progress.saved_at.map(|time| time.0),
            fraction: progress.fraction,
            throughput: progress.throughput,
        }
    }
}

pub fn millis(span: std::time::Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

pub fn json(table: &serde_json::Map<String, serde_json::Value>) -> String {
    serde_json::Value::Object(table.clone()).to_string()
}
