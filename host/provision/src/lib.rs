//! What cloud adapters call: HTTP with credentials attached, and programs on this machine.
//!
//! A [`Grant`] is what an adapter asked for, once the user's [`Consent`] has been found to cover
//! it. A [`Gateway`] is the outside world as far as one grant reaches. It knows no provider.

mod address;
mod credential;
mod exec;
mod exposure;
mod fallback;
mod gateway;
mod gcloud;
mod google;
mod grant;
mod pace;
mod secrets;
mod template;
mod wire;

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

pub use address::is_loopback;
pub use exec::Places;
pub use exposure::{Exposure, builtin_credentials};
pub use gateway::Gateway;
pub use grant::{Consent, Grant, Refusal};

/// The environment of the user's command, which need not be this process's.
pub type Variables = BTreeMap<String, String>;

/// No lock here guards anything that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A variable's value, unless it is unset or blank.
fn variable<'a>(environment: &'a Variables, name: &str) -> Option<&'a str> {
    environment.get(name).map(String::as_str).filter(|value| !value.trim().is_empty())
}
