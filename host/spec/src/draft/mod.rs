//! Validates a job's keys, and turns them into specs.
//!
//! Drafting reads no file, no environment and no clock, and prints nothing, so it gives the same
//! result in a client and in the daemon. All that it knows is in a [`JobRequest`] and a [`Context`].

mod base;
mod delegation;
mod drafter;
mod error;
mod files;
pub(crate) mod local_sgd;
mod request;
mod role_template;
mod roles;

pub use drafter::{Draft, Drafter, sort_by_dependencies};
pub use error::{DraftError, KeyProblem};
pub use request::{Context, ExternalScheduler, FileFacts, JobDefaults, JobRequest, Launchers};
