//! Reads the keys about a job's files: packages, data, set-up, outputs and its checkpoint.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, bail};
use itertools::Itertools;
use schedhost_core::{Checkpoint, DataSource, Environment, Limits, Setup};
use schedhost_fleet::command_line;

use super::Drafter;
use crate::{
    config::{
        Data,
        values::{Command, Memory, ProjectPath},
    },
    matrix::Point,
};

const DEFAULT_CHECKPOINT_EVERY: Duration = Duration::from_secs(10);

impl Drafter<'_> {
    pub(super) fn environment(&self) -> Result<Environment> {
        Ok(match (&self.job.activate, &self.job.environment) {
            (Some(_), Some(_)) => {
                bail!(self.error("environment", "give either `activate` or `environment`"))
            }
            (Some(command), None) => Environment::Activate(command.clone()),
            (None, Some(list)) if list.0 == Path::new("none") => Environment::None,
            (None, Some(list)) if !self.project.folder.join(&list.0).is_file() => {
                bail!(self.error(
                    "environment",
                    format!("the package list {} does not exist", list.0.display())
                ))
            }
            (None, Some(list)) => Environment::File(list.0.clone()),
            (None, None) => Environment::Detect,
        })
    }

    pub(super) fn data(&self) -> Result<BTreeMap<PathBuf, DataSource>> {
        let job = self.job;
        let mut nested =
            job.data.keys().tuple_windows().filter(|(outer, inner)| inner.0.starts_with(&outer.0));
        if let Some((outer, inner)) = nested.next() {
            let outer = outer.0.display();
            let inner = inner.0.display();
            bail!(self.error(
                "data",
                format!("{inner} lies within {outer}; give each data set a path of its own")
            ));
        }
        if job.data.keys().any(|path| path.0 == Path::new(".")) {
            bail!(self.error("data", "a data set needs a path below the project's folder"));
        }
        job.data.iter().map(|(path, data)| Ok((path.0.clone(), self.source(data)?))).collect()
    }

    fn source(&self, data: &Data) -> Result<DataSource> {
        Ok(match data {
            Data::Fetch(command) => DataSource::Fetch(command.clone()),
            Data::OnMachine(path) => DataSource::OnMachine(path.clone()),
            Data::Path(path) => {
                DataSource::Path(self.project.host_path(path).canonicalize().map_err(|error| {
                    self.error("data", format!("cannot read {}: {error}", path.display()))
                })?)
            }
        })
    }

    pub(super) fn limits(&self) -> Result<Limits> {
        let bytes = |key, size: Option<Memory>, default| match size {
            Some(Memory(0)) => Err(self.error(key, "the minimum is \"1 MiB\"")),
            size => Ok(size.map_or(default, |Memory(mib)| mib << 20)),
        };
        let default = Limits::default();
        Ok(Limits {
            log_bytes: bytes("max_log", self.job.max_log, default.log_bytes)?,
            download_bytes: bytes("max_download", self.job.max_download, default.download_bytes)?,
        })
    }

    pub(super) fn setup(&self) -> Result<Option<Setup>> {
        let inputs = self.job.setup_inputs.0.iter().map(|path| path.0.clone()).collect_vec();
        let command = match &self.job.setup {
            Some(Command::Argv(argv)) => command_line(argv),
            Some(Command::Shell(line)) => line.clone(),
            None if inputs.is_empty() => return Ok(None),
            None => {
                let problem = "`setup_inputs` has no effect without `setup`; give that too";
                bail!(self.error("setup_inputs", problem))
            }
        };
        Ok(Some(Setup { command, inputs }))
    }

    /// Returns the output paths before a sweep's values are filled in.
    pub(super) fn listed_outputs(&self) -> impl Iterator<Item = &Path> {
        self.job.outputs.iter().flat_map(|paths| &paths.0).map(|path| path.0.as_path()).unique()
    }

    pub(super) fn outputs(&self, point: &Point) -> Result<Vec<PathBuf>> {
        self.listed_outputs().map(|path| self.filled("outputs", path, point)).collect()
    }

    /// Fills a sweep's values into a path, and fails if they lead it out of the project.
    fn filled(&self, key: &str, path: &Path, point: &Point) -> Result<PathBuf> {
        let filled = point.fill(&path.to_string_lossy()).parse();
        filled.map(|ProjectPath(path)| path).map_err(|why| self.error(key, why))
    }

    pub(super) fn checkpoint(&self, point: &Point) -> Result<Option<Checkpoint>> {
        let job = self.job;
        let Some(ProjectPath(path)) = &job.checkpoint else {
            let key = match job.checkpoint_every {
                _ if !job.resume_args.0.is_empty() => "resume_args",
                Some(_) => "checkpoint_every",
                None => return Ok(None),
            };
            let remedy = "name the folder that the job saves to in `checkpoint`";
            bail!(self.error(key, format!("`{key}` has no effect without a checkpoint; {remedy}")))
        };
        let path = self.filled("checkpoint", path, point)?;
        let overlaps = |data: &ProjectPath| data.0.starts_with(&path) || path.starts_with(&data.0);
        if path == Path::new(".") || job.data.keys().any(overlaps) {
            bail!(self.error(
                "checkpoint",
                "a checkpoint needs a path of its own, below the project's folder \
                 and apart from `data`"
            ));
        }
        let every = job.checkpoint_every.map_or(DEFAULT_CHECKPOINT_EVERY, |period| period.0);
        if every < Duration::from_millis(100) {
            bail!(self.error("checkpoint_every", "the minimum is \"100ms\""));
        }
        Ok(Some(Checkpoint { path, every }))
    }
}
