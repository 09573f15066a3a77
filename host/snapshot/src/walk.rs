//! Finding what a project would send.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fs::{self, Metadata},
    io,
    path::{Path, PathBuf},
};

use bytesize::ByteSize;

pub use crate::rules::Excluded;
use crate::{
    cache::Cache,
    capture, disk,
    error::{Context, Error},
    link,
    rules::{Filter, Rules, Secrets},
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

/// Lists what [`BlobStore::capture`](crate::Vault::capture) would take, or refuses as it would beyond
/// 200,000 files or 20 GiB. It reads every file to look for secrets, and writes nothing.
pub fn survey(project: &Path, rules: &Rules) -> Result<Survey, Error> {
    Walk::new(project, rules)?.survey(rules, &Cache::default())
}

/// A file, folder or link that is sent, unless it turns out to hold a secret.
pub struct Found {
    pub path: PathBuf,
    pub metadata: Metadata,
    pub link_target: Option<PathBuf>,
    /// Whether the user wants it sent even if it does.
    pub is_asked_for: bool,
}

impl Found {
    fn new(path: PathBuf, metadata: Metadata) -> Self {
        Self { path, metadata, link_target: None, is_asked_for: false }
    }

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
    pub excluded: Vec<Excluded>,
    files: u64,
    bytes: u64,
}

impl Walk {
    pub fn new(project: &Path, rules: &Rules) -> Result<Self, Error> {
        let project = project.canonicalize().cannot("open the project", project)?;
        let mut walk = Self { project, ..Self::default() };
        let filter = Filter::new(&walk.project, rules, &mut walk.warnings)?;
        walk.visit(Path::new(""), &filter, rules)?;
        Ok(walk)
    }

    /// Reads only the files that `cache` does not know to be free of secrets.
    pub fn survey(self, rules: &Rules, cache: &Cache) -> Result<Survey, Error> {
        let Self { project, found, warnings, mut excluded, .. } = self;
        let secrets = Secrets::new(rules);
        let is_same_scan = cache.scan == secrets.fingerprint();
        let mut files = Vec::new();
        for file in found.into_iter().filter(|found| !found.metadata.is_dir()) {
            let seen = cache.files.get(file.path.as_os_str());
            let seen = seen.filter(|seen| seen.unchanged(&file.metadata).is_some());
            let is_clean = is_same_scan && seen.is_some_and(|seen| seen.is_clean);
            let source = project.join(&file.path);
            if file.metadata.is_file()
                && !is_clean
                && !file.is_asked_for
                && let Some(reader) = capture::open(&source).found().in_project(&source)?
            {
                let mut scan = secrets.scan(reader);
                io::copy(&mut scan, &mut io::sink()).in_project(&source)?;
                if let Some(what) = scan.finish() {
                    excluded.push(Excluded::secret(file.path, &what));
                    continue;
                }
            }
            files.push((file.path.clone(), file.size()));
        }
        excluded.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(Survey { files, excluded, warnings })
    }

    fn visit(&mut self, folder: &Path, outer: &Filter, rules: &Rules) -> Result<(), Error> {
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
                self.found.push(Found::new(path.clone(), metadata));
                self.visit(&path, &filter, rules)?;
            } else if metadata.is_file() {
                let is_asked_for = filter.is_asked_for(&source);
                match rules.secret_files.get(&path).filter(|_| !is_asked_for) {
                    Some(what) => self.excluded.push(Excluded::secret(path, what)),
                    None => self.admit(Found { is_asked_for, ..Found::new(path, metadata) })?,
                }
            } else if metadata.is_symlink() {
                let target = fs::read_link(&source).in_project(&source)?;
                let target = link::portable(&self.project, folder, &target).unwrap_or_else(|| {
                    self.warnings.push(format!(
                        "the link {path:?} points outside the project, so {target:?} is not sent; \
                         copy it in, or declare it with `data`"
                    ));
                    target
                });
                self.admit(Found { link_target: Some(target), ..Found::new(path, metadata) })?;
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
        let file = |path: &str| Found::new(path.into(), metadata.clone());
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
