//! Reads, copies and changes files.

pub mod basic;
pub mod copy;
pub mod lock;
pub mod operations;
pub mod pattern;
pub mod queries;
mod relocation;
pub mod seal;
pub mod template;
pub mod versions;
