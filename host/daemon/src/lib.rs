//! The daemon: it holds a state folder's lock, runs the engine, admits jobs and serves the API.
//!
//! A command finds the daemon through an [`Address`], and starts one with [`Daemon::try_start`].
//! Where none runs, an [`OfflineServer`] answers the requests that need no scheduler.

mod address;
pub mod admission;
mod caller;
mod connections;
mod daemon;
mod error;
mod handlers;
mod offline;
mod records;
mod routes;
mod routing;
mod scheduler;
mod selection;
mod views;

pub use address::Address;
pub use daemon::{Daemon, ShutdownOutcome, is_disk_full};
pub use offline::OfflineServer;
pub use schedhost_runtime::DaemonMode;
