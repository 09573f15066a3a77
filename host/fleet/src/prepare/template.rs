//! Describes the cached folders that a member's folder is copied from.
//!
//! A copy has `project`, `env` if packages are installed, and `data/N` for each cached data set.

use schedhost_protocol::files::{DataCopy, Relocation, TemplateCopy};

use super::data_set::{DataSet, Location};
use crate::facts::Facts;

#[derive(Clone)]
pub(super) struct Template {
    /// The folder that holds `project`.
    pub folder: String,
    /// Whether commands have run in that folder, which then also holds `env` and `data`.
    pub is_build: bool,
    /// The cache folder that holds the installed `env`.
    pub environment: Option<String>,
    pub data: Vec<DataSet>,
    /// The cache folders of the mirror and of the build.
    sources: Vec<String>,
}

impl Template {
    pub fn of_mirror(mirror: &str) -> Self {
        Self {
            folder: format!("{mirror}/template"),
            is_build: false,
            environment: None,
            data: Vec::new(),
            sources: vec![mirror.to_owned()],
        }
    }

    /// Returns the template that results from running commands in `copy`, which is a copy of this
    /// template within the cache folder `cache`.
    pub fn built_in(mut self, cache: String, copy: String) -> Self {
        self.sources.push(cache);
        Self { folder: copy, is_build: true, ..self }
    }

    /// Returns the cache folders that must stay for as long as a copy is in use.
    pub fn caches(&self) -> impl Iterator<Item = &str> {
        let data = self.data.iter().filter_map(DataSet::cache);
        self.sources.iter().chain(&self.environment).map(String::as_str).chain(data)
    }

    /// Works like [`copy`](Self::copy), but takes the mirror's spare copy if there is one.
    pub fn copy_for_member(&self, facts: &Facts, to: &str, snapshot: &str) -> TemplateCopy {
        let spare =
            (!self.is_build).then(|| format!("{}/spare-{snapshot}", self.sources[0]).into());
        TemplateCopy { spare, ..self.copy(facts, to, snapshot) }
    }

    /// Describes a copy of the template, which must hold this snapshot, in the folder `to`.
    pub fn copy(&self, facts: &Facts, to: &str, snapshot: &str) -> TemplateCopy {
        // This is the folder whose own path may appear in what gets copied.
        let original = if self.is_build { Some(&self.folder) } else { self.environment.as_ref() };
        let relocation = original.map(|original| {
            let part = if self.is_build { "" } else { "/env" };
            let [old, new] = [original, to].map(|it| format!("{}{part}", facts.below_workdir(it)));
            Relocation { original: original.into(), old, new }
        });
        let environment =
            self.environment.as_ref().and(original).map(|it| format!("{it}/env").into());
        let link = |data: &DataSet| {
            let own = || format!("{to}/{}", data.copy_path());
            ((&data.path).into(), data.external_path().map_or_else(own, String::from).into())
        };
        TemplateCopy {
            template: (&self.folder).into(),
            snapshot: snapshot.to_owned(),
            to: to.into(),
            spare: None,
            environment,
            data: self.data.iter().filter_map(|data| self.data_copy(data)).collect(),
            // A build has its links already, or whatever `setup` put in their place.
            links: self.data.iter().filter(|_| !self.is_build).map(link).collect(),
            relocation,
        }
    }

    fn data_copy(&self, data: &DataSet) -> Option<DataCopy> {
        let Location::Cached { folder, is_shared } = &data.location else { return None };
        let (cache, path) = if self.is_build {
            (self.folder.clone(), data.copy_path())
        } else {
            (folder.clone(), "data".into())
        };
        Some(DataCopy { index: data.index, cache, path, is_shared: *is_shared })
    }
}
