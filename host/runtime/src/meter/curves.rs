//! Every value that a job's logs give its metrics. They are read anew when asked for, so that the
//! store need hold only the last.

use std::{collections::BTreeMap, fs::File, io::Read, path::Path};

use itertools::{Itertools, izip};
use schedhost_core::{Job, LogMetric};

use super::{
    Lines, PIECE,
    named::{Candidates, Reader, Series},
};
use crate::JobFolder;

/// Of one curve. Beyond this, its values are thinned evenly, and still end with the last.
const MAX_VALUES: usize = 100_000;

/// By metric, in the order printed.
pub type Curves = BTreeMap<String, Vec<f64>>;

/// Each metric's values come from the lowest rank that printed any. Earlier attempts count if the
/// job goes on from where they ended.
pub fn curves(job: &Job, folder: &JobFolder) -> Curves {
    let (spec, mut curves) = (&job.spec, Curves::new());
    let goes_on = spec.checkpoint.is_some() || spec.local_sgd.is_some();
    let members = job.members.iter().filter(|it| goes_on || it.attempt == job.attempts.len());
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

/// Gives each metric's series, in the order of `metrics`. A log that is not on the host has none.
fn read<'a>(
    files: impl Iterator<Item = &'a Path>,
    metrics: &[LogMetric],
) -> Vec<Candidates<Curve>> {
    let mut candidates: Vec<_> = metrics.iter().map(|_| Candidates::default()).collect();
    let mut piece = vec![0; PIECE];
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
    /// How often it has been thinned to half.
    halvings: u32,
}

impl Series for Curve {
    /// Each value is the last of its stretch.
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
