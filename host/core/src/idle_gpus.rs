//! Finds the GPUs that a member has left idle for minutes.

use std::{collections::BTreeMap, time::Duration};

use crate::{Sample, Timestamp};

/// Nothing is known about a longer gap between two samples, so the count starts again after it.
const MAX_GAP: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct IdleGpus {
    /// The time since which each idle GPU has been at 0% in every sample.
    idle_since: BTreeMap<u32, Timestamp>,
    last_sample: Timestamp,
}

impl IdleGpus {
    pub const LIMIT: Duration = Duration::from_secs(300);

    /// Takes the next sample, and returns the GPUs that have been idle for [`LIMIT`](Self::LIMIT).
    pub fn observe(&mut self, sample: &Sample, now: Timestamp) -> Vec<u32> {
        if now.since(self.last_sample) > MAX_GAP {
            self.idle_since.clear();
        }
        self.last_sample = now;
        let idle = sample.gpus.iter().filter(|(_, usage)| usage.gpu_percent == Some(0));
        let since = |index: u32| self.idle_since.get(&index).copied().unwrap_or(now);
        self.idle_since = idle.map(|&(index, _)| (index, since(index))).collect();
        let overdue = self.idle_since.iter().filter(|(_, since)| now.since(**since) >= Self::LIMIT);
        overdue.map(|(&index, _)| index).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Usage;

    /// Samples a busy GPU 0 and the given GPU 1 at these seconds. Returns the first finding.
    fn first_finding(
        seconds: impl Iterator<Item = u64>,
        percent_at: impl Fn(u64) -> Option<u32>,
    ) -> Option<(u64, Vec<u32>)> {
        let mut idle_gpus = IdleGpus::default();
        let usage = |gpu_percent| Usage { gpu_percent, ..Usage::default() };
        let mut findings = seconds.map(|second| {
            let gpus = vec![(0, usage(Some(90))), (1, usage(percent_at(second)))];
            let sample = Sample { gpus, ..Sample::default() };
            (second, idle_gpus.observe(&sample, Timestamp(second * 1000)))
        });
        findings.find(|(_, idle)| !idle.is_empty())
    }

    #[test]
    fn a_gpu_is_idle_after_five_minutes_at_zero() {
        assert_eq!(first_finding((10..900).step_by(5), |_| Some(0)), Some((310, vec![1])));
    }

    #[test]
    fn a_busy_or_unknown_sample_starts_the_count_again() {
        for other in [Some(1), None] {
            let percent_at = |second| if second == 200 { other } else { Some(0) };
            assert_eq!(first_finding((0..900).step_by(5), percent_at), Some((505, vec![1])));
        }
    }

    #[test]
    fn time_without_samples_does_not_count() {
        let seconds = (0..100).chain(1000..2000).step_by(5);
        assert_eq!(first_finding(seconds, |_| Some(0)), Some((1300, vec![1])));
    }
}
