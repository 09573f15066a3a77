//! Reads the project files of the tools that schedhost replaces.

pub mod availability;
pub mod labml;
pub mod table;
pub mod tgs;
pub mod trace;
