//! Runs plugins: loads WebAssembly components, keeps them within limits, and translates between
//! their WIT types and the core's. No other crate sees wasmtime or the generated bindings.

mod acquisition;
mod bindings;
mod builtin;
mod cloud;
mod compiler;
mod delegation;
mod error;
mod guest;
mod interfaces;
mod launcher;
mod loader;
mod offer;
mod placement;
mod plugin_log;
mod views;
mod wasi;

pub use acquisition::AcquisitionPlugin;
pub use builtin::{DEFAULT_ACQUISITION, DEFAULT_PLACEMENT, PLAIN_LAUNCHER, builtin, builtin_names};
pub use cloud::{AdapterFailure, CallParams, Cloud, CloudTerms};
pub use compiler::{COMPILER_ARGUMENT, compiler_main};
pub use delegation::{DelegationPlugin, LogChunk};
pub use error::{Error, Problem};
pub use guest::Description;
pub use interfaces::{PluginKind, WIT_VERSION};
pub use launcher::Launcher;
pub use loader::{Limits, MAX_PLUGIN_BYTES, Plugin, Sandbox};
pub use placement::PlacementPlugin;
