//! Decides whether a batch of jobs is accepted, and turns it into the specs that the engine runs.
//!
//! A client calls the public parts too, for a dry run and to point at the line of a mistake. The
//! daemon relies on none of that.

mod batch;
mod example;
mod launchers;
mod plan;
pub(crate) mod pricing;
mod renting;
mod trial;
mod uploads;

pub(crate) use batch::{Admitted, admit};
pub use example::{ExampleMachine, example_external_job, example_machines, example_plan};
pub use launchers::{FindPlugin, LaunchersOf};
pub use renting::{CloudFacts, prepare_renting};
