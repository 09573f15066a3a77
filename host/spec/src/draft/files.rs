//! Reads the keys about a job's files: packages, data, set-up, outputs and its checkpoint.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use itertools::Itertools;
use schedhost_core::{Checkpoint, DataSource, Environment, Limits, Setup};
use schedhost_fleet::command_line;

use super::{error::KeyProblem, request::FileFacts};
use crate::{
    config::{
        Command, Data, Job,
        values::{Memory, ProjectPath},
    },
    matrix::Point,
};

const DEFAULT_CHECKPOINT_EVERY: Duration = Duration::from_secs(10);

pub(super) struct FileKeys<'a> {
    pub job: &'a Job,
    pub facts: &'a FileFacts,
}

impl FileKeys<'_> {
    pub fn environment(&self) -> Result<Environment, KeyProblem> {
        Ok(match (&self.job.activate, &self.job.environment) {
            (Some(_), Some(_)) => {
                return Err(KeyProblem::new(
                    "environment",
                    "give either `activate` or `environment`",
                ));
            }
            (Some(command), None) => Environment::Activate(command.clone()),
            (None, Some(list)) if list.0 == Path::new("none") => Environment::None,
            (None, Some(list)) if self.facts.missing.contains(&list.0) => {
                return Err(KeyProblem::new(
                    "environment",
                    format!("the package list {} does not exist", list.0.display()),
                ));
            }
            (None, Some(list)) => Environment::File(list.0.clone()),
            (None, None) => Environment::Detect,
        })
    }

    pub fn data(&self) -> Result<BTreeMap<PathBuf, DataSource>, KeyProblem> {
        let job = self.job;
        let mut nested =
            job.data.keys().tuple_windows().filter(|(outer, inner)| inner.0.starts_with(&outer.0));
        if let Some((outer, inner)) = nested.next() {
            let outer = outer.0.display();
            let inner = inner.0.display();
            return Err(KeyProblem::new(
                "data",
                format!("{inner} lies within {outer}; give each data set a path of its own"),
            ));
        }
        if job.data.keys().any(|path| path.0 == Path::new(".")) {
            return Err(KeyProblem::new(
                "data",
                "a data set needs a path below the project's folder",
            ));
        }
        job.data.iter().map(|(path, data)| Ok((path.0.clone(), self.source(data)?))).collect()
    }

    fn source(&self, data: &Data) -> Result<DataSource, KeyProblem> {
        Ok(match data {
            Data::Fetch(command) => DataSource::Fetch(command.clone()),
            Data::OnMachine(path) => DataSource::OnMachine(path.clone()),
            Data::Path(path) => {
                let absolute = match self.facts.data_paths.get(path) {
                    Some(found) => found.clone(),
                    None => Ok(path.clone()),
                };
                let unreadable = |why: &str| {
                    KeyProblem::new("data", format!("cannot read {}: {why}", path.display()))
                };
                match absolute {
                    Ok(absolute) if absolute.is_absolute() => DataSource::Path(absolute),
                    Ok(_) => return Err(unreadable("give an absolute path")),
                    Err(why) => return Err(unreadable(&why)),
                }
            }
        })
    }

    pub fn limits(&self) -> Result<Limits, KeyProblem> {
        let bytes = |key, size: Option<Memory>, default| match size {
            Some(Memory(0)) => Err(KeyProblem::new(key, "the minimum is \"1 MiB\"")),
            size => Ok(size.map_or(default, |Memory(mib)| mib << 20)),
        };
        let default = Limits::default();
        Ok(Limits {
            log_bytes: bytes("max_log", self.job.max_log, default.log_bytes)?,
            download_bytes: bytes("max_download", self.job.max_download, default.download_bytes)?,
        })
    }

    pub fn setup(&self) -> Result<Option<Setup>, KeyProblem> {
        let inputs = self.job.setup_inputs.0.iter().map(|path| path.0.clone()).collect_vec();
        let command = match &self.job.setup {
            Some(Command::Argv(argv)) => command_line(argv),
            Some(Command::Shell(line)) => line.clone(),
            None if inputs.is_empty() => return Ok(None),
            None => {
                let problem = "`setup_inputs` has no effect without `setup`; give that too";
                return Err(KeyProblem::new("setup_inputs", problem));
            }
        };
        Ok(Some(Setup { command, inputs }))
    }

    /// Returns the output paths before a sweep's values are filled in.
    pub fn listed_outputs(&self) -> impl Iterator<Item = &Path> {
        self.job.outputs.iter().flat_map(|paths| &paths.0).map(|path| path.0.as_path()).unique()
    }

    pub fn outputs(&self, point: &Point) -> Result<Vec<PathBuf>, KeyProblem> {
        self.listed_outputs().map(|path| self.filled("outputs", path, point)).collect()
    }

    /// Fills a sweep's values into a path, and fails if they lead it out of the project.
    fn filled(&self, key: &str, path: &Path, point: &Point) -> Result<PathBuf, KeyProblem> {
        let filled = point.fill(&path.to_string_lossy()).parse();
        filled.map(|ProjectPath(path)| path).map_err(|why| KeyProblem::new(key, why))
    }

    pub fn checkpoint(&self, point: &Point) -> Result<Option<Checkpoint>, KeyProblem> {
        let job = self.job;
        let Some(ProjectPath(path)) = &job.checkpoint else {
            let key = match job.checkpoint_every {
                _ if !job.resume_args.0.is_empty() => "resume_args",
                Some(_) => "checkpoint_every",
                None => return Ok(None),
            };
            let remedy = "name the folder that the job saves to in `checkpoint`";
            return Err(KeyProblem::new(
                key,
                format!("`{key}` has no effect without a checkpoint; {remedy}"),
            ));
        };
        let path = self.filled("checkpoint", path, point)?;
        let overlaps = |data: &ProjectPath| data.0.starts_with(&path) || path.starts_with(&data.0);
        if path == Path::new(".") || job.data.keys().any(overlaps) {
            return Err(KeyProblem::new(
                "checkpoint",
                "a checkpoint needs a path of its own, below the project's folder \
                 and apart from `data`",
            ));
        }
        let every = job.checkpoint_every.map_or(DEFAULT_CHECKPOINT_EVERY, |period| period.0);
        if every < Duration::from_millis(100) {
            return Err(KeyProblem::new("checkpoint_every", "the minimum is \"100ms\""));
        }
        Ok(Some(Checkpoint { path, every }))
    }
}
