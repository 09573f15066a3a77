//! Adds the latest samples, which are not stored, to the views of jobs, machines and rentals.

use itertools::Itertools;
use schedhost_api::views::{JobView, MachineView, RentalView};
use schedhost_core::Usage;
use schedhost_fleet::LiveUsage;

/// Fills in the members of `jobs` that are being sampled.
pub(crate) fn add_to_jobs(jobs: &mut [JobView], sampled: impl Iterator<Item = LiveUsage>) {
    let by_job = sampled.into_group_map_by(|live| live.member.job);
    for job in jobs {
        for live in by_job.get(&job.id).into_iter().flatten() {
            if let Some(member) = job.members.get_mut(live.member.index) {
                member.usage = live.latest.as_ref().and_then(|sample| sample.usage.if_known());
                member.mean_usage = live.summary.mean().if_known();
                member.peak_usage = live.summary.peak().if_known();
            }
        }
    }
}

/// Fills in what the members on `machine` use together, and how busy their GPUs are.
pub(crate) fn add_to_machine(machine: &mut MachineView, sampled: &[LiveUsage]) {
    let samples = sampled.iter().filter_map(|live| live.latest.as_ref()).collect_vec();
    // GPUs can be shared, so they are given one by one and left out of the total.
    let parts = samples.iter().map(|sample| (sample.usage, 0)).collect_vec();
    machine.usage = Usage::total(&parts).if_known();
    for gpu in &mut machine.gpus {
        let mut measured = samples.iter().flat_map(|sample| &sample.gpus);
        let found = measured.find(|(index, _)| *index == gpu.index);
        gpu.usage = found.and_then(|(_, usage)| usage.if_known());
    }
}

/// Fills in what the members on `rental` use together.
pub(crate) fn add_to_rental(rental: &mut RentalView, sampled: &[LiveUsage]) {
    let samples = sampled.iter().filter_map(|live| live.latest.as_ref());
    let parts = samples.map(|sample| (sample.usage, sample.gpus.len())).collect_vec();
    rental.usage = Usage::total(&parts).if_known();
}
