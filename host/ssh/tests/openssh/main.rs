//! Tests of the client against real OpenSSH programs.

#![allow(clippy::unwrap_used)]

/// Skips the test if OpenSSH is not installed.
macro_rules! require_openssh {
    () => {
        schedhost_test_support::require!("ssh", "sshd", "ssh", "ssh-keygen", "ssh-agent", "ssh-add")
    };
}

mod config;
mod host_keys;
mod keys;
mod network;
mod passwords;
mod streams;
mod user;
