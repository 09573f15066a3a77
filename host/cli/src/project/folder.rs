//! Finds the project and its state folder.

use std::{
    env, fs,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use schedhost_api::{Projects, Scope, Selection};
use schedhost_compat::labml;
use schedhost_daemon::Address;
use schedhost_spec::config;

use crate::args::JobSelector;

/// A project's folder, whose files have not been read yet.
pub struct Folder(pub PathBuf);

impl Folder {
    /// Returns the folder given, or else the nearest project from here upwards, or else the current
    /// folder.
    pub fn locate(given: Option<&Path>) -> Result<Self> {
        let Some(given) = given else {
            let here = env::current_dir().context("cannot find the current folder")?;
            return Ok(Self::above(&here).unwrap_or(Self(here)));
        };
        let missing = || {
            let given = given.display();
            format!(
                "there is no project at {given}; `schedhost init {given}` makes one, and \
                 `run --job NAME` runs one job of this project"
            )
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

    /// Locates the folder for a command that manages jobs. Unlike [`Self::locate`], this also finds
    /// a folder further up that has no config, if jobs were run from it.
    pub fn locate_jobs(given: Option<&Path>) -> Result<Self> {
        let folder = Self::locate(given)?;
        let is_outside_project = given.is_none() && Self::above(&folder.0).is_none();
        let mut ancestors = folder.0.ancestors();
        let used =
            ancestors.find(|above| is_outside_project && has_state(above)).map(Path::to_owned);
        Ok(used.map_or(folder, Self))
    }

    pub fn above(start: &Path) -> Option<Self> {
        // A state folder further up does not make a project of all that lies beneath it.
        has_state(start)
            .then_some(start)
            .or_else(|| start.ancestors().find(|folder| is_configured(folder)))
            .map(|folder| Self(folder.to_owned()))
    }

    pub fn address(&self) -> Result<Address> {
        let named = env::var_os("SCHEDHOST_STATE_DIR").filter(|path| !path.is_empty());
        match named {
            Some(path) => Ok(Address::new(path::absolute(path)?)),
            None => Ok(Address::of_project(&self.0)),
        }
    }

    /// Selects jobs to look at. From a folder that is no project, every project's jobs are seen.
    pub fn select(&self, jobs: &JobSelector, scope: Scope) -> Selection {
        let mut selection = self.select_own(jobs, scope);
        if !jobs.all_projects && !is_configured(&self.0) {
            selection.projects = Projects::OnlyIfUsed(self.0.clone());
        }
        selection
    }

    /// Selects jobs to change. Another project's job must be asked for by id, or by a flag.
    pub fn select_own(&self, jobs: &JobSelector, scope: Scope) -> Selection {
        let projects =
            if jobs.all_projects { Projects::All } else { Projects::Only(self.0.clone()) };
        Selection { names: jobs.names.clone(), tags: jobs.tags.clone(), scope, projects }
    }
}

/// Resolves a config file's path on this machine, relative to the project's folder or to `~`.
pub(super) fn host_path(folder: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => folder.join(path),
    }
}

fn is_configured(folder: &Path) -> bool {
    folder.join(config::FILE).exists() || folder.join(labml::FOLDER).is_dir()
}

fn has_state(folder: &Path) -> bool {
    Address::of_project(folder).is_in_use()
}
