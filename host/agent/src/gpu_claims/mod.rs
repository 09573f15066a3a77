//! Keeps the schedulers that use this machine from giving out the same GPU.
//!
//! A claim is a file that its owner keeps locked. The kernel drops the lock when the owner dies,
//! so a crash or a reboot leaves no claim behind. The agent holds a member's claim from its set-up
//! until it is stopped, and each of the member's supervisors holds a copy while its process runs.

pub mod folder;
pub mod keeper;
mod location;
