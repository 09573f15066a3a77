//! The number of a database's last flush, kept in a file that sled does not know.
//!
//! sled treats damage in its log as a write that a crash cut short, and opens without the records
//! after it. The database then has a lower flush number than this file, which reveals the loss.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path, time::SystemTime};

const FILE: &str = "witness";

pub(crate) struct FlushCounter(File);

impl FlushCounter {
    /// The file is in the database's folder, so that the two are moved aside together.
    pub fn open(database: &Path) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).open(database.join(FILE)).map(Self)
    }

    /// Returns 0 if nothing has been written.
    pub fn read(&self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_at(&mut bytes, 0)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Returns the time of the last flush, or of the database's creation.
    pub fn last_written(&self) -> io::Result<SystemTime> {
        self.0.metadata()?.modified()
    }

    /// The write is not synced, because a stale counter cannot cause a false report of damage.
    pub fn write(&self, number: u64) -> io::Result<()> {
        self.0.write_all_at(&number.to_le_bytes(), 0)
    }
}
