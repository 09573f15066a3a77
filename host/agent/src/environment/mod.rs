//! Works out the program, folder and variables with which a command starts.

pub mod base;
pub mod installer_settings;
pub mod invocation;
pub mod job;
pub mod programs;
