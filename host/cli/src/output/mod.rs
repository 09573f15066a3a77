//! Formats output for people and for programs.

pub mod format;
pub mod json;
pub mod logs;
pub mod progress;
pub mod rentals;
pub mod report;
pub mod terminal;
pub mod text;
