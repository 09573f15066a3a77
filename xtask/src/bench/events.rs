//! Measures one event's cost with a long queue and a large fleet, by running
//! `tests/bench/src/bin/events.rs`.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};

use super::{
    harness::{self, Harness},
    row::{Figure, Row, Target},
};
use crate::tools;

const MACHINES: &str = "1000";
const LIMIT: Duration = Duration::from_micros(100);

pub fn run(harness: &mut Harness) -> Result<()> {
    let costs = |queued| -> Result<BTreeMap<String, f64>> {
        let fifo = tools::root().join("plugins/policies/fifo.wasm");
        harness::json(harness.in_process("events")?.arg(fifo).args([queued, MACHINES]))
    };
    let short = costs("1000")?;
    let long = costs("100000")?;
    let figure = |seconds| Figure::Time(Duration::from_secs_f64(seconds));
    for (kind, &cost) in &long {
        eprintln!("{kind}: {}, and {} with 1,000 queued", figure(cost), figure(short[kind]));
    }
    // Each target is compared with the kind of event that does worst on that target.
    let worst = |badness: &dyn Fn(&String) -> f64| {
        long.keys().max_by(|a, b| badness(a).total_cmp(&badness(b))).context("nothing was measured")
    };
    let slowest = worst(&|kind| long[kind])?;
    let steepest = worst(&|kind| long[kind] / short[kind])?;
    let work = |kind| format!("With 100,000 queued, {kind}");
    harness.record(Row::within(work(slowest), figure(long[slowest]), Figure::Time(LIMIT)));
    let ours = figure(long[steepest]);
    let peer = ("1,000 queued", figure(short[steepest]));
    harness.record(Row::new(work(steepest), ours, peer, Target::AtMost(2.0)));
    Ok(())
}
