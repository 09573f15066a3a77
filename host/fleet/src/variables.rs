//! Names the maps of environment variables that the crate passes around.

use std::collections::BTreeMap;

pub type Variables = BTreeMap<String, String>;

/// Secrets by name. They reach a process through its supervisor's environment, never through a file
/// or argv.
pub type Secrets = Variables;
