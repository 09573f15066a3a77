//! Other tools' formats: their projects, traces and results.

pub mod arena;
pub mod availability;
mod file;
#[cfg(test)]
mod fuzz;
pub mod labml;
pub mod table;
pub mod tgs;
pub mod trace;

pub use file::read_within;
