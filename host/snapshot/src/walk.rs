//! Walks a project to find the files that a capture would send.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fs::{self, Metadata},
    io,
    path::{Path, PathBuf},
};

use bytesize::ByteSize;

use crate::{
    cache::Cache,
    disk,
    error::{Context, Error},
    link,
    rules::{Excluded, Filter, IgnoreRules},
};

const MAX_FILES: u64 = 200_000;
const MAX_BYTES: u64 = 20 << 30;

/// The files that a capture would send, and the paths that it would leave out.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// The relative path and size of each file and link, sorted. A link's size is 0.
    pub files: Vec<(PathBuf, u64)>,
    /// The paths that are left out. A folder stands for everything beneath it.
    pub excluded: Vec<Excluded>,
    /// Warnings about files that may not arrive as the user expects.
    pub warnings: Vec<String>,
}

/// Lists what [`capture`](crate::capture) would upload. Like a capture, this
/// fails beyond 200,000 files or 20 GiB. It reads the same files as a capture would, to look for
/// secrets.
pub fn survey(project: &Path, rules: &IgnoreRules, last_capture: &[u8]) -> Result<Survey, Error> {
    Walk::new(project, rules)?.survey(rules, &Cache::decode(last_capture))
}

/// A file, folder or link that is sent, unless it turns out to contain a secret.
pub struct FoundEntry {
    pub path: PathBuf,
    pub metadata: Metadata,
    pub link_target: Option<PathBuf>,
    /// Whether the user wants the file sent even if it contains a secret.
    pub is_explicitly_included: bool,
}

impl FoundEntry {
    fn new(path: PathBuf, metadata: Metadata) -> Self {
        Self { path, metadata, link_target: None, is_explicitly_included: false }
    }

    fn size(&self) -> u64 {
        if self.metadata.is_file() { self.metadata.len() } else { 0 }
    }
}

/// The result of walking a project with its ignore rules, before any file is scanned for secrets.
#[derive(Default)]
pub struct Walk {
    /// The canonical path of the project.
    pub project: PathBuf,
    pub found: Vec<FoundEntry>,
    pub warnings: Vec<String>,
    pub excluded: Vec<Excluded>,
    files: u64,
    bytes: u64,
}

impl Walk {
    pub fn new(project: &Path, rules: &IgnoreRules) -> Result<Self, Error> {
        let project = project.canonicalize().cannot("open the project", project)?;
        let mut walk = Self { project, ..Self::default() };
        let filter = rules.filter(&walk.project, &mut walk.warnings)?;
        walk.visit(Path::new(""), &filter, rules)?;
        Ok(walk)
    }

    /// Scans the files for secrets, apart from those that `cache` knows to be free of them.
    fn survey(self, rules: &IgnoreRules, cache: &Cache) -> Result<Survey, Error> {
        let Self { project, found, warnings, mut excluded, .. } = self;
        let secrets = rules.secrets();
        let is_same_scan = cache.scan == secrets.fingerprint();
        let mut files = Vec::new();
        for file in found.into_iter().filter(|found| !found.metadata.is_dir()) {
            let cached = cache.files.get(file.path.as_os_str());
            let cached = cached.filter(|cached| cached.blob_if_unchanged(&file.metadata).is_some());
            let is_clean = is_same_scan && cached.is_some_and(|cached| cached.is_clean);
            let source = project.join(&file.path);
            if file.metadata.is_file()
                && !is_clean
                && !file.is_explicitly_included
                && let Some(reader) =
                    disk::open_project_file(&source).optional().in_project(&source)?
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

    fn visit(&mut self, folder: &Path, outer: &Filter, rules: &IgnoreRules) -> Result<(), Error> {
        let location = self.project.join(folder);
        let filter = outer.enter(&location, &mut self.warnings)?;
        // Editors and builds delete files at any moment. A file that has gone is simply not sent.
        for name in
            disk::sorted_names(&location).optional().in_project(&location)?.unwrap_or_default()
        {
            let path = folder.join(&name);
            let source = location.join(&name);
            let Some(metadata) = fs::symlink_metadata(&source).optional().in_project(&source)?
            else {
                continue;
            };
            if let Some(rule) = filter.excludes(&source, metadata.is_dir()) {
                self.excluded.push(Excluded { path, rule });
            } else if metadata.is_dir() {
                self.found.push(FoundEntry::new(path.clone(), metadata));
                self.visit(&path, &filter, rules)?;
            } else if metadata.is_file() {
                let is_explicitly_included = filter.is_explicitly_included(&source);
                match rules.secret_files.get(&path).filter(|_| !is_explicitly_included) {
                    Some(what) => self.excluded.push(Excluded::secret(path, what)),
                    None => self.add_file(FoundEntry {
                        is_explicitly_included,
                        ..FoundEntry::new(path, metadata)
                    })?,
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
                self.add_file(FoundEntry {
                    link_target: Some(target),
                    ..FoundEntry::new(path, metadata)
                })?;
            } else {
                self.warnings.push(format!("{path:?} is a socket, pipe or device and is not sent"));
            }
        }
        Ok(())
    }

    /// Adds a file or link, and fails if the project then exceeds a limit.
    fn add_file(&mut self, file: FoundEntry) -> Result<(), Error> {
        self.files += 1;
        self.bytes = self.bytes.saturating_add(file.size());
        self.found.push(file);
        if self.files > MAX_FILES {
            Err(self.too_large_error(MAX_FILES, |_| 1, |count| format!("{count} files")))
        } else if self.bytes > MAX_BYTES {
            Err(self
                .too_large_error(MAX_BYTES, FoundEntry::size, |bytes| ByteSize(bytes).to_string()))
        } else {
            Ok(())
        }
    }

    /// Builds the error for an exceeded limit. It names the largest top-level entries seen so far.
    fn too_large_error(
        &self,
        limit: u64,
        measure: fn(&FoundEntry) -> u64,
        show: fn(u64) -> String,
    ) -> Error {
        let mut totals = BTreeMap::<_, u64>::new();
        for file in self.found.iter().filter(|found| !found.metadata.is_dir()) {
            let total = totals.entry(file.path.iter().next().unwrap_or_default()).or_default();
            *total = total.saturating_add(measure(file));
        }
        let mut totals = Vec::from_iter(totals);
        totals.sort_by_key(|&(_, total)| Reverse(total));
        let largest = totals.iter().take(3).filter(|&&(_, total)| total >= totals[0].1 / 100);
        let largest = largest.map(|&(name, total)| format!("{name:?} (at least {})", show(total)));
        Error::ProjectTooLarge { limit: show(limit), largest: Vec::from_iter(largest).join(", ") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_files_is_an_error_that_names_the_largest_folder() {
        let metadata = tempfile::tempfile().unwrap().metadata().unwrap();
        let file = |path: &str| FoundEntry::new(path.into(), metadata.clone());
        let mut walk = Walk::default();
        walk.add_file(file("train.py")).unwrap();
        for _ in 1..MAX_FILES {
            walk.add_file(file("images/cat.png")).unwrap();
        }
        let message = walk.add_file(file("images/dog.png")).unwrap_err().to_string();
        assert!(
            message.contains(r#"most of it in "images" (at least 200000 files);"#),
            "{message}"
        );
    }
}
