//! Probes a machine for its CPUs, memory, GPUs and address.

pub(crate) mod gpu_users;
pub(crate) mod hardware;
mod mig;

use std::net::IpAddr;

use itertools::Itertools;
use schedhost_core::{Capacity, Device, WHOLE, is_control};

use crate::{
    Error, MachineSpec,
    error::{TryError, sanitize},
    facts::Facts,
    kit,
    quote::sh,
    session::{Lane, Session},
};

/// Facts go into records, tables and other machines' commands, so their count and size are capped.
const MAX_FACTS: usize = 10_000;
const MAX_FACT_BYTES: usize = 4096;
const MAX_DEVICES: usize = 256;

const LIST_GPUS: &str = include_str!("../sh/gpus.sh");

/// Probes the machine and installs the helper scripts. `owner_id` is the last part of `root`.
pub(crate) async fn probe(
    session: &Session,
    spec: &MachineSpec,
    owner_id: &str,
) -> Result<Facts, TryError> {
    let script = sh!("workdir={} owner_id={}\n", spec.workdir, owner_id)
        + include_str!("../sh/probe.sh")
        + LIST_GPUS;
    let facts =
        parse(&String::from_utf8_lossy(&session.run(Lane::Quick, &script).await?), spec, owner_id)?;
    Ok(Facts { kit: kit::install(session, &facts.cache).await?, ..facts })
}

fn parse(output: &str, spec: &MachineSpec, owner_id: &str) -> Result<Facts, Error> {
    let lines = output.lines().filter(|line| line.len() <= MAX_FACT_BYTES).take(MAX_FACTS);
    let facts = lines.filter_map(|line| line.split_once(' ')).into_group_map();
    let all = |name| facts.get(name).into_iter().flatten().copied();
    let one = |name| all(name).next().filter(|fact| !fact.contains(is_control));
    let number = |name| one(name).and_then(|text| text.trim().parse::<u64>().ok()).unwrap_or(0);
    let workdir = one("workdir")
        .ok_or_else(|| Error::invalid_reply("the machine did not report its hardware"))?;

    let listing = all("listed").collect_vec();
    let split = |(uuid, gpu)| match mig::instances(&gpu, &listing) {
        instances if instances.is_empty() => vec![(uuid, gpu)],
        instances => instances,
    };
    let memory_mib = number("memory_kib") / 1024;
    let gpus =
        all("gpu").filter_map(|line| parse_gpu(line, memory_mib)).take(MAX_DEVICES).flat_map(split);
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
                one("visible")
                    .is_none_or(|list| is_cuda_visible(list, uuid, mig::gpu_of(gpu.index)))
            })
            .map(|(_, gpu)| gpu.clone())
            .collect_vec(),
    };
    let is_usable = |gpu: &Device| devices.iter().any(|device| device.index == gpu.index);
    let uuids =
        gpus.iter().filter(|(_, gpu)| is_usable(gpu)).map(|(id, gpu)| (id.to_string(), gpu.index));

    let interfaces = all("address").filter_map(parse_interface).collect_vec();
    // The address that sshd saw is the machine's own, whatever jump host or NAT lay in between.
    // A shell with the scheduler's environment would report the user's own login instead.
    let seen = one("connection")
        .filter(|_| !spec.access.capabilities().shares_environment)
        .and_then(|c| c.split(' ').nth(2))
        .filter(|address| is_address(address));
    let outward =
        interfaces.iter().map(|(_, ip)| *ip).find(|ip| ip.contains('.') && !ip.starts_with("127."));
    let address = spec.address.as_deref().or(seen).or(outward);
    let interface = interfaces.iter().find(|(_, ip)| Some(*ip) == address).map(|(name, _)| *name);

    Ok(Facts {
        workdir: workdir.to_owned(),
        root: format!("{workdir}/work/{owner_id}"),
        cache: format!("{workdir}/cache/{}", one("cache").unwrap_or("host")),
        kit: String::new(),
        uuids: uuids.collect(),
        user: one("user").filter(|user| is_user(user)).unwrap_or_default().to_owned(),
        address: address.map(str::to_owned),
        interface: interface.map(str::to_owned),
        capacity: Capacity {
            cpus: spec.cpus.unwrap_or(number("cpus").clamp(1, 1 << 20) as u32 * WHOLE),
            memory_mib: spec.memory_mib.unwrap_or(memory_mib),
            devices,
            gpu_fault: all("gpu_fault")
                .next()
                .map(|fault| format!("nvidia-smi failed: {}", sanitize(fault.as_bytes()))),
        },
    })
}

/// Parses `0, GPU-1a2b, 24564, NVIDIA GeForce RTX 4090`.
fn parse_gpu(line: &str, machine_memory_mib: u64) -> Option<(&str, Device)> {
    let (index, uuid, memory, model) = line.splitn(4, ',').map(str::trim).collect_tuple()?;
    let index = index.parse().ok()?;
    let memory_mib = match memory.trim_matches(['[', ']']) {
        // A GPU with unified memory, such as a GB10 or a Jetson, has none but the machine's.
        "N/A" | "Not Supported" => machine_memory_mib,
        amount => amount.parse().unwrap_or(0),
    };
    Some((uuid, Device { index, model: sanitize(model.as_bytes()), memory_mib }))
}

/// Returns whether `CUDA_VISIBLE_DEVICES` lists a device, by its index or a prefix of its UUID.
fn is_cuda_visible(list: &str, uuid: &str, index: u32) -> bool {
    let matches_entry = |entry: &str| {
        let is_uuid = entry.starts_with("GPU-") || entry.starts_with("MIG-");
        entry.parse() == Ok(index) || (is_uuid && uuid.starts_with(entry))
    };
    list.split(',').map(str::trim).any(matches_entry)
}

/// Parses `2: eth0    inet 10.0.0.5/24 brd ...`.
fn parse_interface(line: &str) -> Option<(&str, &str)> {
    let (_, name, _, network) = line.split_whitespace().next_tuple()?;
    let address = network.split('/').next()?;
    (is_address(address) && is_interface_name(name)).then_some((name, address))
}

/// Returns whether `text` is an IP address. An IPv6 address may name its interface after a `%`.
fn is_address(text: &str) -> bool {
    let (address, interface) = text.split_once('%').unwrap_or((text, ""));
    address.parse::<IpAddr>().is_ok() && is_interface_name(interface)
}

fn is_interface_name(text: &str) -> bool {
    text.len() <= 64 && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-@".contains(c))
}

fn is_user(text: &str) -> bool {
    text.split_once(':')
        .is_some_and(|(user, group)| [user, group].iter().all(|id| id.parse::<u32>().is_ok()))
}

#[cfg(test)]
mod tests {
    use schedhost_ssh::Target;
    use schedhost_test_support::fuzz::{self, assert_sanitized};

    use super::*;
    use crate::Access;

    const OUTPUT: &str = "workdir /home/me/.schedhost\ncache lab\ncpus 16\nmemory_kib 2097152\n\
        connection 192.0.2.9 50000 198.51.100.5 22\n\
        address 1: lo    inet 127.0.0.1/8 scope host lo\n\
        address 2: eth0    inet 192.0.2.5/24 brd 192.0.2.255 scope global eth0\n\
        address 3: eth1    inet 198.51.100.5/24 scope global eth1\n\
        gpu 0, GPU-aa11, 24564, NVIDIA GeForce RTX 4090\n\
        gpu 1, GPU-bb22, [N/A], NVIDIA GB10\n\
        gpu NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n";

    fn indexes(facts: &Facts) -> Vec<u32> {
        facts.capacity.devices.iter().map(|device| device.index).collect()
    }

    #[test]
    fn an_ssh_machine_is_known_by_the_address_that_its_sshd_saw() {
        let facts = parse(OUTPUT, &MachineSpec::new(Access::Ssh(Target::default())), "x").unwrap();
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
        let more = "user 0:0\nvisible 0,GPU-bb\ngpu_fault broken\nlisted GPU 1: GB10\n\
                    listed   MIG 1g.5gb+me   Device  1: (UUID: MIG-dd44)\n";
        let spec = MachineSpec::new(Access::Ssh(Target::default()));
        fuzz::run(3000, &[OUTPUT.to_owned() + more], |output| {
            let Ok(facts) = parse(&String::from_utf8_lossy(output), &spec, "x") else {
                return false;
            };
            assert!(indexes(&facts).iter().all_unique() && indexes(&facts).len() <= MAX_DEVICES);
            assert_sanitized(&facts.capacity.to_string(), 1 << 20);
            let texts =
                [&facts.root, &facts.cache, &facts.user].into_iter().chain(facts.uuids.keys());
            texts.for_each(|text| assert_sanitized(text, 3 * MAX_FACT_BYTES));
            for text in facts.address.iter().chain(&facts.interface) {
                assert!(!text.contains(['$', '\'', '/', ',', '`']) && text.len() < 128, "{text}");
            }
            true
        });
    }

    #[test]
    fn mig_instances_take_the_place_of_their_gpu() {
        let output = OUTPUT.to_owned()
            + "listed GPU 0: NVIDIA GeForce RTX 4090 (UUID: GPU-aa11)\n\
               listed GPU 1: NVIDIA GB10 (UUID: GPU-bb22)\n\
               listed   MIG 4g.20gb     Device  0: (UUID: MIG-cc33)\n\
               listed   MIG 1g.5gb+me   Device  1: (UUID: MIG-dd44)\n";
        let facts = |devices, visible: &str| {
            let spec = MachineSpec { devices, ..MachineSpec::new(Access::Local) };
            parse(&(output.clone() + visible), &spec, "x").unwrap()
        };
        let all = facts(None, "");
        assert_eq!(indexes(&all), [0, 1010, 1011]);
        assert_eq!([0, 1011].map(|index| all.device_id(index)), ["0", "MIG-dd44"]);
        let last = &all.capacity.devices[2];
        assert_eq!((&*last.model, last.memory_mib), ("NVIDIA GB10 MIG 1g.5gb+me", 5000));
        assert_eq!(indexes(&facts(Some(vec![1, 1011]), "")), [1010, 1011]);
        assert_eq!(indexes(&facts(Some(vec![1011]), "")), [1011]);
        assert_eq!(indexes(&facts(None, "visible MIG-cc33")), [1010]);
    }

    #[test]
    fn visible_devices_limit_the_probe_but_not_the_config() {
        let spec = MachineSpec::new(Access::Local);
        for (visible, expected) in
            [("1", vec![1]), ("GPU-aa", vec![0]), ("", vec![]), ("-1", vec![])]
        {
            let facts = parse(&format!("{OUTPUT}visible {visible}\n"), &spec, "x").unwrap();
            assert_eq!(indexes(&facts), expected, "{visible:?}");
        }
        let spec = MachineSpec { devices: Some(vec![0, 5]), ..spec };
        assert_eq!(indexes(&parse(&format!("{OUTPUT}visible 1\n"), &spec, "x").unwrap()), [0, 5]);
    }
}
