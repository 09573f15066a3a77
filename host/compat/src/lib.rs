//! Reads the project files of the tools that schedhost replaces.

pub mod availability;
#[cfg(test)]
mod fuzz;
pub mod labml;
pub mod table;
pub mod tgs;
pub mod trace;
