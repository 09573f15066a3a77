//! Code that the test suites share: real servers, waiting on conditions, and reporting skips.

pub mod cloud;
pub mod docker;
pub mod fuzz;
pub mod http;
mod process;
pub mod relay;
pub mod sshd;
pub mod suite;
pub mod tls;
pub mod wait;
