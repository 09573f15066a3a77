//! The resources that one member of a job needs.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One CPU or one device, in the thousandths that claims are counted in.
pub const WHOLE: u32 = 1000;

/// Converts thousandths to a number of CPUs or devices, for display.
pub fn units(thousandths: u32) -> f64 {
    f64::from(thousandths) / f64::from(WHOLE)
}

/// Formats thousandths with their noun, such as `0.5 GPU`, `1 GPU` or `4 GPUs`.
pub(crate) fn counted_units(thousandths: u32, noun: &str) -> String {
    let plural = if (1..=WHOLE).contains(&thousandths) { "" } else { "s" };
    format!("{} {noun}{plural}", units(thousandths))
}

/// What one member needs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Needs {
    /// The number of CPUs, in thousandths.
    pub cpus: u32,
    pub memory_mib: u64,
    pub gpus: u32,
    /// The share of each of those GPUs, in thousandths.
    pub gpu_share: u32,
    pub gpu_model: Option<String>,
    pub vram_mib: u64,
    /// Whether to share a GPU, or do without, in a fleet that has too few.
    pub gpus_optional: bool,
}

impl Needs {
    /// Describes what a role with this many members needs, as a phrase for a sentence.
    pub fn describe(&self, members: u32) -> String {
        let list = match self.parts().as_slice() {
            [] => "no reserved resources".into(),
            [only] => only.clone(),
            [others @ .., last] => format!("{} and {last}", others.join(", ")),
        };
        if members == 1 { list } else { format!("{members} members, each with {list}") }
    }

    fn parts(&self) -> Vec<String> {
        let mut parts = Vec::new();
        if self.cpus > 0 {
            parts.push(counted_units(self.cpus, "CPU"));
        }
        if self.memory_mib > 0 {
            parts.push(format!("{} MiB of memory", self.memory_mib));
        }
        if self.gpus > 0 {
            let mut gpus = counted_units(self.gpus * self.gpu_share, "GPU");
            if let Some(model) = &self.gpu_model {
                gpus += &format!(" of model {model}");
            }
            if self.vram_mib > 0 {
                gpus += &format!(" with at least {} MiB", self.vram_mib);
            }
            parts.push(gpus);
        }
        parts
    }
}

impl fmt::Display for Needs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = self.parts();
        if self.cpus == 0 {
            parts.insert(0, "no CPU reserved".into());
        }
        f.write_str(&parts.join(", "))
    }
}
