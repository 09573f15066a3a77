//! The I/O that cloud adapters use: HTTP with credentials attached, and programs on this machine.
//!
//! A [`Grant`] is the access that an adapter asked for, after a check that the user's [`Consent`]
//! covers it. A [`Gateway`] performs the I/O that one grant allows, and has no provider-specific
//! code.

mod address;
mod credential;
mod exec;
mod exposure;
mod fallback;
mod gateway;
mod gcloud;
mod google;
mod grant;
mod http_client;
mod rate_limit;
mod secrets;
mod template;

use std::collections::BTreeMap;

pub use address::is_loopback;
pub use exec::HostPlaceholders;
pub use exposure::{CredentialExposure, builtin_credentials};
pub use gateway::Gateway;
pub use grant::{Consent, Grant, GrantError};

/// The environment of the user's command, which may differ from this process's environment.
pub type Variables = BTreeMap<String, String>;

/// Returns an environment variable's value, unless it is unset or blank.
fn variable<'a>(environment: &'a Variables, name: &str) -> Option<&'a str> {
    environment.get(name).map(String::as_str).filter(|value| !value.trim().is_empty())
}
