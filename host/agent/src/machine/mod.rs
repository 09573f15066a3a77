//! Handles the requests that concern the machine as a whole.

pub mod gpus;
pub mod lease;
pub mod probe;
pub mod trash;
