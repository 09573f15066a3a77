//! The resources that one member of a job needs.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One CPU or one device, in the thousandths that claims are counted in.
pub const WHOLE: u32 = 1000;

/// Converts thousandths to a number of CPUs or devices, for display.
pub fn units(thousandths: u32) -> f64 {
    f64::from(thousandths) / f64::from(WHOLE)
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

impl fmt::Display for Needs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cpus {
            0 => f.write_str("no CPU reserved")?,
            cpus => write!(f, "{} CPU", units(cpus))?,
        }
        if self.memory_mib > 0 {
            write!(f, ", {} MiB of memory", self.memory_mib)?;
        }
        if self.gpus > 0 {
            write!(f, ", {} GPU", units(self.gpus * self.gpu_share))?;
            if let Some(model) = &self.gpu_model {
                write!(f, " of model {model}")?;
            }
            if self.vram_mib > 0 {
                write!(f, " with at least {} MiB", self.vram_mib)?;
            }
        }
        Ok(())
    }
}
