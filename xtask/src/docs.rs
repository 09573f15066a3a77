//! Regenerates the references of the commands and of the config.

use anyhow::Result;

use crate::tools::{self, cargo};

/// The tests that compare each reference with the code write it instead, if `UPDATE_EXPECT` is set.
pub fn regenerate() -> Result<()> {
    tools::run(cargo("test --workspace --quiet reference::").env("UPDATE_EXPECT", "1"))
}
