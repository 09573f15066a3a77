//! Writes the files that are generated from the definitions of the config's keys.

use std::fs;

use anyhow::{Context, Result};
use schedhost_spec::reference::generated_files;

use crate::tools;

pub fn regenerate() -> Result<()> {
    for (path, contents) in generated_files() {
        fs::write(tools::root().join(path), contents)
            .with_context(|| format!("cannot write {path}"))?;
    }
    Ok(())
}
