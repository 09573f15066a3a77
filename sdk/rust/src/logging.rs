//! Writing to the host's log.

use crate::glue::common::schedhost::plugin::log::{self, Level};

/// Adds a line to the host's log; under `cargo test`, to the test's output.
pub fn log(level: Level, message: &str) {
    if cfg!(target_family = "wasm") {
        log::log(level, message);
    } else {
        eprintln!("{level:?}: {message}");
    }
}

/// Logs a detail, which `SCHEDHOST_LOG=schedhost::plugin=debug` shows. It formats as `format!`.
#[macro_export]
macro_rules! debug {
    ($($text:tt)+) => { $crate::log($crate::Level::Debug, &::std::format!($($text)+)) };
}

/// Logs an event, which `schedhost run --trace` shows. It formats as `format!`.
#[macro_export]
macro_rules! info {
    ($($text:tt)+) => { $crate::log($crate::Level::Info, &::std::format!($($text)+)) };
}

/// Logs something that the user should know. It formats as `format!`.
#[macro_export]
macro_rules! warn {
    ($($text:tt)+) => { $crate::log($crate::Level::Warn, &::std::format!($($text)+)) };
}

/// Logs a failure, which is given as the cause if the call then traps. It formats as `format!`.
#[macro_export]
macro_rules! error {
    ($($text:tt)+) => { $crate::log($crate::Level::Error, &::std::format!($($text)+)) };
}
