//! Compares what a rented machine has with what its offer promised.
//!
//! A false alarm destroys a machine that has been paid for. So each comparison allows for the ways
//! in which honest machines differ from their offers, and a fact that is unknown is no defect.

pub(crate) mod model_names;

use self::model_names::is_other_model;
use crate::{Device, Offer, counted};

/// ECC and the driver reserve up to an eighth of a GPU's nominal memory.
const MIN_SHARE_OF_GPU_MEMORY: f64 = 0.85;
/// A file system is smaller than its disk, which also holds boot partitions and perhaps swap.
const MIN_SHARE_OF_DISK: f64 = 0.75;

/// The hardware that a machine reports.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hardware {
    /// A GPU whose memory could not be read has 0 MiB.
    pub gpus: Vec<Device>,
    /// Why the driver cannot be used.
    pub driver_fault: Option<String>,
    /// The highest CUDA version that the driver runs.
    pub cuda: Option<f64>,
    /// The size of the file system in which jobs run.
    pub disk_bytes: Option<u64>,
}

/// A way in which a machine falls short of its offer.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Defect {
    #[error("{0}")]
    Driver(String),
    #[error("its driver runs CUDA {found:.1}, not {expected:.1} or later")]
    OldDriver { found: f64, expected: f64 },
    #[error("it has {}, not {offered}", counted(*.found, "GPU"))]
    GpuCount { found: usize, offered: usize },
    #[error("its GPU is {found}, not {offered}")]
    GpuModel { found: String, offered: String },
    #[error("its GPU has {found} MiB of memory, not {offered} MiB")]
    GpuMemory { found: u64, offered: u64 },
    #[error("its disk holds {found_gb:.0} GB, not {offered_gb} GB")]
    Disk { found_gb: f64, offered_gb: u64 },
}

impl Defect {
    /// Returns whether the defect may go away on a machine that has just booted. Drivers take time
    /// to load, and file systems take time to grow.
    pub fn may_clear(&self) -> bool {
        matches!(self, Self::Driver(_) | Self::GpuCount { .. } | Self::Disk { .. })
    }
}

impl Hardware {
    /// Checks that the driver works, and that it runs CUDA `min_cuda` if that is given.
    pub fn check_driver(&self, offer: &Offer, min_cuda: Option<f64>) -> Result<(), Defect> {
        if !offer.has_nvidia_gpus() {
            return Ok(());
        }
        if let Some(fault) = &self.driver_fault {
            return Err(Defect::Driver(fault.clone()));
        }
        match self.cuda.zip(min_cuda) {
            // Providers send versions as floats, so 12.8 may arrive as 12.8000002.
            Some((found, expected)) if found < expected - 0.001 => {
                Err(Defect::OldDriver { found, expected })
            }
            _ => Ok(()),
        }
    }

    /// Checks the number, model and memory of the GPUs. A container may see more than it rented.
    pub fn check_gpus(&self, offer: &Offer) -> Result<(), Defect> {
        if !offer.has_nvidia_gpus() {
            return Ok(());
        }
        let offered = offer.gpus as usize;
        if self.gpus.len() < offered {
            return Err(Defect::GpuCount { found: self.gpus.len(), offered });
        }
        let extra = self.gpus.len() - offered;
        let mut defects = self.gpus.iter().filter_map(|gpu| check_gpu(gpu, offer).err());
        defects.nth(extra).map_or(Ok(()), Err)
    }

    /// Checks the size of the disk. A free machine is not checked, because it is a container that
    /// shares the user's own disk, and no other offer would have more.
    pub fn check_disk(&self, offer: &Offer) -> Result<(), Defect> {
        let Some(bytes) = self.disk_bytes.filter(|_| offer.price > 0.0) else { return Ok(()) };
        let found_gb = bytes as f64 / 1e9;
        if found_gb < offer.disk_gb as f64 * MIN_SHARE_OF_DISK {
            return Err(Defect::Disk { found_gb, offered_gb: offer.disk_gb });
        }
        Ok(())
    }
}

fn check_gpu(gpu: &Device, offer: &Offer) -> Result<(), Defect> {
    if is_other_model(&gpu.model, &offer.gpu_model) {
        let offered = offer.gpu_model.clone();
        return Err(Defect::GpuModel { found: gpu.model.clone(), offered });
    }
    let min_memory = offer.vram_mib as f64 * MIN_SHARE_OF_GPU_MEMORY;
    if gpu.memory_mib > 0 && (gpu.memory_mib as f64) < min_memory {
        return Err(Defect::GpuMemory { found: gpu.memory_mib, offered: offer.vram_mib });
    }
    Ok(())
}
