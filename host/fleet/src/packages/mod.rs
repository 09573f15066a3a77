//! Reads a project's package lists, and writes the commands that install them.

mod installer;
mod pyproject;
mod recipe;
mod requirements;
mod settings;

use std::{fmt, path::Path};

pub(crate) use installer::Installer;
pub(crate) use recipe::Format;
pub use recipe::Recipe;
use schedhost_core::Environment;
pub(crate) use settings::InstallerSettings;

use crate::Error;

/// Returns a project file's bytes, if it exists.
type Read<'a> = &'a dyn Fn(&Path) -> Result<Option<Vec<u8>>, Error>;

/// Where a job's Python environment comes from.
pub enum Packages {
    /// The job uses whatever the machine has.
    Ambient,
    Activate(String),
    Install(Box<Recipe>),
}

impl Packages {
    /// Chooses the environment. `machine` is the machine's `activate` command, which a job's own
    /// choice overrides.
    pub fn choose(
        environment: &Environment,
        machine: Option<&str>,
        read: Read,
    ) -> Result<Self, Error> {
        let recipe = match (environment, machine) {
            (Environment::None, _) => None,
            (Environment::Activate(command), _) => return Ok(Self::Activate(command.clone())),
            (Environment::Detect, Some(command)) => return Ok(Self::Activate(command.to_owned())),
            (Environment::Detect, None) => Recipe::detect(read)?,
            (Environment::File(list), _) => Some(Recipe::from_list(list, read)?),
        };
        Ok(recipe.map_or(Self::Ambient, |recipe| Self::Install(recipe.into())))
    }

    pub(crate) fn recipe(&self) -> Option<&Recipe> {
        match self {
            Self::Install(recipe) => Some(recipe),
            _ => None,
        }
    }
}

impl fmt::Display for Packages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ambient => f.write_str("whatever the machine has"),
            Self::Activate(command) => write!(f, "activated by `{command}`"),
            Self::Install(recipe) => write!(f, "installed from {}", recipe.list.display()),
        }
    }
}

/// Returns whether `pip install` can build this folder.
fn is_buildable(folder: &Path, read: Read) -> Result<bool, Error> {
    for name in ["pyproject.toml", "setup.py"] {
        if read(&folder.join(name))?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

fn is_python_version(pin: &str) -> bool {
    let version = ["cpython", "pypy", "graalpy"].iter().find_map(|name| pin.strip_prefix(name));
    version.is_some() || pin.starts_with(|first: char| first.is_ascii_digit())
}

fn read_text(path: &Path, read: Read) -> Result<Option<String>, Error> {
    Ok(read(path)?.map(|bytes| encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
}

fn read_toml(path: &Path, read: Read) -> Result<Option<toml::Value>, Error> {
    let Some(text) = read_text(path, read)? else { return Ok(None) };
    match text.parse() {
        Ok(table) => Ok(Some(toml::Value::Table(table))),
        Err(error) => {
            let problem = toml::de::Error::message(&error);
            Err(Error::new(format!("{} is not valid TOML: {problem}", path.display())))
        }
    }
}
