//! Reads a project's package lists, and chooses the commands that install them.

mod files;
mod installer;
mod pyproject;
mod recipe;
mod requirements;
mod settings;

use std::fmt;

use files::Read;
pub(crate) use installer::{Installation, Installer};
pub(crate) use recipe::Format;
pub use recipe::Recipe;
use schedhost_core::Environment;
pub(crate) use settings::InstallerSettings;

use crate::Error;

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
