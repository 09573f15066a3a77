//! The tables and keys of `schedhost.toml`, and the flags that override a job's keys.

mod compound;
mod define;
mod keys;
mod merge;
mod renting;
mod source;
mod tables;
pub mod values;

pub use compound::{
    Command, Data, Launcher, LauncherList, Many, Matrix, MatrixValue, Nodes, Policy,
};
pub use define::KeyGroup;
pub use keys::{GeneralFlags, Job, KEY_GROUPS, LocalSgdFlags, ROLE_ONLY_KEYS, RentalFlags, Role};
pub use renting::{Budget, Cloud};
pub use source::{ConfigError, Source, suggestion};
pub use tables::{Config, FILE, Machine};
