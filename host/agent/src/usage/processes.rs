//! Adds up the CPU time and the memory of a member's processes.

use std::{collections::BTreeSet, time::Instant};

use rustix::param::{clock_ticks_per_second, page_size};

use crate::{
    files::basic::read_text,
    process::{descendants::Tree, table::Process},
};

/// The CPU time that a member has used up to one moment.
pub struct CpuTime {
    at: Instant,
    ticks: u64,
    supervisors: BTreeSet<i32>,
}

impl CpuTime {
    /// Counts each process with the children that it has reaped. A supervisor's own work is not the
    /// job's, but the orphans that it has reaped are.
    pub fn of(tree: &Tree, at: Instant) -> Self {
        let own = tree.processes.iter().map(|process| process.cpu_ticks);
        let parents = tree.processes.iter().chain(&tree.supervisors);
        let ticks = own.chain(parents.map(|process| process.reaped_cpu_ticks)).sum();
        Self { at, ticks, supervisors: tree.supervisors.iter().map(|it| it.pid).collect() }
    }

    /// Returns how many CPUs were busy since `earlier`, in thousandths.
    pub fn cpus_since(&self, earlier: &Self) -> Option<u32> {
        // A supervisor brings along the time of its earlier jobs, so only the same ones compare.
        if self.supervisors != earlier.supervisors {
            return None;
        }
        // The total falls if a process was missed, or if it ended without being waited for.
        let ticks = self.ticks.checked_sub(earlier.ticks)?;
        let seconds = ticks as f64 / clock_ticks_per_second() as f64;
        Some((1000.0 * seconds / self.at.duration_since(earlier.at).as_secs_f64()) as u32)
    }
}

pub fn memory_mib(tree: &Tree) -> u32 {
    let kib: u64 = tree.processes.iter().map(|process| memory_kib(process)).sum();
    u32::try_from(kib.div_ceil(1024)).unwrap_or(u32::MAX)
}

/// Returns the proportional set size, in which pages that forked workers share are counted once in
/// all. Where the kernel does not give that, the resident set size has to do.
fn memory_kib(process: &Process) -> u64 {
    let rollup = read_text(&process.file("smaps_rollup"));
    let line = rollup.lines().find_map(|line| line.strip_prefix("Pss:"));
    let proportional = line.and_then(|line| line.split_whitespace().next()?.parse().ok());
    proportional.unwrap_or_else(|| process.resident_pages * page_size() as u64 / 1024)
}
