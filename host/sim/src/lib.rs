//! Runs the real scheduler and real plugins on a virtual clock.
//!
//! [`World`] simulates machines and their processes, and any kind of simulation can drive it.
//! [`replay`] drives it with a trace of jobs, and [`market`] with a recorded spot market.

mod cluster;
pub mod conformance;
mod error;
pub mod market;
mod outcome;
mod provider;
mod replay;
mod watchdog;
mod world;

pub use cluster::{Cluster, MAX_GPUS};
pub use error::Error;
pub use outcome::{Outcome, Statistics};
pub use provider::{Provider, Sale};
pub use replay::{Arrival, replay};
pub use world::{Delays, JobRecord, WorkInterval, World};
