//! Runs plugins: loads WebAssembly components, keeps them within limits, and translates between
//! their WIT types and the core's. No other crate sees wasmtime or the generated bindings.

mod acquisition;
mod bindings;
mod builtin;
mod cloud;
mod error;
mod guest;
mod launcher;
mod loader;
mod offer;
mod placement;
mod views;

pub use acquisition::Buyer;
pub use builtin::{DEFAULT_ACQUISITION, DEFAULT_PLACEMENT, PLAIN_LAUNCHER, builtin, builtin_names};
pub use cloud::{Breakdown, Cloud, Particulars, Terms};
pub use error::{Error, Problem};
pub use launcher::Launcher;
pub use loader::{Kind, Limits, MAX_PLUGIN_BYTES, Plugin, Sandbox};
pub use placement::Policy;
