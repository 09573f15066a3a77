//! Every value that a job's logs give its metrics. They are read anew when asked for, so that the
//! store need hold only the last.

use std::{collections::BTreeMap, fs::File, io::Read, path::Path};

use itertools::Itertools;
use schedhost_core::{Job, LogMetric};

use super::{Lines, PIECE, named_metrics};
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
    let streams =
        logs.flat_map(|(rank, logs)| [((rank, 1), logs.stdout), ((rank, 2), logs.stderr)]);
    for (_, files) in streams.into_group_map().into_iter().sorted() {
        if curves.len() == spec.log_metrics.len() {
            break;
        }
        let mut own = BTreeMap::new();
        files.iter().for_each(|file| read(file, &spec.log_metrics, &mut own));
        let mut own: Curves = own.into_iter().map(|(name, it)| (name, it.values)).collect();
        own.append(&mut curves);
        curves = own;
    }
    curves
}

/// A log that has not come home has no values.
fn read(file: &Path, metrics: &[LogMetric], curves: &mut BTreeMap<String, Curve>) {
    let Ok(mut file) = File::open(file) else { return };
    let (mut lines, mut piece) = (Lines::default(), vec![0; PIECE]);
    let mut take = |line: &str| {
        for (name, value) in named_metrics(line, metrics) {
            curves.entry(name).or_default().push(value);
        }
    };
    while let Ok(length @ 1..) = file.read(&mut piece) {
        lines.feed(&piece[..length], &mut take);
    }
    lines.finish(take);
}

#[derive(Default)]
struct Curve {
    values: Vec<f64>,
    printed: u64,
    /// How often it has been thinned to half.
    halvings: u32,
}

impl Curve {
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
