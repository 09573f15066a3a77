//! Describes the outputs of earlier jobs that a member starts with.

use std::{
    collections::{BTreeSet, HashSet},
    fs,
    path::{Path, PathBuf},
};

use itertools::Itertools;
use schedhost_snapshot::Snapshot;

use super::key::input_identity;

#[derive(Default)]
pub struct Inputs {
    pub files: Vec<InputFile>,
    /// Paths that several jobs wrote. The project's own file there must not be taken for a result.
    pub contested: Vec<PathBuf>,
    /// The earlier jobs' listed outputs and checkpoints.
    pub declared: Vec<PathBuf>,
}

pub struct InputFile {
    /// A file or a link on the host.
    pub source: PathBuf,
    /// The paths in the project that the file is copied to.
    pub paths: Vec<PathBuf>,
}

impl Inputs {
    pub(super) fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().flat_map(|file| &file.paths).chain(&self.contested)
    }

    /// Returns a text that changes when any of the files does.
    pub(super) fn fingerprint(&self) -> String {
        let stamp = |InputFile { source, paths }: &InputFile| {
            let modified = fs::symlink_metadata(source).and_then(|file| file.modified()).ok();
            input_identity(source, modified, paths)
        };
        self.files.iter().map(stamp).join("\n")
    }

    /// Returns the project's leftovers from an older run: within a declared output, each file or
    /// folder whose path differs from an input's only in its numbers. A job that looks for the
    /// highest step would otherwise take an old `step-900` over the new `step-100`.
    pub(super) fn leftovers<'a>(&self, snapshot: &'a Snapshot) -> BTreeSet<&'a Path> {
        let without_numbers = |path: &Path| {
            let path = path.to_string_lossy();
            path.chars()
                .map(|c| if c.is_ascii_digit() { '0' } else { c })
                .dedup()
                .collect::<String>()
        };
        let is_within_output = |path: &&Path| {
            self.declared.iter().any(|output| path.starts_with(output) && path != output)
        };
        let written: HashSet<_> =
            self.paths().flat_map(|path| path.ancestors()).filter(is_within_output).collect();
        let patterns: HashSet<_> = written.iter().map(|path| without_numbers(path)).collect();
        let own = snapshot.files().flat_map(Path::ancestors).filter(is_within_output);
        own.filter(|path| !written.contains(path) && patterns.contains(&without_numbers(path)))
            .collect()
    }
}
