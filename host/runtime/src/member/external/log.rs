//! The host's copy of a log that an engine's command prints in parts.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
};

use anyhow::Result;
use schedhost_sandbox::Excerpt;
use schedhost_snapshot::DiskGuard;

/// A file beside it has its length and the cursor for that. Whatever a killed host wrote beyond
/// that length is written again, so no part is lost or repeated.
pub(super) struct FetchedLog {
    path: PathBuf,
    length: u64,
    cursor: String,
}

impl FetchedLog {
    pub fn open(path: PathBuf) -> Self {
        let mark = fs::read_to_string(path.with_extension("cursor")).unwrap_or_default();
        let (length, cursor) = mark.split_once(' ').unwrap_or_default();
        Self { length: length.parse().unwrap_or(0), cursor: cursor.to_owned(), path }
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn cursor(&self) -> &str {
        &self.cursor
    }

    /// Synchronous, so that a cancelled task leaves no write in flight.
    pub fn append(&mut self, Excerpt { text, cursor }: Excerpt) -> Result<()> {
        if text.is_empty() && cursor == self.cursor {
            return Ok(());
        }
        DiskGuard::at(self.path.parent().unwrap_or(&self.path)).take(text.len() as u64)?;
        let mut file = File::options().create(true).append(true).open(&self.path)?;
        file.set_len(self.length)?;
        file.write_all(&text)?;
        (self.length, self.cursor) = (self.length + text.len() as u64, cursor);
        let draft = self.path.with_extension("next");
        fs::write(&draft, format!("{} {}", self.length, self.cursor))?;
        Ok(fs::rename(draft, self.path.with_extension("cursor"))?)
    }
}
