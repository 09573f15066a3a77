//! Tests rented machines: logging in to a real sshd, the lease, and the watchdog in real shells.

#![allow(clippy::unwrap_used)]

/// Skips the test if OpenSSH is not installed.
macro_rules! require_openssh {
    () => {
        schedhost_test_support::require!("rented machines", "sshd", "ssh", "ssh-keygen")
    };
}

mod host;
mod lease;
mod login;
mod watchdog;
