//! Reads and writes the formats of other tools: their projects, traces, logs and results.

pub mod arena;
pub mod availability;
mod dates;
mod file;
#[cfg(test)]
mod fuzz;
pub mod labml;
pub mod metrics_file;
mod number;
pub mod table;
pub mod tgs;
pub mod trace;

pub use file::read_with_limit;
