//! Finds MIG instances, which are offered in place of the GPU that they are part of.

use itertools::Itertools;
use schedhost_core::Device;

use crate::error::sanitize;

/// Instance `I` of GPU `G` has the index `FIRST_INDEX + PER_GPU * G + I`.
const FIRST_INDEX: u32 = 1000;
const PER_GPU: u32 = 10;

/// Returns the instances of `gpu` with their UUIDs, from the lines of `nvidia-smi -L`.
pub(crate) fn instances<'a>(gpu: &Device, listing: &[&'a str]) -> Vec<(&'a str, Device)> {
    let heading = format!("GPU {}:", gpu.index);
    let below = listing.iter().skip_while(|line| !line.starts_with(&heading)).skip(1);
    below.map_while(|line| instance(gpu, line)).collect()
}

/// Returns the index of the GPU that a device is, or is part of.
pub(crate) fn gpu_of(index: u32) -> u32 {
    index.checked_sub(FIRST_INDEX).map_or(index, |offset| offset / PER_GPU)
}

/// Parses `  MIG 3g.20gb     Device  0: (UUID: MIG-1a2b)`.
fn instance<'a>(gpu: &Device, line: &'a str) -> Option<(&'a str, Device)> {
    let ("MIG", profile, "Device", number, "(UUID:", uuid) =
        line.split_whitespace().collect_tuple()?
    else {
        return None;
    };
    let number = number.strip_suffix(':')?.parse::<u32>().ok().filter(|&n| n < PER_GPU)?;
    let gigabytes = profile.split(['.', '+', '-']).find_map(|part| part.strip_suffix("gb"));
    let device = Device {
        index: gpu.index.checked_mul(PER_GPU)?.checked_add(FIRST_INDEX + number)?,
        model: format!("{} MIG {}", gpu.model, sanitize(profile.as_bytes())),
        // The profile's name rounds the memory up a little, so a gigabyte counts as 1000 MiB.
        memory_mib: gigabytes
            .and_then(|n| n.parse::<u32>().ok())
            .map_or(0, |n| u64::from(n) * 1000),
    };
    Some((uuid.strip_suffix(')')?, device))
}
