//! The thread that owns the scheduler, and the handle through which others use it.
//!
//! A [`RunningEngine`] starts and stops the thread. An [`EngineHandle`] sends it requests, and
//! [`Commits`] says when it has stored something. The thread itself is in `event_loop`.

mod actions;
mod cloud_adapters;
mod clouds;
mod commits;
mod configured_machines;
mod controller;
mod error;
mod event_loop;
mod garbage;
mod gather;
mod group_commit;
mod handle;
mod hints;
mod housekeeping;
mod job_files;
mod lifecycle;
mod machine_registry;
mod member_tasks;
mod policies;
mod secrets;

pub use cloud_adapters::Cloud;
pub use commits::Commits;
pub use error::EngineError;
pub use handle::{EngineHandle, QuoteInputs};
pub use lifecycle::RunningEngine;
pub use machine_registry::{DEFAULT_MACHINE, MOCK_MACHINE, MachineStatus};
pub use policies::Policy;
pub use secrets::current_environment;
