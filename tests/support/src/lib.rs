//! What the test suites share: real servers, waiting on conditions, and honest skips.

pub mod suite;
pub mod wait;
