#![doc = include_str!("../README.md")]
#![warn(missing_docs)]

pub mod acquisition;
pub mod cloud;
pub mod delegation;
#[doc(hidden)]
pub mod glue;
pub mod launcher;
mod logging;
mod machine;
pub mod placement;
mod settings;
mod types;

pub use glue::common::schedhost::plugin::{
    log::Level,
    market::{Enforcer, Offer},
    types::{Device, JobId, Machine, Needs, Placement, Progress, Remark, Role, Timestamp},
};
pub use logging::log;
pub use machine::WHOLE;
pub use settings::parse_settings;
