//! Tests each reader on files as people write them.
#![allow(clippy::unwrap_used)]

mod labml;
mod tgs;
mod trace;
