//! Reads a project's own machines from `[machines.NAME]` or from labml's files.

use std::env;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use schedhost_compat::labml;
use schedhost_fleet::{Access, IgnoredGpuProcesses, MachineSpec};
use schedhost_runtime::protocol::MOCK_MACHINE;
use schedhost_ssh::Target;
use toml::Value;

use super::{LABML, Project};
use crate::config::{self, values::Memory};

impl Project {
    pub(super) fn add_machine(&mut self, name: String, machine: config::Machine) -> Result<()> {
        let error =
            |key: &str, message: &str| self.source.error(&["machines", &name, key], message);
        let misnamed = |why| self.source.error(&["machines", &name], why);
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
                key: machine.key.map(|path| self.host_path(&path)),
                known_hosts: machine.known_hosts.map(|path| self.host_path(&path)),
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
            (Some(path), Access::Local) => {
                Some(self.host_path(path.as_ref()).display().to_string())
            }
            (path, _) => path,
        };
        let ignored_gpu_processes = parse_ignored(machine.ignore_gpu_processes)
            .map_err(|why| error("ignore_gpu_processes", &why))?;
        let defaults = MachineSpec::new(access);
        let spec = MachineSpec {
            workdir: workdir.unwrap_or(defaults.workdir),
            cpus: machine.cpus.map(|cpus| cpus.thousandths()),
            memory_mib: machine.memory.map(|memory| memory.0),
            devices,
            address: machine.address,
            activate: machine.activate,
            keep: machine.keep.unwrap_or(defaults.keep),
            lost_after: machine.lost_after.map_or(defaults.lost_after, |period| period.0),
            ignored_gpu_processes,
            ..defaults
        };
        let password = machine.password_env.and_then(|variable| env::var(variable.0).ok());
        self.passwords.extend(password.map(|password| (name.clone(), password)));
        self.machines.insert(name, spec);
        Ok(())
    }

    pub(super) fn add_labml(&mut self, labml: labml::Project) -> Result<()> {
        ensure!(
            !labml.servers.is_empty(),
            "{LABML}/configs.yaml lists no servers; add one under `servers`"
        );
        for labml::Server { name, hostname, username, private_key, password, port } in labml.servers
        {
            let destination = match port {
                Some(port) if hostname.contains(':') => format!("{username}@[{hostname}]:{port}"),
                Some(port) => format!("{username}@{hostname}:{port}"),
                None => format!("{username}@{hostname}"),
            };
            let target = Target {
                destination,
                key: private_key.map(|key| self.host_path(&key)),
                known_hosts: None,
            };
            self.passwords.extend(password.map(|password| (name.clone(), password)));
            self.machines.insert(name, MachineSpec::new(Access::Ssh(target)));
        }
        self.labml = Some(labml.exclude);
        Ok(())
    }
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
