//! The host's copy of a log that an external scheduler's command prints in parts.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
};

use anyhow::Result;
use schedhost_sandbox::LogChunk;
use schedhost_snapshot::DiskGuard;

/// A downloaded log. A file beside it records its length and the cursor at that length. Anything
/// that a killed daemon wrote beyond that length is written again, so no part is lost or repeated.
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

    /// Appends a part. This is synchronous, so that a cancelled task leaves no write in flight.
    pub fn append(&mut self, LogChunk { text, cursor }: LogChunk) -> Result<()> {
        if text.is_empty() && cursor == self.cursor {
            return Ok(());
        }
        DiskGuard::at(self.path.parent().unwrap_or(&self.path)).take(text.len() as u64)?;
        let mut file = File::options().create(true).append(true).open(&self.path)?;
        file.set_len(self.length)?;
        file.write_all(&text)?;
        self.length += text.len() as u64;
        self.cursor = cursor;
        let draft = self.path.with_extension("next");
        fs::write(&draft, format!("{} {}", self.length, self.cursor))?;
        Ok(fs::rename(draft, self.path.with_extension("cursor"))?)
    }
}
