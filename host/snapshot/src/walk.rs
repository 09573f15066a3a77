//! Finding what a project would send, from names and metadata alone.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fs::{self, Metadata},
    path::{Path, PathBuf},
};

use bytesize::ByteSize;

use crate::{
    disk,
    error::{Context, Error},
    link,
    rules::{Filter, Rules},
};

const MAX_FILES: u64 = 200_000;
const MAX_BYTES: u64 = 20 << 30;

/// What a capture would send and leave out.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// The relative path and size of each file and link, sorted. A link's size is 0.
    pub files: Vec<(PathBuf, u64)>,
    /// A folder stands for everything beneath it.
    pub excluded: Vec<Excluded>,
    /// What may not arrive as the user expects.
    pub warnings: Vec<String>,
}

/// A path that is left out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Excluded {
    /// Relative to the project.
    pub path: PathBuf,
    /// Such as `.gitignore:3: /data` or `built in: .git`.
    pub rule: String,
}

/// Lists what [`Vault::capture`](crate::Vault::capture) would take, or refuses as it would beyond
/// 200,000 files or 20 GiB. Reads only ignore files, and writes nothing.
pub fn survey(project: &Path, rules: &Rules) -> Result<Survey, Error> {
    let Walk { found, excluded, warnings, .. } = Walk::new(project, rules)?;
    let files = found.iter().filter(|found| !found.metadata.is_dir());
    let files = files.map(|file| (file.path.clone(), file.size())).collect();
    Ok(Survey { files, excluded, warnings })
}

/// A file, folder or link that is sent.
pub struct Found {
    pub path: PathBuf,
    pub metadata: Metadata,
    pub link_target: Option<PathBuf>,
}

impl Found {
    fn size(&self) -> u64 {
        if self.metadata.is_file() { self.metadata.len() } else { 0 }
    }
}

#[derive(Default)]
pub struct Walk {
    /// Canonical.
    pub project: PathBuf,
    pub found: Vec<Found>,
    pub warnings: Vec<String>,
    excluded: Vec<Excluded>,
    files: u64,
    bytes: u64,
}

impl Walk {
    pub fn new(project: &Path, rules: &Rules) -> Result<Self, Error> {
        let project = project.canonicalize().cannot("open the project", project)?;
        let mut walk = Self { project, ..Self::default() };
        let filter = Filter::new(&walk.project, rules, &mut walk.warnings)?;
        walk.visit(Path::new(""), &filter)?;
        Ok(walk)
    }

    fn visit(&mut self, folder: &Path, outer: &Filter) -> Result<(), Error> {
        let location = self.project.join(folder);
        let filter = outer.enter(&location, &mut self.warnings)?;
        // Editors and builds delete files at any moment; one that has gone is simply not sent.
        for name in disk::names(&location).found().in_project(&location)?.unwrap_or_default() {
            let (path, source) = (folder.join(&name), location.join(&name));
            let Some(metadata) = fs::symlink_metadata(&source).found().in_project(&source)? else {
                continue;
            };
            if let Some(rule) = filter.excludes(&source, metadata.is_dir()) {
                self.excluded.push(Excluded { path, rule });
            } else if metadata.is_dir() {
                self.found.push(Found { path: path.clone(), metadata, link_target: None });
                self.visit(&path, &filter)?;
            } else if metadata.is_file() {
                self.admit(Found { path, metadata, link_target: None })?;
            } else if metadata.is_symlink() {
                let target = fs::read_link(&source).in_project(&source)?;
                let target = link::portable(&self.project, folder, &target).unwrap_or_else(|| {
                    self.warnings.push(format!(
                        "the link {path:?} points outside the project, so {target:?} is not sent; \
                         copy it in, or declare it with `data`"
                    ));
                    target
                });
                self.admit(Found { path, metadata, link_target: Some(target) })?;
            } else {
                self.warnings.push(format!("{path:?} is a socket, pipe or device and is not sent"));
            }
        }
        Ok(())
    }

    /// Takes a file or link, within the limits.
    fn admit(&mut self, file: Found) -> Result<(), Error> {
        self.files += 1;
        self.bytes = self.bytes.saturating_add(file.size());
        self.found.push(file);
        if self.files > MAX_FILES {
            Err(self.refusal(MAX_FILES, |_| 1, |count| format!("{count} files")))
        } else if self.bytes > MAX_BYTES {
            Err(self.refusal(MAX_BYTES, Found::size, |bytes| ByteSize(bytes).to_string()))
        } else {
            Ok(())
        }
    }

    /// Names the top-level entries that weigh most in what has been seen so far.
    fn refusal(&self, limit: u64, weigh: fn(&Found) -> u64, show: fn(u64) -> String) -> Error {
        let mut weights = BTreeMap::<_, u64>::new();
        for file in self.found.iter().filter(|found| !found.metadata.is_dir()) {
            let weight = weights.entry(file.path.iter().next().unwrap_or_default()).or_default();
            *weight = weight.saturating_add(weigh(file));
        }
        let mut weights = Vec::from_iter(weights);
        weights.sort_by_key(|&(_, weight)| Reverse(weight));
        let largest = weights.iter().take(3).filter(|&&(_, weight)| weight >= weights[0].1 / 100);
        let largest =
            largest.map(|&(name, weight)| format!("{name:?} (at least {})", show(weight)));
        Error::ProjectTooLarge { limit: show(limit), largest: Vec::from_iter(largest).join(", ") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_file_too_many_is_refused_by_folder() {
        let metadata = tempfile::tempfile().unwrap().metadata().unwrap();
        let file =
            |path: &str| Found { path: path.into(), metadata: metadata.clone(), link_target: None };
        let mut walk = Walk::default();
        walk.admit(file("train.py")).unwrap();
        for _ in 1..MAX_FILES {
            walk.admit(file("images/cat.png")).unwrap();
        }
        let refusal = walk.admit(file("images/dog.png")).unwrap_err().to_string();
        assert!(
            refusal.contains(r#"most of it in "images" (at least 200000 files);"#),
            "{refusal}"
        );
    }
}
