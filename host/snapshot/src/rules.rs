//! Decides which paths of a project are left out, and by which rule.

mod data_sets;
mod excluded;
mod filter;
mod private_keys;
mod secrets;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

pub use excluded::{Excluded, Reserved};
pub use filter::Filter;
pub use secrets::Secrets;

use crate::{error::Error, listing::Listing};

/// The rules for what to leave out of a project, in addition to its ignore files.
///
/// The first of these to mention a path decides: `exclude`; `.schedhostignore` files, deepest
/// first; the names `.git` and `.schedhost`; `patterns`; git's ignore files; and last the rules
/// against `__pycache__`, virtual environments and folders that hold a `CACHEDIR.TAG`.
///
/// A file that passes those is still left out if it holds a private key or a credential, unless a
/// `!` line of a `.schedhostignore` gives its name in full.
#[derive(Clone, Default)]
pub struct IgnoreRules {
    /// Relative paths that are left out entirely, each with the kind of path that it is.
    pub exclude: Vec<(PathBuf, Reserved)>,
    /// Further patterns, read as a `.gitignore` at the top of the project.
    pub patterns: Vec<String>,
    /// Relative paths that git tracks although its ignore files match them, as after `git add -f`.
    pub tracked: BTreeSet<PathBuf>,
    /// Files that are secret whatever they contain, by relative path. Each has a description that
    /// completes the message "it holds ...".
    pub secret_files: BTreeMap<PathBuf, String>,
    /// Texts that no file may contain, each with a description like those of `secret_files`.
    pub credentials: BTreeMap<String, String>,
    /// Variables to which no file may assign something that looks like a key.
    pub credential_variables: BTreeSet<String>,
}

impl IgnoreRules {
    /// Finds a secret file in the data set at `source` that `.schedhostignore` does not ask for.
    /// The returned path is the one at which a job would see the file, beneath `link`.
    pub fn find_secret_in_data(
        &self,
        project: &Path,
        link: &Path,
        source: &Path,
        listing: &Listing,
    ) -> Result<Option<Excluded>, Error> {
        let mut warnings = Vec::new();
        let filter = self.filter(project, &mut warnings)?.enter(project, &mut warnings)?;
        let is_allowed = |path: &Path| filter.is_explicitly_included(&project.join(path));
        data_sets::find_secret(&self.secrets(), link, source, listing, is_allowed)
    }

    /// Builds a filter from the rules that apply to `project` from outside its folder.
    pub(crate) fn filter(
        &self,
        project: &Path,
        warnings: &mut Vec<String>,
    ) -> Result<Filter, Error> {
        Filter::new(project, &self.exclude, &self.tracked, &self.patterns, warnings)
    }

    pub(crate) fn secrets(&self) -> Secrets<'_> {
        Secrets::new(&self.credentials, &self.credential_variables)
    }
}
