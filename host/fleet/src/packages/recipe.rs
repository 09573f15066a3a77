//! Chooses a project's package list, and finds every file that its installer reads.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use toml::Value;

use super::{
    files::{Read, is_buildable, read_text, read_toml},
    pyproject::Pyproject,
    requirements::{LocalPath, Requirements, local_path},
};
use crate::Error;

/// The lists in the order in which they are looked for. Lock files come first.
const LISTS: [&str; 9] = [
    "uv.lock",
    "poetry.lock",
    "pdm.lock",
    "pylock.toml",
    "Pipfile",
    "requirements.lock",
    "requirements.txt",
    "environment.yml",
    "environment.yaml",
];
/// The lock files that cannot be installed, each with the lists that it pins.
const UNSUPPORTED_LOCKS: [(&str, &[&str]); 2] = [
    ("conda-lock.yml", &["environment.yml", "environment.yaml", "pyproject.toml"]),
    ("pixi.lock", &["pyproject.toml"]),
];
/// Lock files and `pyproject.toml` give local paths under these keys.
const PATH_KEYS: [&str; 7] =
    ["path", "file", "url", "directory", "editable", "registry", "find-links"];
const PYTHON_VERSION: &str = ".python-version";

#[derive(Clone, PartialEq)]
pub(crate) enum Format {
    UvLock,
    PoetryLock {
        groups: Vec<String>,
    },
    PdmLock,
    Pylock,
    Pipfile {
        is_locked: bool,
        requirements: Option<PathBuf>,
    },
    Requirements,
    Conda,
    Pyproject {
        listed: Option<Vec<String>>,
    },
    /// The project lists no packages, so its environment extends the machine's own.
    Overlay,
}

/// What an environment is built from.
#[derive(Clone)]
pub struct Recipe {
    pub(crate) list: PathBuf,
    pub(crate) format: Format,
    /// The project paths that the installer reads, apart from the sources of local packages.
    pub(crate) inputs: Vec<PathBuf>,
    /// The packages in the project that the list names.
    pub(crate) local_packages: Vec<LocalPath>,
    /// The project's own folder, if it has a build system and the list does not name it.
    pub(crate) unlisted_package: Option<PathBuf>,
    /// The version in `.python-version`.
    pub(crate) pinned_python: Option<String>,
    pub(super) required_python: Option<String>,
    /// Whether the list names members of a uv workspace, whose folders only uv knows.
    pub(super) uses_workspace: bool,
    /// Whether the project tells uv itself which indexes to use.
    pub(super) has_uv_index: bool,
    pub(crate) needs_pip: bool,
    pub(super) requirements: Requirements,
}

impl Recipe {
    /// Returns `None` if the project asks for nothing to be installed.
    pub(super) fn detect(read: Read) -> Result<Option<Self>, Error> {
        let exists = |name: &str| read(name.as_ref()).map(|bytes| bytes.is_some());
        let Some(list) = find_list(read)? else { return Ok(None) };
        for (lock, pinned) in UNSUPPORTED_LOCKS {
            if pinned.contains(&list) && exists(lock)? {
                return Err(Error::invalid_project(format!(
                    "{lock} cannot be installed; set `activate` to an environment made from it, \
                     or `environment = \"{list}\"` to install without its pins"
                )));
            }
        }
        Self::from_list(list.as_ref(), read).map(Some)
    }

    pub(super) fn from_list(list: &Path, read: Read) -> Result<Self, Error> {
        if read(list)?.is_none() {
            let list = list.display();
            return Err(Error::invalid_project(format!(
                "the environment {list} is not among the files that are sent; \
                 `--dry-run` names the rule"
            )));
        }
        let folder = folder_of(list);
        let project = Pyproject::read(folder, read)?;
        let format = format_of(list, &project, read)?;
        let requirements = read_requirements(list, &format, &project, read)?;

        let mut inputs = vec![list.to_owned()];
        let configs = ["pyproject.toml", "uv.toml", "poetry.toml", "pdm.toml", "Pipfile.lock"];
        inputs.extend(configs.iter().flat_map(|name| [folder.join(name), name.into()]));
        inputs.extend(requirements.inputs.iter().cloned());
        let mut local_packages = Vec::new();
        for local in &requirements.local_paths {
            if is_buildable(&local.path, read)? {
                local_packages.push(local.clone());
            } else {
                inputs.push(local.path.clone());
            }
        }

        let sources = project.get("tool.uv.sources").and_then(Value::as_table);
        let uses_workspace = matches!(format, Format::Pyproject { .. })
            && sources.into_iter().flatten().any(|(_, source)| source.get("workspace").is_some());
        let uv_config = read_text("uv.toml".as_ref(), read)?.unwrap_or_default();
        let has_uv_index = uv_config.contains("index")
            || project.get("tool.uv.index").or(project.get("tool.uv.index-url")).is_some();
        // uv does not see the machine's packages, and would install its own PyTorch over them.
        let needs_machines_packages = format == Format::Overlay && project.has_install_requires();
        let mut recipe = Self {
            list: list.to_owned(),
            inputs,
            local_packages,
            unlisted_package: None,
            pinned_python: pinned_python(folder, read)?,
            required_python: project.required_python().map(String::from),
            uses_workspace,
            has_uv_index,
            needs_pip: requirements.needs_pip || needs_machines_packages,
            requirements,
            format,
        };
        recipe.unlisted_package = recipe.find_unlisted_package(read)?;
        Ok(recipe)
    }

    /// Returns whether any package is built from the project's own files.
    pub(crate) fn has_own_packages(&self) -> bool {
        self.uses_workspace || self.unlisted_package.is_some() || !self.local_packages.is_empty()
    }

    /// Returns the folders whose modules, and those in their `src`, a job can import even if they
    /// are not installed.
    pub(crate) fn import_roots(&self) -> Vec<&Path> {
        let describes_project = !matches!(
            self.format,
            Format::Requirements | Format::Conda | Format::Pipfile { .. } | Format::Overlay
        );
        let editable = self.local_packages.iter().filter(|package| package.is_editable);
        let roots = describes_project.then(|| self.folder()).into_iter();
        roots.chain(editable.map(|package| package.path.as_path())).unique().collect()
    }

    pub(super) fn folder(&self) -> &Path {
        folder_of(&self.list)
    }

    fn find_unlisted_package(&self, read: Read) -> Result<Option<PathBuf>, Error> {
        if self.format == Format::UvLock {
            return Ok(None);
        }
        for folder in [self.folder(), Path::new("")] {
            if Pyproject::read(folder, read)?.is_package() {
                let spelled = |path: &Path| Path::new(".").join(path);
                let mut listed = self.local_packages.iter().map(|package| spelled(&package.path));
                return Ok((!listed.contains(&spelled(folder))).then(|| folder.to_owned()));
            }
        }
        Ok(None)
    }
}

fn folder_of(list: &Path) -> &Path {
    list.parent().unwrap_or(Path::new(""))
}

fn find_list(read: Read) -> Result<Option<&'static str>, Error> {
    let exists = |name: &str| read(name.as_ref()).map(|bytes| bytes.is_some());
    for list in LISTS {
        if exists(list)? {
            return Ok(Some(list));
        }
    }
    let project = Pyproject::read(Path::new(""), read)?;
    Ok(if project.has_dependencies() || project.is_package() {
        Some(if exists("pyproject.toml")? { "pyproject.toml" } else { "setup.py" })
    } else {
        pinned_python(Path::new(""), read)?.map(|_| PYTHON_VERSION)
    })
}

fn format_of(list: &Path, project: &Pyproject, read: Read) -> Result<Format, Error> {
    let name = list.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    Ok(match name {
        "uv.lock" => Format::UvLock,
        "poetry.lock" => Format::PoetryLock { groups: project.poetry_groups() },
        "pdm.lock" => Format::PdmLock,
        "Pipfile" | "Pipfile.lock" => {
            let requirements = list.with_file_name("requirements.txt");
            Format::Pipfile {
                is_locked: read(&list.with_file_name("Pipfile.lock"))?.is_some(),
                requirements: read(&requirements)?.map(|_| requirements),
            }
        }
        "pyproject.toml" if project.has_dependencies() => {
            Format::Pyproject { listed: project.listed_dependencies() }
        }
        "pyproject.toml" | "setup.py" | PYTHON_VERSION => Format::Overlay,
        _ if UNSUPPORTED_LOCKS.iter().any(|(lock, _)| *lock == name) => {
            return Err(Error::invalid_project(format!(
                "{name} cannot be installed; set `activate` to an environment made from it"
            )));
        }
        _ if name.starts_with("pylock.") && name.ends_with(".toml") => Format::Pylock,
        _ if name.ends_with(".yml") || name.ends_with(".yaml") => Format::Conda,
        _ => Format::Requirements,
    })
}

/// Collects the files and local packages that a list leads its installer to.
fn read_requirements(
    list: &Path,
    format: &Format,
    project: &Pyproject,
    read: Read,
) -> Result<Requirements, Error> {
    let mut found = Requirements::default();
    let root = Path::new("");
    let folder = folder_of(list);
    match format {
        Format::Requirements => found.add_file(list, root, read)?,
        Format::Conda => {
            for line in conda_pip_lines(list, read)? {
                found.add_line(&line, list, folder, read)?;
            }
        }
        Format::Pipfile { requirements, .. } => {
            if let Some(pipfile) = read_toml(&folder.join("Pipfile"), read)? {
                add_paths(&pipfile, folder, false, &mut found);
            }
            found.inputs.push(folder.join("Pipfile"));
            if let Some(file) = requirements {
                found.add_file(file, root, read)?;
            }
        }
        Format::Pyproject { listed } => {
            for line in listed.iter().flatten() {
                found.add_line(line, list, folder, read)?;
            }
            let tables = ["tool.uv", "tool.poetry.dependencies"];
            for table in tables.into_iter().filter_map(|key| project.get(key)) {
                add_paths(table, folder, false, &mut found);
            }
            if listed.is_none() {
                // A build system commonly takes dynamic dependencies from this file.
                found.inputs.push(folder.join("requirements.txt"));
            }
        }
        Format::UvLock | Format::PoetryLock { .. } | Format::PdmLock | Format::Pylock => {
            if let Some(lock) = read_toml(list, read)? {
                add_paths(&lock, folder, false, &mut found);
            }
        }
        Format::Overlay => {}
    }
    Ok(found)
}

/// Adds each local path in a TOML document. The formats differ in where they put those, but agree
/// on a few keys.
fn add_paths(value: &Value, folder: &Path, is_editable: bool, found: &mut Requirements) {
    if let Value::Array(items) = value {
        for item in items {
            add_paths(item, folder, is_editable, found);
        }
    }
    let Value::Table(table) = value else { return };
    let is_set = |key| table.get(key).is_some_and(|flag: &Value| flag.as_bool() != Some(false));
    let is_editable = is_editable || is_set("editable") || is_set("develop");
    // uv's lock repeats each requirement here, with paths that start from another folder.
    for (key, value) in table.iter().filter(|(key, _)| *key != "metadata") {
        if PATH_KEYS.contains(&key.as_str()) {
            let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            for path in values.iter().filter_map(Value::as_str).filter_map(local_path) {
                found.add_local(folder.join(path), is_editable);
            }
        }
        add_paths(value, folder, is_editable, found);
    }
}

/// Returns the entries under `pip:` in a conda environment, which are lines of a requirements file.
fn conda_pip_lines(list: &Path, read: Read) -> Result<Vec<String>, Error> {
    let text = read_text(list, read)?.unwrap_or_default();
    let document: serde_norway::Value = serde_norway::from_str(&text).map_err(|error| {
        Error::invalid_project(format!("{} is not valid YAML: {error}", list.display()))
    })?;
    let dependencies = document["dependencies"].as_sequence().into_iter().flatten();
    let lines = dependencies.filter_map(|entry| entry["pip"].as_sequence()).flatten();
    Ok(lines.filter_map(|line| line.as_str().map(String::from)).collect())
}

fn pinned_python(folder: &Path, read: Read) -> Result<Option<String>, Error> {
    for folder in folder.ancestors() {
        if let Some(text) = read_text(&folder.join(PYTHON_VERSION), read)? {
            let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
            let first = lines.flat_map(str::split_whitespace).next();
            return Ok(first.filter(|version| *version != "system").map(String::from));
        }
    }
    Ok(None)
}

/// Returns whether a pin is a version, and not the name of one of pyenv's environments.
pub(super) fn is_python_version(pin: &str) -> bool {
    let version = ["cpython", "pypy", "graalpy"].iter().find_map(|name| pin.strip_prefix(name));
    version.is_some() || pin.starts_with(|first: char| first.is_ascii_digit())
}
