//! Benchmarks that run inside one process. Each is a program in `src/bin` that prints its figures
//! as JSON for `cargo xtask bench` to judge, or that prepares its input.

use std::time::{Duration, Instant};

use anyhow::Result;

/// Returns how long `work` takes.
pub fn time<T>(work: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let start = Instant::now();
    std::hint::black_box(work()?);
    Ok(start.elapsed())
}
