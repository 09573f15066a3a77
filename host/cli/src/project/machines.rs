//! Checks a `[machines.NAME]` table, and turns it into a machine's spec.

use std::path::Path;

use anyhow::{Result, bail};
use itertools::Itertools;
use schedhost_fleet::{Access, IgnoredGpuProcesses, MachineSpec};
use schedhost_runtime::MOCK_MACHINE;
use schedhost_spec::config::{Machine, Source, values::Memory};
use schedhost_ssh::Target;
use toml::Value;

use super::folder::host_path;

pub fn machine_spec(
    name: &str,
    machine: Machine,
    source: &Source,
    folder: &Path,
) -> Result<MachineSpec> {
    let error = |key: &str, message: &str| source.error(&["machines", name, key], message);
    let misnamed = |why| source.error(&["machines", name], why);
    if name == MOCK_MACHINE {
        bail!(misnamed("--mock uses this name; choose another"));
    } else if name.trim().is_empty() || name.contains(char::is_control) {
        bail!(misnamed("this is not a valid machine name; use a word, such as lab1"));
    }
    let login = [
        ("key", machine.key.is_some()),
        ("known_hosts", machine.known_hosts.is_some()),
        ("password_env", machine.password_env.is_some()),
    ];
    if let Some((key, _)) = login.into_iter().find(|&(_, is_given)| is_given && machine.local) {
        bail!(error(key, "this is for a machine with `ssh`; remove it, or `local`"));
    }
    let access = match (machine.local, machine.ssh) {
        (true, None) => Access::Local,
        (false, Some(destination)) => Access::Ssh(Target {
            destination,
            key: machine.key.map(|path| host_path(folder, &path)),
            known_hosts: machine.known_hosts.map(|path| host_path(folder, &path)),
        }),
        _ => bail!(error("ssh", "give either ssh = \"user@host\" or local = true")),
    };
    let devices = match (machine.gpus, machine.devices) {
        (_, Some(devices)) if !devices.iter().all_unique() => {
            bail!(error("devices", "a device is listed twice"))
        }
        (Some(count), Some(devices)) if usize::from(count) != devices.len() => {
            bail!(error("gpus", "this disagrees with `devices`; give only one of them"))
        }
        (count, devices) => devices.or(count.map(|count| (0..count.into()).collect())),
    };
    let workdir = match (machine.workdir, &access) {
        (Some(path), _) if path.is_empty() || path.contains(char::is_control) => {
            bail!(error("workdir", "this is not a valid path"))
        }
        (Some(path), Access::Local) => Some(host_path(folder, path.as_ref()).display().to_string()),
        (path, _) => path,
    };
    let ignored_gpu_processes = parse_ignored(machine.ignore_gpu_processes)
        .map_err(|why| error("ignore_gpu_processes", &why))?;
    let defaults = MachineSpec::new(access);
    Ok(MachineSpec {
        workdir: workdir.unwrap_or(defaults.workdir),
        cpus: machine.cpus.map(|cpus| cpus.thousandths()),
        memory_mib: machine.memory.map(|memory| memory.0),
        devices,
        address: machine.address,
        activate: machine.activate,
        agent: machine.agent,
        keep: machine.keep.unwrap_or(defaults.keep),
        lost_after: machine.lost_after.map_or(defaults.lost_after, |period| period.0),
        ignored_gpu_processes,
        ..defaults
    })
}

fn parse_ignored(value: Option<Value>) -> Result<IgnoredGpuProcesses, String> {
    let ignored = match value {
        None | Some(Value::Boolean(false)) => Some(IgnoredGpuProcesses::Helpers),
        Some(Value::Boolean(true)) => Some(IgnoredGpuProcesses::All),
        Some(names @ Value::Array(_)) => names.try_into().ok().map(IgnoredGpuProcesses::Named),
        Some(size) => size.try_into().ok().map(|Memory(mib)| IgnoredGpuProcesses::Below(mib)),
    };
    ignored.ok_or_else(|| {
        r#"give true, a size such as "2 GB", or a list of programs such as ["ollama"]"#.to_owned()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::documented;

    #[test]
    fn the_documented_defaults_are_the_real_ones() {
        let spec = |table| {
            let table = Machine { ssh: Some("lab".into()), ..table };
            machine_spec("lab", table, &Source::new(String::new(), ""), Path::new("/")).unwrap()
        };
        let documented: Machine = documented::defaults("Machine");
        assert!(documented.workdir.is_some());
        assert_eq!(spec(documented), spec(Machine::default()));
    }
}
