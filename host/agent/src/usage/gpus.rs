//! Asks nvidia-smi how busy each GPU is.
//!
//! It is asked about devices and not about processes, since its pids are wrong inside a container.

use std::time::Duration;

use schedhost_protocol::usage::GpuSample;

use crate::{environment::base::Environment, process::run::capture};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Returns nothing if nvidia-smi is missing or fails.
pub fn sample_all() -> Vec<GpuSample> {
    let query = "--query-gpu=index,utilization.gpu,memory.used";
    let argv = ["nvidia-smi", query, "--format=csv,noheader,nounits"];
    let table = capture(&Environment::of_machine(), &argv, TIMEOUT).unwrap_or_default();
    table.lines().filter_map(parse).collect()
}

/// Parses `0, 97, 18012`. A figure may also be a text such as `[N/A]`.
fn parse(line: &str) -> Option<GpuSample> {
    let mut fields = line.split(',').map(|field| field.trim().parse().ok());
    Some(GpuSample { index: fields.next()??, percent: fields.next()?, memory_mib: fields.next()? })
}
