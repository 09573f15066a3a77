//! Fitting members on machines.

use crate::{Device, Machine, Needs};

/// One CPU or one device, in thousandths.
pub const WHOLE: u32 = 1000;

impl Machine {
    /// Returns the devices for one more member with these needs, or `None` if it does not fit.
    /// Shares go to the fullest devices, so that whole ones stay free.
    pub fn fit(&self, needs: &Needs) -> Option<Vec<u32>> {
        if !self.has_cpus_and_memory(needs) {
            return None;
        }
        // Whole devices are all as good as each other, so the first will do.
        let enough = if needs.gpu_share < WHOLE { usize::MAX } else { needs.gpus as usize };
        let suitable = self.devices.iter().filter(|device| device.fits(needs)).take(enough);
        let mut devices: Vec<_> = suitable.collect();
        devices.sort_by_key(|device| device.free);
        Some(devices.get(..needs.gpus as usize)?.iter().map(|device| device.index).collect())
    }

    /// Returns whether a member with these needs fits on exactly these devices.
    pub fn has_room(&self, needs: &Needs, devices: &[u32]) -> bool {
        let is_free = |&index| self.position(index).is_some_and(|at| self.devices[at].fits(needs));
        self.has_cpus_and_memory(needs) && devices.iter().all(is_free)
    }

    /// Subtracts a member's needs from the free resources.
    pub fn claim(&mut self, needs: &Needs, devices: &[u32]) {
        self.free_cpus = self.free_cpus.saturating_sub(needs.cpus);
        self.free_memory_mib = self.free_memory_mib.saturating_sub(needs.memory_mib);
        self.adjust(devices, |free| free.saturating_sub(needs.gpu_share));
    }

    /// Adds a member's needs back to the free resources.
    pub fn release(&mut self, needs: &Needs, devices: &[u32]) {
        self.free_cpus = self.cpus.min(self.free_cpus + needs.cpus);
        self.free_memory_mib = self.memory_mib.min(self.free_memory_mib + needs.memory_mib);
        self.adjust(devices, |free| WHOLE.min(free + needs.gpu_share));
    }

    fn has_cpus_and_memory(&self, needs: &Needs) -> bool {
        self.free_cpus >= needs.cpus && self.free_memory_mib >= needs.memory_mib
    }

    fn adjust(&mut self, devices: &[u32], change: impl Fn(u32) -> u32) {
        for &index in devices {
            if let Some(at) = self.position(index) {
                self.devices[at].free = change(self.devices[at].free);
            }
        }
    }

    fn position(&self, index: u32) -> Option<usize> {
        match self.devices.get(index as usize) {
            Some(device) if device.index == index => Some(index as usize),
            _ => self.devices.iter().position(|device| device.index == index),
        }
    }
}

impl Device {
    /// Returns the device's number within its GPU, if it is a MIG instance. The host gives instance
    /// `I` of GPU `G` the index `1000 + 10 * G + I`.
    pub fn mig_instance(&self) -> Option<u32> {
        self.model.contains(" MIG ").then_some(self.index % 10)
    }

    /// Returns whether the device has the right model, enough memory and a large enough free share.
    pub fn fits(&self, needs: &Needs) -> bool {
        self.free >= needs.gpu_share
            && self.memory_mib >= needs.vram_mib
            && needs.gpu_models.as_ref().is_none_or(|models| models.contains(&self.model))
    }
}
