//! Describes the cached folders that a member's folder is copied from.
//!
//! A copy has `project`, `env` if packages are installed, and `data/N` for each cached data set.

use super::data_set::{DataSet, Location};
use crate::{facts::Facts, quote::sh};

pub(super) const COPY_FUNCTIONS: &str = include_str!("../../sh/copies.sh");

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

    /// Returns shell text that copies the template into the folder `to`. Given a snapshot's id in
    /// `spare_of`, the text takes the mirror's spare copy of that snapshot if there is one.
    pub fn copy_script(&self, facts: &Facts, to: &str, spare_of: Option<&str>) -> String {
        let mut script = String::new();
        if self.is_build || self.environment.is_some() || !self.data.is_empty() {
            script += COPY_FUNCTIONS;
        }
        if self.is_build {
            script += &sh!("mkdir -p {}; copy_tree {}/project {}/project\n", to, self.folder, to);
        } else {
            if let Some(id) = spare_of {
                script += &sh!(
                    r#"spare={}/spare-{}; to={}
                    {{ [ -d "$spare" ] && mkdir -p "$to" && mv "$spare" "$to/project"; }} 2>/dev/null || "#,
                    self.sources[0],
                    id,
                    to
                );
            }
            script += &sh!("copy_tree {}/. {}\n", self.folder, to);
        }
        script += &sh!("cd {}\n", to);

        // This is the folder whose own path may appear in what gets copied.
        let original = if self.is_build { Some(&self.folder) } else { self.environment.as_ref() };
        if let Some(original) = original.filter(|_| self.environment.is_some()) {
            script += &sh!("link_tree {}/env env\n", original);
        }
        for data in &self.data {
            script += &self.copy_data_script(data, to);
        }
        if let Some(original) = original {
            let (old, new) = if self.is_build {
                (original.clone(), to.to_owned())
            } else {
                (format!("{original}/env"), format!("{to}/env"))
            };
            let [old, new] = [&old, &new].map(|path| facts.below_workdir(path));
            script += &sh!("relocate {} {} {}\n", original, old, new);
        }
        script
    }

    fn copy_data_script(&self, data: &DataSet, to: &str) -> String {
        let (mut script, target) = match &data.location {
            Location::External(path) => (String::new(), path.clone()),
            Location::Cached { folder, is_shared } => {
                let own = data.copy_path();
                let (cache, path) =
                    if self.is_build { (&self.folder, own.as_str()) } else { (folder, "data") };
                let copy = if *is_shared { "link_tree" } else { "copy_tree" };
                let mut script = sh!("mkdir -p data; {} {}/{} {}\n", copy, cache, path, own);
                if *is_shared {
                    script += &sh!(
                        "write_in_place shared-{} {}\n",
                        data.index,
                        format!("{cache}\n{path}\n")
                    );
                }
                (script, format!("{to}/{own}"))
            }
        };
        // A build has its links already, or whatever `setup` put in their place.
        if !self.is_build {
            script += &sh!("(link {}/project {} {})\n", to, data.path.display(), target);
        }
        script
    }
}
