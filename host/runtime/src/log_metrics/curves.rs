//! Reads every value of a job's metrics from its logs. The logs are read again on each request,
//! because the series in the store have only a sample of the values.

use std::{collections::BTreeMap, fs::File, io::Read, path::Path};

use itertools::{Itertools, izip};
use schedhost_core::{Job, LogMetric};

use super::{
    Lines, READ_CHUNK_BYTES,
    named::{Candidates, Reader, Series},
};
use crate::JobFolder;

/// The most values in one curve. A longer curve is thinned evenly, and keeps its last value.
const MAX_VALUES: usize = 100_000;

/// The values of each metric, in the order in which they were printed.
pub type Curves = BTreeMap<String, Vec<f64>>;

/// Reads a job's curves. Each metric's values come from the lowest rank that printed any. Earlier
/// attempts are included if the job resumes from where they ended.
pub fn curves(job: &Job, folder: &JobFolder) -> Curves {
    let spec = &job.spec;
    let mut curves = Curves::new();
    let resumes = spec.checkpoint.is_some() || spec.local_sgd.is_some();
    let members =
        job.members.iter().filter(|member| resumes || member.attempt == job.attempts.len());
    let logs = members.flat_map(|member| {
        let processes = member.processes.iter().enumerate();
        processes.map(|(index, process)| (process.plan.rank, folder.logs(member.id, index)))
    });
    for (_, logs) in logs.into_group_map().into_iter().sorted_by_key(|(rank, _)| *rank) {
        let metrics = &spec.log_metrics;
        if curves.len() == metrics.len() {
            break;
        }
        let stderr = read(logs.iter().map(|logs| logs.stderr.as_path()), metrics);
        let stdout = read(logs.iter().map(|logs| logs.stdout.as_path()), metrics);
        for (metric, mut candidates, from_stdout) in izip!(metrics, stderr, stdout) {
            candidates.overlay(from_stdout);
            let curve = candidates.into_series(&metric.name);
            if let Some(curve) = curve.filter(|curve| !curve.values.is_empty()) {
                curves.entry(metric.name.clone()).or_insert(curve.values);
            }
        }
    }
    curves
}

/// Returns each metric's series, in the order of `metrics`. A log that is not on the host is
/// skipped.
fn read<'a>(
    files: impl Iterator<Item = &'a Path>,
    metrics: &[LogMetric],
) -> Vec<Candidates<Curve>> {
    let mut candidates: Vec<_> = metrics.iter().map(|_| Candidates::default()).collect();
    let mut piece = vec![0; READ_CHUNK_BYTES];
    for mut file in files.filter_map(|file| File::open(file).ok()) {
        let mut lines = Lines::default();
        let mut reader = Reader::new(metrics);
        let mut take = |line: &str| {
            for reading in reader.read(line) {
                candidates[reading.metric].record(reading);
            }
        };
        while let Ok(length @ 1..) = file.read(&mut piece) {
            lines.feed(&piece[..length], &mut take);
        }
        lines.finish(take);
    }
    candidates
}

#[derive(Default)]
struct Curve {
    values: Vec<f64>,
    printed: u64,
    /// How many times the values have been thinned to half.
    halvings: u32,
}

impl Series for Curve {
    /// Adds a value. Each value that is kept is the last of a run of `2^halvings` printed values.
    fn push(&mut self, value: f64) {
        if !self.printed.is_multiple_of(1 << self.halvings) {
            self.values.pop();
        } else if self.values.len() == MAX_VALUES {
            self.values = self.values.iter().copied().skip(1).step_by(2).collect();
            self.halvings += 1;
        }
        self.values.push(value);
        self.printed += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_curve_is_thinned_evenly() {
        let mut curve = Curve::default();
        (1..=300_001).for_each(|step| curve.push(step.into()));
        let expected = (4..=300_000).step_by(4).chain([300_001]).map(f64::from);
        assert!(curve.values.into_iter().eq(expected));
    }
}
