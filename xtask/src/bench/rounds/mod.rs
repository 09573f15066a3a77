//! Benchmarks of local SGD: the speed of rounds, their cost to the host, and slow links.

mod channels;
pub mod link;
pub mod memory;
pub mod quality;
mod sgd_job;
mod shaper;
pub mod speed;

use std::time::Duration;

use anyhow::Result;

use super::{
    harness::{self, Harness},
    row::{Figure, Row, Target},
};

/// Compares the speed of averaging with burn to that of a plain loop.
pub fn average(harness: &mut Harness) -> Result<()> {
    let [ours, plain]: [Duration; 2] = harness::json(&mut harness.in_process("average")?)?;
    let rate = |time: Duration| Figure::Of(0.8 / time.as_secs_f64(), "GB/s");
    let plain = ("a plain loop", rate(plain));
    harness.record(Row::new("Averaging 8 x 100 MB", rate(ours), plain, Target::AtLeast(0.75)));
    Ok(())
}
