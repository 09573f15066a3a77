//! Loads a project: its config, its machines, and the rules for which files are not sent.

mod folder;
mod machines;
mod secrets;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    env,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
pub use folder::Folder;
use indexmap::IndexMap;
use schedhost_compat::labml;
use schedhost_fleet::{Access, MachineSpec};
use schedhost_provision::CredentialExposure;
use schedhost_runtime::{StateFolder, protocol::SessionCredentials};
use schedhost_snapshot::IgnoreRules;

use crate::config::{self, Config, Data, Source};

pub const LABML: &str = ".remote";

pub struct Project {
    pub folder: PathBuf,
    pub state: StateFolder,
    pub config: Config,
    pub source: Source,
    pub machines: IndexMap<String, MachineSpec>,
    passwords: BTreeMap<String, String>,
    /// The credentials of the clouds whose adapters are open, by cloud.
    credentials: RefCell<BTreeMap<String, CredentialExposure>>,
    /// The exclude patterns of a labml_remote project. This is `None` for any other project.
    pub labml: Option<Vec<String>>,
}

impl Project {
    pub fn load(folder: &Folder) -> Result<Self> {
        ensure!(
            folder.0.to_str().is_some(),
            "the path {} is not UTF-8 text; rename that folder, or move the project",
            folder.0.display()
        );
        let mut project = Self {
            folder: folder.0.clone(),
            state: folder.state()?,
            config: Config::default(),
            source: Source::default(),
            machines: IndexMap::new(),
            passwords: BTreeMap::new(),
            credentials: RefCell::default(),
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

    /// Returns the machines' passwords. The scheduler must be sent them, since they are never
    /// stored.
    pub fn session_credentials(&self) -> SessionCredentials {
        SessionCredentials { passwords: self.passwords.clone(), ..SessionCredentials::default() }
    }

    /// Returns the rules for what stays out of snapshots, beyond the ignore files. The data sets of
    /// all jobs are excluded, so that the jobs share one snapshot.
    pub fn rules(&self) -> IgnoreRules {
        let data = self.config.jobs.values().chain([&self.config.replay]).flat_map(|job| &job.data);
        let data = data.flat_map(|(link, source)| {
            let source =
                if let Data::Path(path) = source { Some(self.host_path(path)) } else { None };
            [self.folder.join(&link.0)].into_iter().chain(source)
        });
        let workdirs = self.machines.values().filter(|machine| machine.access == Access::Local);
        let workdirs = workdirs.map(|machine| PathBuf::from(&machine.workdir));
        let paths =
            data.chain(workdirs).chain([self.state.path().to_owned(), self.folder.join(LABML)]);
        let inside =
            paths.filter_map(|path| Some(path.strip_prefix(&self.folder).ok()?.to_owned()));
        // A home folder's dotfiles include keys, tokens and shell histories.
        let is_home = env::home_dir()
            .is_some_and(|home| home.canonicalize().is_ok_and(|home| home == self.folder));
        let dotfiles = is_home.then(|| "/.*".to_owned());
        let mut rules = IgnoreRules {
            exclude: inside.filter(|path| !path.as_os_str().is_empty()).collect(),
            patterns: self.labml.iter().flatten().cloned().chain(dotfiles).collect(),
            tracked: crate::git::tracked_but_ignored(&self.folder),
            ..IgnoreRules::default()
        };
        self.add_secrets(&mut rules);
        rules
    }

    /// Resolves a config file's path on this machine, relative to the project or to `~`.
    pub fn host_path(&self, path: &Path) -> PathBuf {
        match (path.strip_prefix("~"), env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => self.folder.join(path),
        }
    }
}
