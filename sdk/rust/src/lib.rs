//! Write schedhost plugins in Rust.
//!
//! A plugin is a type that implements one trait, [`placement::Policy`] or [`launcher::Launcher`],
//! and is named in that kind's export macro. The type is deserialised from the user's `settings`
//! table, so its fields are its settings; mark state with `#[serde(skip)]`. Everything here also
//! builds natively, so `cargo test` works on a plugin.

#![warn(missing_docs)]

pub mod acquisition;
pub mod cloud;
#[doc(hidden)]
pub mod glue;
pub mod launcher;
mod machine;
pub mod placement;

pub use glue::common::schedhost::plugin::{
    log::Level,
    market::{Enforcer, Offer},
    types::{Device, JobId, Machine, Needs, Placement, Progress, Role, Timestamp},
};
pub use machine::WHOLE;

/// Adds a line to the host's log; under `cargo test`, to stderr.
pub fn log(level: Level, message: &str) {
    if cfg!(target_family = "wasm") {
        glue::common::schedhost::plugin::log::log(level, message);
    } else {
        eprintln!("{level:?}: {message}");
    }
}
