//! Generated from `wit/`.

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
    pub use exports::schedhost::plugin::launcher::*;
}

pub use placement::schedhost::plugin::{log, types};

impl From<&schedhost_core::Placement> for types::Placement {
    fn from(at: &schedhost_core::Placement) -> Self {
        Self { slot: at.slot, machine: at.machine.clone(), devices: at.devices.clone() }
    }
}

impl From<types::Placement> for schedhost_core::Placement {
    fn from(types::Placement { slot, machine, devices }: types::Placement) -> Self {
        Self { slot, machine, devices }
    }
}

pub fn json(table: &serde_json::Map<String, serde_json::Value>) -> String {
    serde_json::Value::Object(table.clone()).to_string()
}
