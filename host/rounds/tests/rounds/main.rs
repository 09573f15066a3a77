//! Holds the integration tests of the rounds crate. They write fixtures and read outputs with the
//! safetensors library, so they do not depend on the crate's own reader and writer.
#![allow(clippy::unwrap_used, reason = "the helpers are test code too")]

mod average;
mod compression;
mod divergence;
mod files;
mod fixtures;
mod fuzz;
mod names;
mod round;
mod streaming;
