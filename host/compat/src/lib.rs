//! Reads the project files of the tools that schedhost replaces.

pub mod labml;
pub mod table;
pub mod trace;
