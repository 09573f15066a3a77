//! Reads what a folder's `pyproject.toml`, `setup.py` and `setup.cfg` say about its package.

use std::path::Path;

use toml::Value;

use super::files::{Read, read_text, read_toml};
use crate::Error;

pub(super) struct Pyproject {
    document: Option<Value>,
    /// The text of `setup.py` and `setup.cfg`, if there is a `setup.py`.
    setuptools: Option<String>,
}

impl Pyproject {
    pub fn read(folder: &Path, read: Read) -> Result<Self, Error> {
        let config = read_text(&folder.join("setup.cfg"), read)?.unwrap_or_default();
        let script = read_text(&folder.join("setup.py"), read)?;
        // Some projects have a `setup.py` that downloads data, and running that would be a
        // surprise.
        let script =
            script.filter(|text| text.contains("setuptools") || text.contains("distutils"));
        Ok(Self {
            document: read_toml(&folder.join("pyproject.toml"), read)?,
            setuptools: script.map(|script| script + &config),
        })
    }

    /// Returns the value of a dotted key, such as `tool.uv.sources`.
    pub fn get(&self, key: &str) -> Option<&Value> {
        key.split('.').try_fold(self.document.as_ref()?, |table, part| table.get(part))
    }

    /// Returns whether the folder is meant to be installed, rather than only to list dependencies.
    pub fn is_package(&self) -> bool {
        let is_off = |key| self.get(key).and_then(Value::as_bool) == Some(false);
        let has_build_system = self.get("build-system").is_some() || self.setuptools.is_some();
        (has_build_system || self.get("project.scripts").is_some())
            && !is_off("tool.uv.package")
            && !is_off("tool.poetry.package-mode")
    }

    /// Returns the dependencies, unless the build system has to be asked for them.
    pub fn listed_dependencies(&self) -> Option<Vec<String>> {
        let listed = self.get("project.dependencies")?.as_array()?;
        Some(listed.iter().filter_map(Value::as_str).map(String::from).collect())
    }

    pub fn has_dependencies(&self) -> bool {
        match self.listed_dependencies() {
            Some(listed) => !listed.is_empty(),
            None => self.get("project.dynamic").or(self.get("tool.poetry")).is_some(),
        }
    }

    pub fn has_install_requires(&self) -> bool {
        self.setuptools.as_ref().is_some_and(|text| text.contains("install_requires"))
    }

    pub fn required_python(&self) -> Option<&str> {
        self.get("project.requires-python")?.as_str()
    }

    /// Returns the dependency groups that `poetry install` installs beside the main one.
    pub fn poetry_groups(&self) -> Vec<String> {
        let names = |key| self.get(key).and_then(Value::as_table).into_iter().flatten();
        let is_optional = |name: &str| {
            let group = self.get("tool.poetry.group").and_then(|groups| groups.get(name));
            group.and_then(|group| group.get("optional")?.as_bool()) == Some(true)
        };
        let groups = names("tool.poetry.group").chain(names("dependency-groups"));
        let groups = groups.map(|(name, _)| name.clone()).filter(|name| !is_optional(name));
        groups.chain(self.get("tool.poetry.dev-dependencies").map(|_| "dev".into())).collect()
    }
}
