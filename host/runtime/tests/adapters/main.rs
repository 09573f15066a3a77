//! Tests each cloud adapter's component, through the host's gateway, against its fake provider.
#![cfg(test)]

mod gce;
mod harness;
mod lambda;
mod search_quota;
mod vast;
