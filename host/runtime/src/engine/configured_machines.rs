//! Loads and saves the machines that are not rented, converting them to and from their records.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use schedhost_fleet::{Access, IgnoredGpuProcesses, MachineSpec};
use schedhost_ssh::Target;
use schedhost_store::{
    Store,
    settings::{self, MachineAccess, MachineOrigin},
};

#[derive(Clone, PartialEq)]
pub(super) struct ConfiguredMachine {
    pub spec: MachineSpec,
    pub origin: MachineOrigin,
}

pub(super) fn load(store: &Store) -> Result<BTreeMap<String, ConfiguredMachine>> {
    let mut machines = BTreeMap::new();
    for (name, record) in store.setting(settings::MACHINES)?.unwrap_or_default() {
        let spec = from_record(record.spec);
        machines.insert(name, ConfiguredMachine { spec, origin: record.origin });
    }
    Ok(machines)
}

pub(super) fn save(store: &Store, machines: &BTreeMap<String, ConfiguredMachine>) -> Result<()> {
    let mut records = BTreeMap::new();
    for (name, ConfiguredMachine { spec, origin }) in machines.clone() {
        records.insert(name, settings::Machine { spec: to_record(spec)?, origin });
    }
    Ok(store.put_setting(settings::MACHINES, &records)?)
}

fn to_record(spec: MachineSpec) -> Result<settings::MachineSpec> {
    let access = match spec.access {
        Access::Local => MachineAccess::Local,
        Access::Ssh(Target { destination, key, known_hosts }) => {
            MachineAccess::Ssh { destination, key, known_hosts }
        }
        Access::Rented(_) => bail!("a rented machine cannot be part of a project's config"),
    };
    let ignored_gpu_processes = match spec.ignored_gpu_processes {
        IgnoredGpuProcesses::Helpers => settings::IgnoredGpuProcesses::Helpers,
        IgnoredGpuProcesses::All => settings::IgnoredGpuProcesses::All,
        IgnoredGpuProcesses::Below(mib) => settings::IgnoredGpuProcesses::Below(mib),
        IgnoredGpuProcesses::Named(names) => settings::IgnoredGpuProcesses::Named(names),
    };
    Ok(settings::MachineSpec {
        access,
        workdir: spec.workdir,
        cpus: spec.cpus,
        memory_mib: spec.memory_mib,
        devices: spec.devices,
        address: spec.address,
        activate: spec.activate,
        agent: spec.agent,
        keep: spec.keep,
        lost_after: spec.lost_after,
        ignored_gpu_processes,
    })
}

fn from_record(record: settings::MachineSpec) -> MachineSpec {
    let access = match record.access {
        MachineAccess::Local => Access::Local,
        MachineAccess::Ssh { destination, key, known_hosts } => {
            Access::Ssh(Target { destination, key, known_hosts })
        }
    };
    let ignored_gpu_processes = match record.ignored_gpu_processes {
        settings::IgnoredGpuProcesses::Helpers => IgnoredGpuProcesses::Helpers,
        settings::IgnoredGpuProcesses::All => IgnoredGpuProcesses::All,
        settings::IgnoredGpuProcesses::Below(mib) => IgnoredGpuProcesses::Below(mib),
        settings::IgnoredGpuProcesses::Named(names) => IgnoredGpuProcesses::Named(names),
    };
    MachineSpec {
        access,
        workdir: record.workdir,
        cpus: record.cpus,
        memory_mib: record.memory_mib,
        devices: record.devices,
        address: record.address,
        activate: record.activate,
        agent: record.agent,
        keep: record.keep,
        lost_after: record.lost_after,
        // Only rented machines have a lease.
        lease: None,
        ignored_gpu_processes,
    }
}
