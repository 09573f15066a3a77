//! Carries out the core's actions, and serves the control socket. It decides nothing.
//!
//! Whoever has a state folder's lock is its [`Daemon`] and runs the scheduler. Every command,
//! the holder's own included, talks to that through a [`Client`].

mod client;
mod cloud;
mod daemon;
mod engine;
mod launch;
mod member;
mod meter;
mod models;
mod owner;
mod plugins;
pub mod protocol;
mod query;
mod quote;
mod server;
mod state;
mod user_folders;
mod wire;

use std::time::SystemTime;

pub use client::{Client, Closed, Updates};
pub use cloud::{Adapter, RenterIdentity};
pub use daemon::{Daemon, DaemonMode, ShutdownOutcome, is_disk_full};
pub use engine::environment_here;
pub use launch::{hand_over, plan};
pub use meter::{Curves, curves};
pub use owner::LabelPrefix;
pub use plugins::{Plugins, sandbox};
pub use query::Records;
use schedhost_core::Timestamp;
pub use state::{JobFolder, Lock, Orphan, StateFolder, orphans};
pub use user_folders::cache_folder;

pub fn now() -> Timestamp {
    Timestamp(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
