//! Finding the project, and reading its fleet from schedhost.toml or from labml's files.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    env, fs,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use itertools::Itertools;
use schedhost_compat::labml;
use schedhost_fleet::{Access, MachineSpec};
use schedhost_runtime::{
    StateFolder,
    protocol::{MOCK_MACHINE, Memory},
};
use schedhost_snapshot::Rules;
use schedhost_ssh::Target;

use crate::config::{self, Config, Data, Source};

const STATE: &str = ".schedhost";
pub const LABML: &str = ".remote";

/// A project's folder, whose files have not been read yet.
pub struct Folder(pub PathBuf);

impl Folder {
    /// The folder given, or else the nearest project from here upwards, or else this folder.
    pub fn locate(given: Option<&Path>) -> Result<Self> {
        let Some(given) = given else {
            let here = env::current_dir().context("cannot find the current folder")?;
            return Ok(Self::above(&here).unwrap_or(Self(here)));
        };
        let missing = || {
            format!("there is no project at {0}; `schedhost init {0}` makes one", given.display())
        };
        let mut path = fs::canonicalize(given).with_context(missing)?;
        if given.ends_with(config::FILE) {
            path = fs::canonicalize(path::absolute(given)?.with_file_name(""))?;
        }
        ensure!(
            path.is_dir(),
            "{} is a file, not a project's folder; \
             run a job module with --script, and a command after --",
            given.display()
        );
        Ok(Self(path))
    }

    /// The same for looking after jobs, which may have been run from a plain folder further up.
    pub fn locate_jobs(given: Option<&Path>) -> Result<Self> {
        let folder = Self::locate(given)?;
        let is_loose = given.is_none() && Self::above(&folder.0).is_none();
        let used =
            folder.0.ancestors().find(|above| is_loose && has_state(above)).map(Path::to_owned);
        Ok(used.map_or(folder, Self))
    }

    pub fn above(start: &Path) -> Option<Self> {
        let is_configured =
            |folder: &&Path| folder.join(config::FILE).exists() || folder.join(LABML).is_dir();
        // A state folder further up does not make a project of all that lies beneath it.
        has_state(start)
            .then_some(start)
            .or_else(|| start.ancestors().find(is_configured))
            .map(|folder| Self(folder.to_owned()))
    }

    pub fn state(&self) -> Result<StateFolder> {
        let named = env::var_os("SCHEDHOST_STATE_DIR").filter(|path| !path.is_empty());
        Ok(StateFolder::new(named.map_or(Ok(self.0.join(STATE)), path::absolute)?))
    }
}

fn has_state(folder: &Path) -> bool {
    StateFolder::new(folder.join(STATE)).is_in_use()
}

pub struct Project {
    pub folder: PathBuf,
    pub state: StateFolder,
    pub config: Config,
    pub source: Source,
    pub machines: IndexMap<String, MachineSpec>,
    passwords: BTreeMap<String, String>,
    /// Files with cloud credentials, which are known only once the adapters are open.
    hidden: RefCell<Vec<PathBuf>>,
    /// Set if the project is labml_remote's: its exclude patterns.
    pub labml: Option<Vec<String>>,
}

impl Project {
    pub fn load(folder: &Folder) -> Result<Self> {
        let mut project = Self {
            folder: folder.0.clone(),
            state: folder.state()?,
            config: Config::default(),
            source: Source::default(),
            machines: IndexMap::new(),
            passwords: BTreeMap::new(),
            hidden: RefCell::default(),
            labml: None,
        };
        let file = folder.0.join(config::FILE);
        if file.symlink_metadata().is_ok() {
            let here = env::current_dir().unwrap_or_default();
            project.source = Source::read(file.strip_prefix(here).unwrap_or(&file))?;
            project.config = project.source.parse()?;
            for (name, machine) in std::mem::take(&mut project.config.machines) {
                project.add_machine(name, machine)?;
            }
        } else if let Some(labml) = labml::load(&folder.0)? {
            project.add_labml(labml)?;
        }
        Ok(project)
    }

    /// What the scheduler must be told, since it is never stored.
    pub fn memory(&self) -> Memory {
        Memory { passwords: self.passwords.clone(), ..Memory::default() }
    }

    /// Keeps these files out of snapshots, should they lie in the project.
    pub fn hide(&self, files: impl IntoIterator<Item = PathBuf>) {
        self.hidden.borrow_mut().extend(files.into_iter().flat_map(fs::canonicalize));
    }

    /// What stays out of snapshots, beyond the ignore files. All jobs' data sets do, so that they
    /// share one snapshot.
    pub fn rules(&self) -> Rules {
        let data = self.config.jobs.values().chain([&self.config.replay]).flat_map(|job| &job.data);
        let data = data.flat_map(|(link, source)| {
            let source =
                if let Data::Path(path) = source { Some(self.host_path(path)) } else { None };
            [self.folder.join(&link.0)].into_iter().chain(source)
        });
        let workdirs = self.machines.values().filter(|machine| machine.access == Access::Local);
        let workdirs = workdirs.map(|machine| PathBuf::from(&machine.workdir));
        let paths = data
            .chain(workdirs)
            .chain(self.hidden.borrow().clone())
            .chain([self.state.path().to_owned(), self.folder.join(LABML)]);
        let inside =
            paths.filter_map(|path| Some(path.strip_prefix(&self.folder).ok()?.to_owned()));
        // Keys, tokens and histories lie among a home folder's dotfiles.
        let is_home = env::home_dir()
            .is_some_and(|home| home.canonicalize().is_ok_and(|home| home == self.folder));
        let dotfiles = is_home.then(|| "/.*".to_owned());
        Rules {
            exclude: inside.filter(|path| !path.as_os_str().is_empty()).collect(),
            patterns: self.labml.iter().flatten().cloned().chain(dotfiles).collect(),
        }
    }

    /// A path on this machine as a config file gives it: from the project, or from `~`.
    pub fn host_path(&self, path: &Path) -> PathBuf {
        match (path.strip_prefix("~"), env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => self.folder.join(path),
        }
    }

    fn add_machine(&mut self, name: String, machine: config::Machine) -> Result<()> {
        let error =
            |key: &str, message: &str| self.source.error(&["machines", &name, key], message);
        let access = match (machine.local, machine.ssh) {
            _ if name == MOCK_MACHINE => bail!(
                self.source.error(&["machines", &name], "--mock has this name; choose another")
            ),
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
                bail!(error("workdir", "this is no path"))
            }
            (Some(path), Access::Local) => {
                Some(self.host_path(path.as_ref()).display().to_string())
            }
            (path, _) => path,
        };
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
            ..defaults
        };
        let password = machine.password_env.and_then(|variable| env::var(variable.0).ok());
        self.passwords.extend(password.map(|password| (name.clone(), password)));
        self.machines.insert(name, spec);
        Ok(())
    }

    fn add_labml(&mut self, labml: labml::Project) -> Result<()> {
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
