//! Runs plugins: loads WebAssembly components, keeps them within limits, and translates between
//! their WIT types and the core's. No other crate sees wasmtime or the generated bindings.

mod acquisition;
mod bindings;
mod builtin;
mod call_state;
mod cloud;
mod compiler;
mod context;
mod delegation;
mod engine;
mod error;
mod guest;
mod interfaces;
mod kind;
mod launcher;
mod limits;
mod loader;
mod offer;
mod placement;
mod plans;
mod plugin;
mod plugin_log;
mod text;
mod views;
mod wasi;
mod world;

pub use acquisition::AcquisitionPlugin;
pub use bindings::WIT_VERSION;
pub use builtin::{DEFAULT_ACQUISITION, DEFAULT_PLACEMENT, PLAIN_LAUNCHER, builtin, builtin_names};
pub use cloud::{AdapterFailure, CallParams, Cloud, CloudTerms};
pub use compiler::{COMPILER_ARGUMENT, compiler_main};
pub use delegation::{DelegationPlugin, LogChunk};
pub use error::{Error, Problem};
pub use kind::PluginKind;
pub use launcher::Launcher;
pub use limits::{Limits, MAX_PLUGIN_BYTES};
pub use loader::Sandbox;
pub use placement::PlacementPlugin;
pub use plugin::Plugin;
pub use world::Description;
