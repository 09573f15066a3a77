//! Loads a project: its config, its machines, and the rules for which files are not sent.

mod folder;
mod machines;
mod secrets;
mod settings;

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
pub use folder::Folder;
use indexmap::IndexMap;
use schedhost_api::{
    SessionCredentials,
    requests::{Batch, Uploads},
};
use schedhost_compat::labml;
use schedhost_daemon::{Address, admission::ExampleMachine};
use schedhost_fleet::{Access, MachineSpec};
use schedhost_provision::CredentialExposure;
use schedhost_snapshot::{IgnoreRules, Listing, Reserved};
use schedhost_spec::{
    config::{Config, Data, Job, Source},
    draft::{JobDefaults, JobRequest},
    inspect_files,
};
use secrets::Secrets;
pub use settings::ConfigFormat;
use settings::Settings;

pub struct Project {
    pub folder: PathBuf,
    pub address: Address,
    pub format: ConfigFormat,
    /// The config, apart from its machines, which have been checked and moved to `machines`.
    pub config: Config,
    pub source: Source,
    pub machines: IndexMap<String, MachineSpec>,
    job_defaults: JobDefaults,
    /// Lines of a `.gitignore`, for further files that are not sent.
    exclude: Vec<String>,
    secrets: Secrets,
}

impl Project {
    pub fn load(folder: &Folder) -> Result<Self> {
        ensure!(
            folder.0.to_str().is_some(),
            "the path {} is not UTF-8 text; rename that folder, or move the project",
            folder.0.display()
        );
        let address = folder.address()?;
        let folder = folder.0.clone();
        let Settings { format, mut config, source, job_defaults, exclude, passwords } =
            Settings::load(&folder)?;
        let mut machines = IndexMap::new();
        for (name, machine) in config.machines.drain(..) {
            let spec = machines::machine_spec(&name, machine, &source, &folder)?;
            machines.insert(name, spec);
        }
        let secrets = Secrets::new(folder.clone(), passwords);
        Ok(Self {
            folder,
            address,
            format,
            config,
            source,
            machines,
            job_defaults,
            exclude,
            secrets,
        })
    }

    /// Returns a job's keys together with all that drafting needs to know of this machine's files.
    pub fn job_request(&self, name: &str, job: &Job) -> JobRequest {
        JobRequest {
            name: name.to_owned(),
            variant: None,
            keys: job.clone(),
            defaults: self.job_defaults.clone(),
            files: inspect_files(job, &self.folder, |path| self.host_path(path)),
            mock: false,
        }
    }

    pub fn batch(&self, jobs: Vec<JobRequest>, uploads: Uploads) -> Batch {
        Batch { project: self.folder.clone(), jobs, machines: self.machine_names(), uploads }
    }

    pub fn machine_names(&self) -> Vec<String> {
        self.machines.keys().cloned().collect()
    }

    pub fn example_machines(&self) -> Vec<ExampleMachine> {
        let example = |(name, spec): (&String, &MachineSpec)| ExampleMachine {
            name: name.clone(),
            address: spec.address.clone(),
            cpus: spec.cpus,
        };
        self.machines.iter().map(example).collect()
    }

    /// Keeps a cloud's credential out of snapshots. The credential is known only once the cloud's
    /// adapter is open.
    pub fn protect_credential(&self, cloud: &str, exposure: CredentialExposure) {
        self.secrets.record_credential(cloud, exposure);
    }

    /// Fails if a data set holds a secret, because no file can be left out of a data set.
    pub fn refuse_secrets_in_data(
        &self,
        link: &Path,
        source: &Path,
        listing: &Listing,
    ) -> Result<()> {
        if let Some(file) = self.rules().find_secret_in_data(&self.folder, link, source, listing)? {
            bail!(
                "the data set {} would send {:?} ({}); move that file out of it, or to send it, {}",
                source.display(),
                file.path,
                file.rule,
                file.remedy()
            );
        }
        Ok(())
    }

    /// Returns the machines' passwords. The scheduler must be sent them, since they are never
    /// stored.
    pub fn session_credentials(&self) -> SessionCredentials {
        SessionCredentials {
            passwords: self.secrets.passwords().clone(),
            ..SessionCredentials::default()
        }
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
        let own_folders = [
            (self.address.path().to_owned(), Reserved::StateFolder),
            (self.folder.join(labml::FOLDER), Reserved::LabmlFolder),
        ];
        let paths = own_folders
            .into_iter()
            .chain(data.map(|path| (path, Reserved::DataSet)))
            .chain(workdirs.map(|path| (path, Reserved::Workdir)));
        let inside = paths.filter_map(|(path, kind)| {
            Some((path.strip_prefix(&self.folder).ok()?.to_owned(), kind))
        });
        // A home folder's dotfiles include keys, tokens and shell histories.
        let is_home = env::home_dir()
            .is_some_and(|home| home.canonicalize().is_ok_and(|home| home == self.folder));
        let dotfiles = is_home.then(|| "/.*".to_owned());
        let mut rules = IgnoreRules {
            exclude: inside.filter(|(path, _)| !path.as_os_str().is_empty()).collect(),
            patterns: self.exclude.iter().cloned().chain(dotfiles).collect(),
            tracked: crate::git::tracked_but_ignored(&self.folder),
            ..IgnoreRules::default()
        };
        self.secrets.add_to(&mut rules, &self.machines);
        rules
    }

    /// Resolves a config file's path on this machine, relative to the project or to `~`.
    pub fn host_path(&self, path: &Path) -> PathBuf {
        folder::host_path(&self.folder, path)
    }
}
