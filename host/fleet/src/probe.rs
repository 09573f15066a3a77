//! Probes a machine for its CPUs, memory, GPUs and address.

pub(crate) mod gpu_users;
pub(crate) mod hardware;
mod mig;
mod nvidia_smi;

use std::net::IpAddr;

use itertools::Itertools;
use nvidia_smi::{GpuReport, parse_gpu};
use schedhost_core::{Capacity, Device, WHOLE, is_control};
use schedhost_protocol::machine::{MachineFacts, Probe};

use crate::{Error, MachineSpec, error::TryError, facts::Facts, kit, session::Session};

/// Facts go into records, tables and other machines' commands, so their count and size are capped.
const MAX_PATH_BYTES: usize = 4096;
const MAX_DEVICES: usize = 256;

/// Probes the machine and installs the kit. `owner_id` is the last part of `root`.
pub(crate) async fn probe(
    session: &Session,
    spec: &MachineSpec,
    owner_id: &str,
) -> Result<Facts, TryError> {
    let request = Probe { workdir: spec.workdir.clone(), owner_id: owner_id.to_owned() };
    let (machine, gpus) = tokio::try_join!(session.call(request), nvidia_smi::list_gpus(session))?;
    let facts = check(machine, gpus, spec, owner_id)?;
    Ok(Facts { kit: kit::install(session, &facts.cache).await?, ..facts })
}

fn check(
    machine: MachineFacts,
    report: GpuReport,
    spec: &MachineSpec,
    owner_id: &str,
) -> Result<Facts, Error> {
    let MachineFacts { workdir, cache_name, wake_fifo, agent, memory_mib, .. } = machine;
    let is_valid = |path: &&String| path.len() <= MAX_PATH_BYTES && !path.contains(is_control);
    if ![&workdir, &cache_name, &wake_fifo, &agent].iter().all(is_valid) {
        return Err(Error::invalid_reply("the machine named a folder that is not valid"));
    }
    let (table, listing, gpu_fault) = match report {
        GpuReport::NotInstalled => Default::default(),
        GpuReport::Failed(fault) => (String::new(), String::new(), Some(fault)),
        GpuReport::Listed { table, listing } => (table, listing, None),
    };
    let listing = listing.lines().filter(|line| line.len() <= MAX_PATH_BYTES).collect_vec();
    let split = |(uuid, gpu)| match mig::instances(&gpu, &listing) {
        instances if instances.is_empty() => vec![(uuid, gpu)],
        instances => instances,
    };
    let gpus = table
        .lines()
        .filter_map(|line| parse_gpu(line, memory_mib))
        .take(MAX_DEVICES)
        .flat_map(split);
    let gpus = gpus.filter(|(uuid, _)| !uuid.contains(is_control)).unique_by(|(_, gpu)| gpu.index);
    let gpus = gpus.take(MAX_DEVICES).collect_vec();
    let devices_at = |index: u32| {
        let is_at_index =
            move |gpu: &&Device| gpu.index == index || mig::gpu_of(gpu.index) == index;
        let found = gpus.iter().map(|(_, gpu)| gpu).filter(is_at_index).cloned();
        found.pad_using(1, move |_| Device { index, model: "unknown GPU".into(), memory_mib: 0 })
    };
    let devices = match &spec.devices {
        Some(indexes) => {
            indexes.iter().copied().flat_map(devices_at).unique_by(|gpu| gpu.index).collect()
        }
        None => (gpus.iter())
            .filter(|(uuid, gpu)| {
                machine
                    .visible_devices
                    .as_ref()
                    .is_none_or(|list| is_cuda_visible(list, uuid, mig::gpu_of(gpu.index)))
            })
            .map(|(_, gpu)| gpu.clone())
            .collect_vec(),
    };
    let is_usable = |gpu: &Device| devices.iter().any(|device| device.index == gpu.index);
    let uuids =
        gpus.iter().filter(|(_, gpu)| is_usable(gpu)).map(|(id, gpu)| (id.to_string(), gpu.index));

    let interfaces = machine.interfaces.iter().filter(|(name, _)| is_interface_name(name));
    let interfaces = interfaces.map(|(name, ip)| (name.as_str(), ip.to_string())).collect_vec();
    // The address that sshd saw is the machine's own, whatever jump host or NAT lay in between.
    // An agent with the scheduler's environment would report the user's own login instead.
    let seen = machine
        .ssh_connection
        .as_ref()
        .filter(|_| !spec.access.capabilities().shares_environment)
        .and_then(|c| c.split(' ').nth(2))
        .filter(|address| is_address(address));
    let outward = interfaces
        .iter()
        .map(|(_, ip)| ip.as_str())
        .find(|ip| ip.contains('.') && !ip.starts_with("127."));
    let address = spec.address.as_deref().or(seen).or(outward);
    let interface =
        interfaces.iter().find(|(_, ip)| Some(ip.as_str()) == address).map(|(name, _)| *name);

    Ok(Facts {
        root: format!("{workdir}/work/{owner_id}"),
        cache: format!("{workdir}/cache/{cache_name}"),
        workdir,
        agent,
        wake_fifo,
        kit: String::new(),
        uuids: uuids.collect(),
        user: format!("{}:{}", machine.user_id, machine.group_id),
        address: address.map(str::to_owned),
        interface: interface.map(str::to_owned),
        capacity: Capacity {
            cpus: spec.cpus.unwrap_or(machine.cpus.clamp(1, 1 << 20) * WHOLE),
            memory_mib: spec.memory_mib.unwrap_or(memory_mib),
            devices,
            gpu_fault,
        },
    })
}

/// Returns whether `CUDA_VISIBLE_DEVICES` lists a device, by its index or a prefix of its UUID.
fn is_cuda_visible(list: &str, uuid: &str, index: u32) -> bool {
    let matches_entry = |entry: &str| {
        let is_uuid = entry.starts_with("GPU-") || entry.starts_with("MIG-");
        entry.parse() == Ok(index) || (is_uuid && uuid.starts_with(entry))
    };
    list.split(',').map(str::trim).any(matches_entry)
}

/// Returns whether `text` is an IP address. An IPv6 address may name its interface after a `%`.
fn is_address(text: &str) -> bool {
    let (address, interface) = text.split_once('%').unwrap_or((text, ""));
    address.parse::<IpAddr>().is_ok() && is_interface_name(interface)
}

fn is_interface_name(text: &str) -> bool {
    text.len() <= 64 && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-@".contains(c))
}

#[cfg(test)]
mod tests {
    use schedhost_ssh::Target;
    use schedhost_test_support::fuzz::{self, assert_sanitized};

    use super::*;
    use crate::Access;

    const TABLE: &str = "0, GPU-aa11, 24564, NVIDIA GeForce RTX 4090\n\
        1, GPU-bb22, [N/A], NVIDIA GB10\n\
        NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n";

    fn machine(visible_devices: Option<&str>) -> MachineFacts {
        let interfaces = [("lo", "127.0.0.1"), ("eth0", "192.0.2.5"), ("eth1", "198.51.100.5")];
        MachineFacts {
            workdir: "/home/me/.schedhost".into(),
            cpus: 16,
            memory_mib: 2048,
            ssh_connection: Some("192.0.2.9 50000 198.51.100.5 22".into()),
            visible_devices: visible_devices.map(String::from),
            interfaces: interfaces.map(|(name, ip)| (name.into(), ip.parse().unwrap())).into(),
            ..MachineFacts::default()
        }
    }

    fn facts_of(spec: &MachineSpec, listing: &str, visible_devices: Option<&str>) -> Facts {
        let report = GpuReport::Listed { table: TABLE.into(), listing: listing.into() };
        check(machine(visible_devices), report, spec, "x").unwrap()
    }

    fn indexes(facts: &Facts) -> Vec<u32> {
        facts.capacity.devices.iter().map(|device| device.index).collect()
    }

    #[test]
    fn an_ssh_machine_is_known_by_the_address_that_its_sshd_saw() {
        let facts = facts_of(&MachineSpec::new(Access::Ssh(Target::default())), "", None);
        assert_eq!((facts.capacity.cpus, facts.capacity.memory_mib), (16_000, 2048));
        assert_eq!(indexes(&facts), [0, 1]);
        assert_eq!(facts.capacity.devices[0].memory_mib, 24564);
        assert_eq!(
            facts.address.zip(facts.interface),
            Some(("198.51.100.5".into(), "eth1".into()))
        );
    }

    #[test]
    fn fuzz_probes() {
        let listing = "GPU 1: GB10\n  MIG 1g.5gb+me   Device  1: (UUID: MIG-dd44)\n";
        let sample = (machine(Some("0,GPU-bb")), TABLE, listing);
        let spec = MachineSpec::new(Access::Ssh(Target::default()));
        fuzz::run(3000, &[schedhost_protocol::encode(&sample)], |bytes| {
            let Ok((machine, table, listing)) = schedhost_protocol::decode(bytes) else {
                return false;
            };
            let Ok(facts) = check(machine, GpuReport::Listed { table, listing }, &spec, "x") else {
                return false;
            };
            assert!(indexes(&facts).iter().all_unique() && indexes(&facts).len() <= MAX_DEVICES);
            assert_sanitized(&facts.capacity.to_string(), 1 << 20);
            let texts =
                [&facts.root, &facts.cache, &facts.user].into_iter().chain(facts.uuids.keys());
            texts.for_each(|text| assert_sanitized(text, 3 * MAX_PATH_BYTES));
            for text in facts.address.iter().chain(&facts.interface) {
                assert!(!text.contains(['$', '\'', '/', ',', '`']) && text.len() < 128, "{text}");
            }
            true
        });
    }

    #[test]
    fn mig_instances_take_the_place_of_their_gpu() {
        let listing = "GPU 0: NVIDIA GeForce RTX 4090 (UUID: GPU-aa11)\n\
            GPU 1: NVIDIA GB10 (UUID: GPU-bb22)\n  \
            MIG 4g.20gb     Device  0: (UUID: MIG-cc33)\n  \
            MIG 1g.5gb+me   Device  1: (UUID: MIG-dd44)\n";
        let facts = |devices, visible| {
            facts_of(&MachineSpec { devices, ..MachineSpec::new(Access::Local) }, listing, visible)
        };
        let all = facts(None, None);
        assert_eq!(indexes(&all), [0, 1010, 1011]);
        assert_eq!([0, 1011].map(|index| all.device_id(index)), ["0", "MIG-dd44"]);
        let last = &all.capacity.devices[2];
        assert_eq!((&*last.model, last.memory_mib), ("NVIDIA GB10 MIG 1g.5gb+me", 5000));
        assert_eq!(indexes(&facts(Some(vec![1, 1011]), None)), [1010, 1011]);
        assert_eq!(indexes(&facts(Some(vec![1011]), None)), [1011]);
        assert_eq!(indexes(&facts(None, Some("MIG-cc33"))), [1010]);
    }

    #[test]
    fn visible_devices_limit_the_probe_but_not_the_config() {
        let spec = MachineSpec::new(Access::Local);
        for (visible, expected) in
            [("1", vec![1]), ("GPU-aa", vec![0]), ("", vec![]), ("-1", vec![])]
        {
            let facts = facts_of(&spec, "", Some(visible));
            assert_eq!(indexes(&facts), expected, "{visible:?}");
        }
        let spec = MachineSpec { devices: Some(vec![0, 5]), ..spec };
        assert_eq!(indexes(&facts_of(&spec, "", Some("1"))), [0, 5]);
    }
}
