//! Fixtures are written, and outputs read back, by the safetensors library.
#![allow(clippy::unwrap_used, reason = "the helpers are test code too")]

mod average;
mod compression;
mod divergence;
mod files;
mod fixtures;
mod fuzz;
mod names;
mod round;
