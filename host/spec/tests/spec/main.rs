//! Tests the keys, their JSON form, drafting, and the files that are generated from the keys.

#![allow(clippy::unwrap_used)]

mod drafting;
mod keys;
mod reference;
