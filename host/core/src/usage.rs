//! What members use of their machines: at one moment, and in summary.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::units;

/// What one or more members use. A figure is `None` if it is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// The number of busy CPUs, in thousandths.
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// The share of the time in which the GPUs were busy, averaged over the GPUs.
    pub gpu_percent: Option<u32>,
    pub gpu_memory_mib: Option<u32>,
}

impl Usage {
    /// Adds up parts, each of which comes with its number of GPUs. A total is unknown if any of its
    /// parts is, since it would be too small.
    pub fn total(parts: &[(Self, usize)]) -> Self {
        let each_gpu = parts.iter().flat_map(|(part, gpus)| vec![part.gpu_percent; *gpus]);
        let each_gpu = each_gpu.collect_vec();
        let with_gpus = parts.iter().filter(|(_, gpus)| *gpus > 0);
        Self {
            cpus: sum(parts.iter().map(|(part, _)| part.cpus)),
            memory_mib: sum(parts.iter().map(|(part, _)| part.memory_mib)),
            gpu_percent: sum(each_gpu.iter().copied()).map(|sum| sum / each_gpu.len() as u32),
            gpu_memory_mib: sum(with_gpus.map(|(part, _)| part.gpu_memory_mib)),
        }
    }

    /// Returns the usage unless nothing about it is known.
    pub fn if_known(self) -> Option<Self> {
        (self != Self::default()).then_some(self)
    }

    /// Returns each figure's label, and its text if it is known.
    pub fn figures(&self) -> [(&'static str, Option<String>); 4] {
        [
            ("GPU", self.gpu_percent.map(|percent| format!("{percent}%"))),
            ("VRAM", self.gpu_memory_mib.map(format_mib)),
            ("CPUs", self.cpus.map(|cpus| format!("{:.1}", units(cpus)))),
            ("RAM", self.memory_mib.map(format_mib)),
        ]
    }
}

/// Lists the known figures, such as `GPU 97%, VRAM 17.6 GiB, CPUs 3.2, RAM 800 MiB`.
impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figures = self.figures().into_iter();
        let mut known = figures.filter_map(|(label, text)| Some(format!("{label} {}", text?)));
        f.write_str(&known.join(", "))
    }
}

/// Returns `None` if there are no values, or if any is unknown.
fn sum(values: impl Iterator<Item = Option<u32>>) -> Option<u32> {
    values.reduce(|total, value| Some(total?.saturating_add(value?)))?
}

fn format_mib(mib: u32) -> String {
    if mib < 1024 { format!("{mib} MiB") } else { format!("{:.1} GiB", f64::from(mib) / 1024.0) }
}

/// One measurement of a member.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    /// What the member itself uses.
    pub usage: Usage,
    /// The use of each of its GPUs, by the device's index. This includes other jobs on that GPU.
    pub gpus: Vec<(u32, Usage)>,
}

/// Sums up all the samples of a member.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UsageSummary {
    pub cpus: Statistic,
    pub memory_mib: Statistic,
    pub gpu_percent: Statistic,
    pub gpu_memory_mib: Statistic,
    /// Whether the user has been warned of an idle GPU.
    pub has_warned: bool,
}

impl UsageSummary {
    pub fn add(&mut self, usage: Usage) {
        self.cpus.add(usage.cpus);
        self.memory_mib.add(usage.memory_mib);
        self.gpu_percent.add(usage.gpu_percent);
        self.gpu_memory_mib.add(usage.gpu_memory_mib);
    }

    pub fn mean(&self) -> Usage {
        self.map(Statistic::mean)
    }

    pub fn peak(&self) -> Usage {
        self.map(|statistic| (statistic.count > 0).then_some(statistic.peak))
    }

    fn map(&self, figure: impl Fn(&Statistic) -> Option<u32>) -> Usage {
        Usage {
            cpus: figure(&self.cpus),
            memory_mib: figure(&self.memory_mib),
            gpu_percent: figure(&self.gpu_percent),
            gpu_memory_mib: figure(&self.gpu_memory_mib),
        }
    }
}

/// Sums up the known values of one figure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Statistic {
    pub count: u64,
    pub sum: u64,
    pub peak: u32,
}

impl Statistic {
    fn add(&mut self, value: Option<u32>) {
        if let Some(value) = value {
            self.count += 1;
            self.sum = self.sum.saturating_add(value.into());
            self.peak = self.peak.max(value);
        }
    }

    fn mean(&self) -> Option<u32> {
        self.sum.saturating_add(self.count / 2).checked_div(self.count)?.try_into().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(percent: Option<u32>) -> Usage {
        Usage { cpus: Some(500), gpu_percent: percent, ..Usage::default() }
    }

    #[test]
    fn a_total_weighs_members_by_their_gpus_and_is_unknown_if_a_part_is() {
        let total = Usage::total(&[(gpu(Some(100)), 3), (gpu(Some(0)), 1), (gpu(None), 0)]);
        assert_eq!(total.to_string(), "GPU 75%, CPUs 1.5");
        assert_eq!(Usage::total(&[(gpu(Some(100)), 1), (gpu(None), 1)]).gpu_percent, None);
        assert_eq!(Usage::total(&[]).if_known(), None);
    }

    #[test]
    fn an_unknown_value_does_not_lower_the_mean() {
        let mut summary = UsageSummary::default();
        for percent in [Some(80), None, Some(40)] {
            summary.add(gpu(percent));
        }
        assert_eq!(summary.mean(), gpu(Some(60)));
        assert_eq!(summary.peak(), gpu(Some(80)));
    }
}
