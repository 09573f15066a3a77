//! Fitting members on machines.

use crate::{Device, Machine, Needs};

impl Machine {
    /// The devices for one more member with these needs, if there is room for it. Shares go to
    /// the fullest devices, so that whole ones stay free.
    pub fn fit(&self, needs: &Needs) -> Option<Vec<u32>> {
        if self.free_cpus < needs.cpus || self.free_memory_mib < needs.memory_mib {
            return None;
        }
        let mut devices: Vec<_> = self.devices.iter().filter(|device| device.fits(needs)).collect();
        devices.sort_by_key(|device| device.free);
        Some(devices.get(..needs.gpus as usize)?.iter().map(|device| device.index).collect())
    }

    /// Takes a member's needs from what is free.
    pub fn claim(&mut self, needs: &Needs, devices: &[u32]) {
        self.free_cpus = self.free_cpus.saturating_sub(needs.cpus);
        self.free_memory_mib = self.free_memory_mib.saturating_sub(needs.memory_mib);
        for device in self.devices.iter_mut().filter(|device| devices.contains(&device.index)) {
            device.free = device.free.saturating_sub(needs.gpu_share);
        }
    }
}

impl Device {
    /// Whether it is of the right model and size, and has enough free.
    pub fn fits(&self, needs: &Needs) -> bool {
        self.free >= needs.gpu_share
            && self.memory_mib >= needs.vram_mib
            && needs.gpu_models.as_ref().is_none_or(|models| models.contains(&self.model))
    }
}
