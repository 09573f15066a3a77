//! Holds what the probe found out about a machine.

use std::{collections::BTreeMap, path::Path};

use schedhost_core::Capacity;
use schedhost_protocol::gpu_claims::Gpu;

#[derive(Debug, Default)]
pub(crate) struct Facts {
    pub workdir: String,
    /// The folder on this machine that belongs to this scheduler's state folder alone.
    pub root: String,
    /// The cache folder. There is one for each user and machine, and all their schedulers share it.
    pub cache: String,
    /// The folder with schedhost's Python module.
    pub kit: String,
    /// The path of the agent's binary.
    pub agent: String,
    /// The FIFO to which a process writes to make the agent look at it at once.
    pub wake_fifo: String,
    pub capacity: Capacity,
    pub address: Option<String>,
    pub interface: Option<String>,
    /// The index of each usable device, by its UUID.
    pub uuids: BTreeMap<String, u32>,
    /// The login's ids, as `UID:GID`.
    pub user: String,
}

impl Facts {
    /// Returns the wake FIFO's folder. Containers mount this folder and not the FIFO, so that they
    /// still see the FIFO after it is recreated.
    pub fn wake_folder(&self) -> String {
        self.wake_fifo.rsplit_once('/').unwrap_or_default().0.to_owned()
    }

    pub fn agent_folder(&self) -> &Path {
        Path::new(&self.agent).parent().unwrap_or("/".as_ref())
    }

    /// Returns the part of a path that relocation replaces. That part has no special characters,
    /// and is the same whether or not a program has resolved the links that lead to the workdir.
    pub fn below_workdir<'a>(&self, path: &'a str) -> &'a str {
        path.strip_prefix(&self.workdir).unwrap_or(path)
    }

    /// Returns a device as a claim names it.
    pub fn gpu(&self, index: u32) -> Gpu {
        let uuid = self.uuids.iter().find(|(_, at)| **at == index).map(|(uuid, _)| uuid.clone());
        Gpu { index, uuid }
    }

    /// Returns CUDA's name for a device.
    pub fn device_id(&self, index: u32) -> String {
        let instance = self.uuids.iter().find(|(id, at)| **at == index && id.starts_with("MIG-"));
        instance.map_or_else(|| index.to_string(), |(uuid, _)| uuid.clone())
    }
}
