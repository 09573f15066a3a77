//! Local SGD: how fast rounds are, what they cost the host, and what slow links do to them.

mod channels;
mod crew;
pub mod link;
pub mod memory;
mod shaper;
pub mod speed;

use std::time::Duration;

use anyhow::Result;

use super::{
    harness::{self, Harness},
    row::{Figure, Row, Target},
};

/// burn's average against a plain loop.
pub fn average(harness: &mut Harness) -> Result<()> {
    let [ours, plain]: [Duration; 2] = harness::json(&mut harness.in_process("average")?)?;
    let rate = |time: Duration| Figure::Of(0.8 / time.as_secs_f64(), "GB/s");
    let plain = ("a plain loop", rate(plain));
    harness.record(Row::new("Averaging 8 x 100 MB", rate(ours), plain, Target::AtLeast(0.75)));
    Ok(())
}
