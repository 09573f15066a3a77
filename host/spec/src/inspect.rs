//! Looks for the files that a job's keys name. This is the only part of the crate that reads a
//! disk, and only a client calls it.

use std::path::{Path, PathBuf};

use crate::{
    config::{Command, Data, Job},
    draft::FileFacts,
};

/// `locate` turns a data set's `path`, which may be relative or begin with `~`, into a full path.
pub fn inspect_files(job: &Job, folder: &Path, locate: impl Fn(&Path) -> PathBuf) -> FileFacts {
    let mut facts = FileFacts::default();
    for path in job.script.iter().chain(&job.environment) {
        if !folder.join(&path.0).is_file() {
            facts.missing.insert(path.0.clone());
        }
    }
    let role_commands = job.roles.values().flat_map(|role| &role.command);
    for command in job.command.iter().chain(role_commands) {
        if let Command::Argv(argv) = command
            && let Some(program) = argv.first()
            && program.contains(' ')
            && !folder.join(program).exists()
        {
            facts.missing.insert(program.into());
        }
    }
    for data in job.data.values() {
        if let Data::Path(path) = data {
            let absolute = locate(path).canonicalize().map_err(|error| error.to_string());
            facts.data_paths.insert(path.clone(), absolute);
        }
    }
    facts
}
