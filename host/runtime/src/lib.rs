//! Carries out the core's actions, and serves the control socket. This crate makes no scheduling
//! decisions.
//!
//! The process that holds a state folder's lock is its [`Daemon`] and runs the scheduler. Every
//! command, including the one in the daemon's own process, talks to the daemon through a
//! [`Client`].

mod client;
mod cloud;
mod daemon;
mod daemon_mode;
mod debug_log;
mod endings;
mod engine;
mod job_watcher;
mod label_prefix;
mod launch;
mod log_metrics;
mod member;
mod models;
mod plugins;
mod price_quote;
pub mod protocol;
mod query;
mod reports;
mod server;
mod state;
mod tasks;
mod user_folders;
mod wire;

use std::time::SystemTime;

pub use client::{Client, Closed, Updates};
pub use cloud::{Adapter, RenterIdentity};
pub use daemon::{Daemon, ShutdownOutcome, is_disk_full};
pub use daemon_mode::DaemonMode;
pub use engine::{
    Cloud, Commits, EngineError, EngineHandle, Policy, QuoteInputs, RunningEngine,
    current_environment,
};
pub use job_watcher::JobWatcher;
pub use label_prefix::LabelPrefix;
pub use launch::{plan, plan_delegated};
pub use log_metrics::{Curves, curves};
pub use plugins::{Plugins, sandbox};
pub use query::Records;
use schedhost_core::Timestamp;
pub use state::{JobFolder, Lock, Orphan, StateFolder, orphans};
pub use user_folders::cache_folder;

pub fn now() -> Timestamp {
    Timestamp(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
