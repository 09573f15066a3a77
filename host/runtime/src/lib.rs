//! Runs the core on the engine's thread, and carries out its actions. This crate makes no scheduling
//! decisions.
//!
//! A [`RunningEngine`] owns a locked [`StateFolder`], and takes requests through an [`EngineHandle`].

mod cloud;
mod daemon_mode;
mod debug_log;
mod endings;
mod engine;
mod label_prefix;
mod launch;
mod log_growth;
mod log_metrics;
mod member;
mod models;
mod plugins;
mod reports;
mod state;
mod tasks;
mod user_folders;

use std::time::SystemTime;

pub use cloud::{Adapter, RenterIdentity};
pub use daemon_mode::DaemonMode;
pub use engine::{
    Cloud, Commits, DEFAULT_MACHINE, EngineError, EngineHandle, MOCK_MACHINE, MachineStatus,
    Policy, QuoteInputs, RunningEngine, current_environment,
};
pub use label_prefix::LabelPrefix;
pub use launch::{plan, plan_delegated};
pub use log_growth::{LogGrowth, LogSubscription};
pub use log_metrics::{Curves, curves};
pub use plugins::{Plugins, sandbox};
use schedhost_core::Timestamp;
pub use state::{JobFolder, Lock, Orphan, StateFolder, orphans, paths_of_project};
pub use user_folders::cache_folder;

pub fn now() -> Timestamp {
    Timestamp(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
